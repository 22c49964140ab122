"""Takes the defaults of `fastgrpo eval` from a run's job, so that the model is asked and judged as in training."""

import argparse
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.cli import jobs, settings
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.settings.job_file import FROM_PYTHON, JOB, PROMPTING
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_AS_IN_TRAINING = (
    *PROMPTING,
    *vars(EpisodeSettings()),
    "prompt_template",
    "reward",
    "reward_weights",
    "tools",
    "environment",
    "environment_factory",
    "eval_episodes",
    "temperature",
    "generation_kwargs",
    "max_seq_length",
)
_ITS_DATA = (
    "data",
    "split",
    "eval_data",
    "eval_split",
    "eval_share",
    "prompt_column",
    "answer_column",
    "encoding",
    "max_row_characters",
)
_ENVIRONMENTS = ("environment", "environment_factory")
_CHOSEN_BY_THE_DATA = (["answer_match"], ["reasoning_gym_score"])


def from_the_run(args: argparse.Namespace, given: Collection[str]) -> dict[str, Any]:
    """Values for the flags that were not `given`.

    If the run held no prompts out, `trained_split` names the split with which to compare those that are found.
    """
    needed = {*_AS_IN_TRAINING, *(() if "data" in given else _ITS_DATA), FROM_PYTHON}
    needed -= {"reward_weights"} if "reward" in given else set()
    job = jobs.read(args.model, needed=needed, given=set(given) - {"split"}, trust=args.trust_job)
    if (in_python := job.pop(FROM_PYTHON, None)) is not None:
        _check_nothing_is_missing(args.model, in_python, job, given)
    job = settings.checked(job, Path(args.model, JOB))
    if (
        "data" in given
        and job.get("reward") in _CHOSEN_BY_THE_DATA
        and not job.keys() & {*_ENVIRONMENTS}
    ):
        del job["reward"]
    if job:
        logger.warning("fastgrpo: these settings are the run's own: %s.", ", ".join(job))
    trained, held_out = job.pop("split", "train"), job.pop("eval_split", "test")
    if "eval_data" in job:
        job |= {"data": job.pop("eval_data"), "eval_share": None, "split": held_out}
    elif "eval_share" in job:
        job["split"] = trained
    elif "data" in job:
        job |= {"split": held_out, "trained_split": trained}
    return {name: value for name, value in job.items() if name not in given}


def _check_nothing_is_missing(
    folder: str, in_python: Mapping[str, Any], job: Mapping[str, Any], given: Collection[str]
) -> None:
    """The functions of a Python program are not in its folder."""
    missing = [
        f"--{x.replace('_', '-')} FILE.py:NAME for {own}"
        for x, own in in_python.items()
        if x not in given
    ]
    if not {*job, *given} & {"data", "eval_data", *_ENVIRONMENTS}:
        raise ValueError(
            f"{folder} was trained from Python, on rows that cannot be read again. Give "
            f"{' and '.join(['--data FILE', *missing])}, or call fastgrpo.evaluate in that program."
        )
    if missing:
        logger.warning(
            "fastgrpo: this model was trained from Python, and is scored here without that program's code. Give %s.",
            printable(" and ".join(missing)),
        )
