"""Writes files so that a crash, a kill or a full disk leaves the earlier ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "_writing-"  # transformers uploads no name that starts with an underscore.


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which a rename is atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name:
        yield Path(name)


@contextmanager
def staged(folder: Path, replacing: str = "") -> Iterator[Path]:
    """A place to write. Its files move to `folder` only once they are all whole, and others like `replacing` go."""
    with scratch(folder) as stage:
        yield stage
        files = flushed(stage)
        stale = set(folder.glob(replacing) if replacing else ()) - {folder / file for file in files}
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (stage / file).replace(folder / file)
        for path in stale:
            path.unlink()


def flushed(folder: Path) -> list[Path]:
    """The files under `folder`, relative to it, once they are on the disk."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return [path.relative_to(folder) for path in files]


def remove(path: Path) -> None:
    """Delete a folder, if it is there, without ever leaving a part of it under its name."""
    with scratch(path.parent) as trash, suppress(FileNotFoundError):
        path.rename(trash / path.name)


def clear_leftovers(folder: Path) -> None:
    """Of a process that was killed while it wrote."""
    for path in folder.glob(f"{_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)
