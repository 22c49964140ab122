"""Writes files atomically, so that a crash, a kill or a full disk leaves the old ones intact."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "_writing-"


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which a rename is atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name:
        yield Path(name)


def shared_scratch(folder: Path) -> Path:
    """A temporary folder's name that all ranks agree on. `clear_leftovers` deletes it."""
    return folder / f"{_PREFIX}shared"


@contextmanager
def staged(folder: Path, replacing: Sequence[str] = ()) -> Iterator[Path]:
    """Yields a folder whose files move to `folder` on success.

    Older files that match a pattern in `replacing` are deleted.
    """
    with scratch(folder) as stage:
        yield stage
        files = flushed(stage)
        older = {path for pattern in replacing for path in folder.glob(pattern)}
        stale = older - {folder / file for file in files}
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (stage / file).replace(folder / file)
        for path in stale:
            path.unlink()


def flushed(folder: Path) -> list[Path]:
    """Syncs the files under `folder` to disk, and returns their paths relative to it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    give_usual_mode(folder, files)
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return [path.relative_to(folder) for path in files]


def give_usual_mode(folder: Path, files: Iterable[Path]) -> None:
    """Gives `files` the mode of a new file in `folder`. safetensors lets only the owner read."""
    with scratch(folder) as empty, suppress(OSError):  # A mounted drive may have no modes.
        probe = empty / "probe"
        probe.touch()
        for path in files:
            shutil.copymode(probe, path)


def remove(path: Path) -> None:
    """Deletes a folder if it exists.

    It is renamed first, so a crash leaves no half-deleted folder under its name.
    """
    with scratch(path.parent) as trash, suppress(FileNotFoundError):
        path.rename(trash / path.name)


def clear_leftovers(folder: Path) -> None:
    """Deletes the temporary folders left by a process that was killed while writing."""
    for path in folder.glob(f"{_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)
