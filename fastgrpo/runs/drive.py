"""Keeps checkpoints on Google Drive out of its Trash, where they would use quota for 30 days.

There, an old checkpoint is not deleted. Its files are emptied, and the next checkpoint is written
into them.
"""

import shutil
from pathlib import Path

from fastgrpo.util import staging

# A folder that was shared with the user is a link into the last of these.
_ROOTS = (
    "MyDrive",
    "My Drive",
    "Shareddrives",
    "Shared drives",
    "Othercomputers",
    "Other computers",
    ".shortcut-targets-by-id",
)
_SPARE = "_spare-checkpoint"
FLUSH_REMINDER = (
    "Colab uploads to Drive in the background. Before you close the notebook, call "
    "google.colab.drive.flush_and_unmount(), or the newest files may be lost."
)


def holds(folder: Path) -> bool:
    """Whether `folder` is on Drive as Colab mounts it."""
    return any(part in _ROOTS for part in folder.resolve().parts)


def retire(checkpoint: Path) -> None:
    """It is renamed first, so a crash leaves no emptied checkpoint under its name."""
    if not checkpoint.exists():
        return
    spare = checkpoint.with_name(_SPARE)
    with staging.scratch(checkpoint.parent) as scratch:
        folder = checkpoint.rename(scratch / checkpoint.name)
        for path in _files(folder):
            path.write_bytes(b"")
        if not spare.exists():
            folder.rename(spare)


def deliver(written: Path, target: Path) -> None:
    """Copies a checkpoint from the local disk to `target`, into the spare files if it has any."""
    spare = target.with_name(_SPARE)
    for path in _files(spare):
        if not (written / path.relative_to(spare)).exists():
            path.unlink()
    shutil.copytree(written, spare, copy_function=shutil.copyfile, dirs_exist_ok=True)
    staging.flushed(spare)
    with staging.scratch(target.parent) as scratch:
        whole = spare.rename(scratch / target.name)
        retire(target)
        whole.rename(target)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
