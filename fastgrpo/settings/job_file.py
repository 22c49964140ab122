"""The job file, in which a run's folder keeps the settings that the run was given."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastgrpo.settings import files
from fastgrpo.util.text import without_tokens

JOB = "fastgrpo_job.yaml"
# In the job of a run from Python, this key names the program's own functions and classes.
FROM_PYTHON = "from_python"
# A job without this key has format 1.
FORMAT_KEY = "job_format"
_FORMAT = 2
_HEADING = """\
# The job of this run. Settings that are not listed have their defaults.
# `fastgrpo eval`, `chat`, `compare` and `train` read it when they are given this folder.
"""


def read_job(folder: Path) -> dict[str, Any]:
    """The job in `folder`, in the current format. It is empty if there is none."""
    path = folder / JOB
    if not path.is_file():
        return {}
    stored = files.read(path)
    try:
        return converted(stored)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write_job(folder: Path, job: Mapping[str, Any]) -> None:
    text = as_yaml({**job, FORMAT_KEY: _FORMAT})
    (folder / JOB).write_text(_HEADING + text, encoding="utf-8")


def as_yaml(settings: Mapping[str, Any]) -> str:
    """YAML without Hub tokens, in which any other object is replaced by its `str`."""
    as_json = json.dumps(settings, default=str)
    return files.as_yaml(json.loads(without_tokens(as_json)))


def converted(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that mean now what a stored job meant when it was written."""
    job = dict(stored)
    job_format = job.pop(FORMAT_KEY, 1)
    if job_format == 1:
        return _from_format_1(job)
    if job_format != _FORMAT:
        raise ValueError(
            f"{FORMAT_KEY} is {job_format!r}, and this fastgrpo reads only 1 and {_FORMAT}. "
            "Upgrade fastgrpo."
        )
    return job


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Writes out the defaults of that format which have since changed."""
    job = dict(stored)
    job.pop("probe_generations", None)
    if job.get("recipe") == "fast":
        job = {"learning_rate": 5e-4, "max_staleness": 7, **job, "recipe": "trl"}
    if job.get("engine") == "auto":
        job["fast_inference"] = True
    if job.get("lora_alpha") is None and "lora_rank" in job:
        job["lora_alpha"] = job["lora_rank"]
    if job.get("eval_share") is not None:
        job["exact_eval_share"] = True
    if job.get("data"):
        job["allow_unseen_columns"] = True
    if FROM_PYTHON in job:
        job.setdefault("learning_rate", 1e-6)
        job.setdefault("logging_steps", 10)
    return job
