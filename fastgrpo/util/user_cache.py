"""The user's cache folder, and the results of timings that are kept there."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_in_memory: dict[Path, bool] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastgrpo"


def remembered(question: str, measure: Callable[[], bool]) -> bool:
    """Calls `measure` once on each machine, and gives the same answer from then on.

    A close result could otherwise flip, and with it the rounding of a whole run. `question` must
    name all that the answer depends on. The answer is stored as the name of an empty file, which
    cannot be left half written.
    """
    folder = cache_folder() / "timings" / hashlib.sha256(question.encode()).hexdigest()
    if folder in _in_memory:
        return _in_memory[folder]
    stored = [path.name for path in folder.glob("*") if path.name in ("True", "False")]
    answer = ("True" in stored) if stored else measure()
    with suppress(OSError):  # With a read-only home, each process measures again.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(answer)).touch()
    _in_memory[folder] = answer
    return answer
