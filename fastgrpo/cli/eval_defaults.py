"""Takes `fastgrpo eval`'s defaults from a run's job, so that it asks and judges as training did."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.cli import jobs
from fastgrpo.settings import written
from fastgrpo.settings.catalog import OWN_SETTINGS, Job, names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.settings.job_file import FROM_PYTHON, JOB
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_CHOSEN_BY_THE_DATA = (["answer_match"], ["reasoning_gym_score"])  # values of `reward`


def from_the_run(given: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The run's settings for the flags that were not `given`, with its held-out prompts as `data`.

    If the run held no prompts out, the second result is the split that it was trained on.
    """
    job = _read(given)
    if "data" in given and job.get("reward") in _CHOSEN_BY_THE_DATA and not _has_task(job):
        del job["reward"]
    if job:
        logger.warning("fastgrpo: these settings are the run's own: %s.", ", ".join(job))

    trained_split = job.pop("split", Job.split)
    held_out_split = job.pop("eval_split", Job.eval_split)
    if "eval_data" in job:
        job["data"] = job.pop("eval_data")
        job.pop("eval_share", None)
        return job | {"split": held_out_split}, None
    if "eval_share" in job:
        return job | {"split": trained_split}, None
    if "data" in job:
        return job | {"split": held_out_split}, trained_split
    return job, None


def _read(given: Mapping[str, Any]) -> dict[str, Any]:
    needed = {*names_with(Trait.EVAL | Trait.DATA_SOURCE), FROM_PYTHON}
    if "data" in given:
        needed -= set(names_with(Trait.DATA_SOURCE))
    if "reward" in given:
        needed.remove("reward_weights")

    folder = given["model"]
    # The flag --split names the split to score, and the job's names the one that was trained on.
    overridden = given.keys() - {"split"}
    job = jobs.read(folder, needed=needed, given=overridden, trust=given.get("trust_job", False))
    in_python = job.pop(FROM_PYTHON, None)
    if in_python is not None:
        _check_nothing_is_missing(folder, in_python, job, given)
    return written.from_file(job, OWN_SETTINGS, Path(folder, JOB))


def _has_task(settings: Mapping[str, Any]) -> bool:
    return any(name in settings for name in ("eval_data", *names_with(Trait.TASK)))


def _check_nothing_is_missing(
    folder: str, in_python: Mapping[str, Any], job: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """The functions of a Python program are not in its folder."""
    missing = [
        f"{written.flag_of(name)} FILE.py:NAME for {functions}"
        for name, functions in in_python.items()
        if name not in given
    ]
    if not (_has_task(job) or _has_task(given)):
        wanted = " and ".join(["--data FILE", *missing])
        raise ValueError(
            f"{folder} was trained from Python, on rows that cannot be read again. Give {wanted}, "
            "or call fastgrpo.evaluate in that program."
        )
    if missing:
        logger.warning(
            "fastgrpo: this model was trained from Python, and is scored here without that "
            "program's code. Give %s.",
            printable(" and ".join(missing)),
        )
