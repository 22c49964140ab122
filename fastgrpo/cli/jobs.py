"""Keeps a run's job for later commands, and decides whether a job in a folder may be followed.

A job can name Python files, and a judge that gets your key. So those settings are followed only in
a folder that this user has trained into, or has trusted once. A note of that is kept in the user's
cache, and not in the folder.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastgrpo.data import reasoning_gym
from fastgrpo.data.rows import findable
from fastgrpo.runs.folder import RunFolder
from fastgrpo.settings import secrets
from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.settings.job_file import JOB
from fastgrpo.util.text import quoted
from fastgrpo.util.user_cache import cache_folder

# The other ready-made rewards run code from the model or the data, or call a server.
_HARMLESS_VALUES = ("answer_match", "json_match", "tag_format", "length_penalty", "none")


def to_keep(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The job for these settings. Its paths are absolute, so it can be followed from any folder.

    It holds no key or password.
    """
    job = _kept(settings)
    for name in job.keys() & names_with(Trait.PATH):
        job[name] = findable(job[name])
    for name in job.keys() & names_with(Trait.CODE):
        if name == "agent_command":
            job[name] = _findable_command(job[name])
        elif isinstance(job[name], list):
            job[name] = [_findable_code(entry) for entry in job[name]]
        else:
            job[name] = _findable_code(job[name])
    return secrets.hidden_in(job)


def read(
    folder: str, *, needed: Collection[str] | None, given: Collection[str], trust: bool
) -> dict[str, Any]:
    """The job of a run or its checkpoint, less the settings that are `given`. It may be empty.

    `needed` are the settings that the command would follow, or None for all.
    """
    path = Path(os.path.expanduser(folder))  # noqa: PTH111  (It may be a Hub name.)
    run_folder = RunFolder.around(path)
    root = run_folder.path
    whole = run_folder.job()
    job = {name: value for name, value in _kept(whole).items() if name not in given}
    if needed is not None:
        job = {name: value for name, value in job.items() if name in needed}
    if _names_a_gym(job) and "reward" not in given and not job.get("reward"):
        job["reward"] = ["reasoning_gym_score"]  # It would get this reward, which needs trust.

    risky = _risky(job)
    if trust:
        note_as_trusted(root, whole)
    elif risky and not _note(root, whole).exists():
        listed = "; ".join(f"{name}: {quoted(value):.200}" for name, value in risky.items())
        raise ValueError(
            f"{root} was not trained here, or has been moved or edited, and its {JOB} would run "
            f"code or use the network ({listed}). Read that file. If you trust it, add "
            "--trust-job. If not, give those settings as flags."
        )
    return job


def note_as_trusted(folder: Path, job: Mapping[str, Any]) -> None:
    with suppress(OSError):  # With a read-only home, each command will ask for --trust-job.
        note = _note(folder, job)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _kept(settings: Mapping[str, Any]) -> dict[str, Any]:
    never = names_with(Trait.NOT_KEPT | Trait.SECRET)
    return {
        name: value for name, value in settings.items() if name not in never and value is not None
    }


def _names_a_gym(job: Mapping[str, Any]) -> bool:
    sources = (job.get("data"), job.get("eval_data"))
    return any(str(source).startswith(reasoning_gym.PREFIX) for source in sources)


def _note(folder: Path, job: Mapping[str, Any]) -> Path:
    # If this key changes, every folder that was trusted loses that trust.
    key = json.dumps([str(folder.resolve()), _risky(job)], sort_keys=True, default=str)
    return cache_folder() / "trusted" / hashlib.sha256(key.encode()).hexdigest()


def _risky(job: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `job` that would run code or use the network."""
    names = names_with(Trait.CODE | Trait.NETWORK)
    return {name: job[name] for name in names if not _is_harmless(name, job.get(name))}


def _is_harmless(name: str, value: Any) -> bool:
    if not value:
        return True
    entries = value if isinstance(value, list) else [value]
    for entry in entries:
        if name == "reward" and isinstance(entry, dict):
            entry = entry.get("name")  # Its other keys are that reward's options.
        if entry not in _HARMLESS_VALUES:
            return False
    return True


def _findable_code(entry: str) -> Any:
    """`entry` is a name, FILE.py:NAME, or a JSON object with such a name and its options."""
    if entry.lstrip().startswith("{"):
        options = json.loads(entry)
        return options | {"name": _findable_code(options["name"])}
    file, _, name = entry.rpartition(":")
    if file.endswith(".py"):
        return f"{findable(file)}:{name}"
    return entry


def _findable_command(command: str) -> str:
    """Words that name files get their whole paths. A bare program is left to be looked up."""
    words = shlex.split(command)
    for place, word in enumerate(words):
        is_a_path = place > 0 or os.sep in word
        if is_a_path and os.path.isfile(word):  # noqa: PTH113  (Unlike Path's, it never raises.)
            words[place] = findable(word)
    return shlex.join(words)
