"""Keeps a run's job for later commands, and decides whether a job that is found in a folder may be followed.

A job can name Python files, and a judge that gets your key. So those settings are followed only in a folder that this
user has trained into, or has trusted once. A note of that is kept in the user's cache, and not in the folder.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.data import reasoning_gym
from fastgrpo.data.rows import findable
from fastgrpo.runs import run
from fastgrpo.settings.job_file import JOB, read_job
from fastgrpo.util.text import quoted
from fastgrpo.util.user_cache import cache_folder

TRUST_HELP = "follow a folder's job even if it runs code, though the folder was not trained here"
# These belong to one command, or must be asked for each time. They are neither kept nor read.
_NEVER_KEPT = (
    "config",
    "dry_run",
    "trust_job",
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "use_cpu",
    "trust_remote_code",
    "allow_pickle",
    "hub_token",
    "push_to_hub_token",
)
_SOURCES = ("model", "data", "eval_data", "warm_start_data")
_CODE = ("reward", "tools", "environment", "environment_factory")
_REACHING_OUT = ("fetch_images", "push_to_hub", "report_to", "logging_dir")
# The other ready-made rewards run code from the model or the data, or call a server.
_HARMLESS = ("answer_match", "tag_format", "length_penalty", "none")


def to_keep(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With absolute paths, so that the job can be followed from any folder."""
    job = {
        name: value
        for name, value in settings.items()
        if name not in _NEVER_KEPT and value is not None
    }
    job |= {name: findable(job[name]) for name in _SOURCES if name in job}
    return job | {name: _each(_findable_code, job[name]) for name in _CODE if name in job}


def read(
    folder: str, *, needed: Collection[str] | None, given: Collection[str], trust: bool
) -> dict[str, Any]:
    """The job of a run, or of its checkpoint, less the settings that are `given`. It is empty if there is none.

    `needed` are the settings that the command would follow, or None for all.
    """
    root = run.run_folder(Path(os.path.expanduser(folder)))  # noqa: PTH111  (It may be a Hub name.)
    whole = read_job(root)
    job = {
        name: x for name, x in whole.items() if name not in (*_NEVER_KEPT, *given) and x is not None
    }
    job = {name: value for name, value in job.items() if needed is None or name in needed}
    job |= {
        name: [job[name]] for name in ("reward", "tools") if not isinstance(job.get(name, []), list)
    }
    is_gym = any(
        str(job.get(name)).startswith(reasoning_gym.PREFIX) for name in ("data", "eval_data")
    )
    if (
        is_gym and "reward" not in given and not job.get("reward")
    ):  # That is the reward which it would get.
        job["reward"] = ["reasoning_gym_score"]
    if trust:
        note_as_trusted(root, whole)
    elif (risky := _risky(job)) and not _note(root, whole).exists():
        listed = "; ".join(f"{name}: {quoted(value):.200}" for name, value in risky.items())
        raise ValueError(
            f"{root} was not trained here, or has been moved or edited, and its {JOB} would run code or use the "
            f"network ({listed}). Read that file. If you trust it, add --trust-job. If not, give those settings "
            "as flags."
        )
    return job | {name: _each(_as_flag, job[name]) for name in _CODE if name in job}


def note_as_trusted(folder: Path, job: Mapping[str, Any]) -> None:
    try:
        (note := _note(folder, job)).parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    except OSError:  # With a read-only home, each command will ask for --trust-job.
        pass


def _note(folder: Path, job: Mapping[str, Any]) -> Path:
    key = json.dumps([str(folder.resolve()), _risky(job)], sort_keys=True, default=str)
    return cache_folder() / "trusted" / hashlib.sha256(key.encode()).hexdigest()


def _risky(job: Mapping[str, Any]) -> dict[str, Any]:
    def is_harmless(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(is_harmless, value))
        return not value or (value.get("name") if isinstance(value, dict) else value) in _HARMLESS

    return {name: job[name] for name in (*_CODE, *_REACHING_OUT) if not is_harmless(job.get(name))}


def _each(change: Any, value: Any) -> Any:
    return list(map(change, value)) if isinstance(value, list) else change(value)


def _findable_code(entry: str) -> Any:
    """`entry` is a name, FILE.py:NAME, or a JSON object with such a name and its options."""
    if entry.lstrip().startswith("{"):
        options = json.loads(entry)
        return options | {"name": _findable_code(options["name"])}
    file, _, name = entry.rpartition(":")
    return f"{findable(file)}:{name}" if file.endswith(".py") else entry


def _as_flag(entry: Any) -> str:
    return json.dumps(entry, default=str) if isinstance(entry, dict) else str(entry)
