"""The settings of `fastgrpo train`, from flags, a YAML or TOML file, and a run's job."""

import argparse
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.cli import flags, jobs
from fastgrpo.cli.numbers import without_exponents
from fastgrpo.data import demo
from fastgrpo.runs import model_files
from fastgrpo.runs.folder import RunFolder
from fastgrpo.settings import files, job_file, written
from fastgrpo.settings.catalog import Job, names_with
from fastgrpo.settings.declaring import Trait, declared, filled
from fastgrpo.settings.job_file import FROM_PYTHON, JOB
from fastgrpo.settings.warm_start import WarmStartSettings
from fastgrpo.training.config import CONFIG_SETTINGS, GRPOConfig
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

# A setting that is given takes the place of these in a job, which would contradict it.
_REPLACES = {
    "model": ["revision"],
    "reward": ["reward_weights"],
    "agent": ["agent_command"],
    "agent_command": ["agent"],
    "eval_data": ["eval_share"],
    "eval_share": ["eval_data", "eval_split"],
    "num_train_epochs": ["max_steps"],
    "generation_batch_size": ["steps_per_generation"],
    "steps_per_generation": ["generation_batch_size"],
}
# A run in another folder must not upload over this one's model.
_OF_ONE_FOLDER = ("push_to_hub", "hub_model_id", "run_name", "logging_dir")
# Saved weights open as they were trained.
_OF_THE_BASE = ("revision", "load_in_4bit", "lora_rank", "lora_alpha")
_SETTINGS = {**declared(Job), **CONFIG_SETTINGS}
_USAGE = """\
fastgrpo train [--model M] [--data FILE_OR_HUB_NAME] [--reward NAME_OR_FILE.py:FUNC] [options]
       fastgrpo train FOLDER [options]    (resumes that run, or with --output-dir branches it)"""


def parse(argv: Sequence[str]) -> tuple[Job, GRPOConfig]:
    return split(merged(argv))


def split(settings: Mapping[str, Any]) -> tuple[Job, GRPOConfig]:
    job = filled(Job, settings)
    if job.eval_share is not None and (job.eval_data or not job.data):
        raise ValueError(
            "--eval-share holds out a part of --data. Give it with --data, and without --eval-data."
        )
    keywords = {name: value for name, value in settings.items() if name in CONFIG_SETTINGS}
    return job, GRPOConfig(**keywords)


def merged(argv: Sequence[str]) -> dict[str, Any]:
    """Flags override a settings file, which overrides the job of the run that this one follows."""
    names_a_run = bool(argv) and not argv[0].startswith("-")
    words = argv[1:] if names_a_run else argv
    given = _from_flags(words)
    if given.get("config"):
        given = _from_file(Path(given["config"])) | given
    if names_a_run:
        given = _resuming(argv[0], given) | given

    is_whole_command = "model" in given or _has_task(given)
    if given.get("resume_from_checkpoint") and (names_a_run or not is_whole_command):
        given = _overridden(_job_to_resume(given), given)
    elif "model" in given:
        given = _overridden(_job_of_the_model(given), given)
    if not _has_task(given):
        given = demo.SETTINGS | given
    return given


def _overridden(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {other for name in given for other in _REPLACES.get(name, ())}
    return {name: value for name, value in settings.items() if name not in replaced} | dict(given)


def _has_task(settings: Mapping[str, Any]) -> bool:
    return any(name in settings for name in names_with(Trait.TASK))


def _from_flags(argv: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        prog="fastgrpo train",
        usage=_USAGE,
        epilog="The other fields of transformers' TrainingArguments are flags too.",
        allow_abbrev=False,
    )
    flags.add(parser, _SETTINGS)
    args, unknown = parser.parse_known_args(without_exponents(argv))
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise ValueError(written.describe_unknown(flag, _SETTINGS))
    return flags.given(args, _SETTINGS)


def _from_file(path: Path) -> dict[str, Any]:
    values = files.read(path)
    if path.name == JOB or job_file.FORMAT_KEY in values:
        values = job_file.converted(values)
    if "config" in values:
        raise ValueError(f"{path}: a settings file cannot name another. Leave out config.")
    return written.from_file(values, _SETTINGS, path)


def _resuming(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that `fastgrpo train FOLDER` stands for."""
    folder = Path(name).expanduser()
    root = RunFolder.around(folder)
    if not root.job():
        raise ValueError(
            f"{name} has no {JOB}, so it is no run that can be resumed by its name. Repeat the "
            "run's own command with --resume-from-checkpoint. For a new run, give --data FILE or "
            "--config FILE."
        )
    is_from_python = FROM_PYTHON in root.job()  # That gets a message of its own.
    if model_files.weights_in(root.path) and not (root.checkpoints.all() or is_from_python):
        raise ValueError(
            f"{name} has no checkpoint to resume from. To train its weights further, give "
            f"--model {shlex.quote(name)} and another --output-dir."
        )
    is_in_place = root.path == folder and not _is_elsewhere(root.path, given)
    return {"output_dir": str(root.path), "resume_from_checkpoint": is_in_place or str(folder)}


def _is_elsewhere(folder: Path, given: Mapping[str, Any]) -> bool:
    return Path(given.get("output_dir", folder)).expanduser().resolve() != folder.resolve()


def _job_to_resume(given: Mapping[str, Any]) -> dict[str, Any]:
    folder = given["resume_from_checkpoint"]
    if folder is True:
        folder = given.get("output_dir", GRPOConfig.output_dir)
    job = jobs.read(folder, needed=None, given=given, trust=given.get("trust_job", False))
    if not job:
        return {}
    if FROM_PYTHON in job:
        raise ValueError(
            f"{folder} was trained from Python. To go on with it, run that program with "
            "resume_from_checkpoint=True."
        )
    root = RunFolder.around(Path(folder).expanduser()).path
    if _is_elsewhere(root, given):
        job = {name: value for name, value in job.items() if name not in _OF_ONE_FOLDER}
    return written.from_file(job, _SETTINGS, Path(folder, JOB)) | {"output_dir": str(root)}


def _job_of_the_model(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a new run from a trained model: how it was asked, judged and trained."""
    folder = given["model"]
    spent = [*_OF_ONE_FOLDER, *declared(WarmStartSettings), *_OF_THE_BASE]
    job = jobs.read(
        folder, needed=None, given=[*given, *spent], trust=given.get("trust_job", False)
    )
    in_python = job.pop(FROM_PYTHON, None)
    if in_python is not None:
        missing = [written.flag_of(name) for name in in_python if name not in given]
        if not (_has_task(job) or _has_task(given)):
            missing.append("--data")
        if missing:
            raise ValueError(
                f"{folder} was trained from Python, so its folder does not have all of its task. "
                f"Give {' and '.join(missing)}."
            )
    if job:
        logger.warning(
            "fastgrpo: these settings are the model's own: %s.", printable(", ".join(job))
        )
    return written.from_file(job, _SETTINGS, Path(folder, JOB))
