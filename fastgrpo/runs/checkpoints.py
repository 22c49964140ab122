"""A run's checkpoints: written whole or not at all, and checked before a run resumes from one."""

import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastgrpo.runs import drive
from fastgrpo.util import staging

logger = logging.getLogger(__name__)

FORMAT = 3
MANIFEST = "fastgrpo_checkpoint.json"
TRAINER_STATE = "trainer_state.json"

Resume = str | os.PathLike[str] | bool | None


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def path(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def all(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self.root.glob("checkpoint-*") if _step(path) >= 0)
        return sorted(found, key=_step)

    def newest(self, up_to: int | None = None) -> Path | None:
        found = [path for path in self.all() if up_to is None or _step(path) <= up_to]
        return max(found, key=_step, default=None)

    def starting_point(self, resume: Resume, *, overwrite: bool) -> Path | None:
        """The checkpoint to resume from, if any. It raises if others would be lost unasked."""
        start = self.chosen(resume)
        others = [] if overwrite else self.in_the_way(start)
        if not others:
            return start
        if start is None:
            way_on = "go on with that run by resume_from_checkpoint=True"
        else:
            way_on = f"resume from {others[-1].name} in place of {start}"
        raise FileExistsError(
            f"{self.root} holds {others[-1].name} of an earlier run, which this one would "
            f"overwrite. Choose another output_dir, {way_on}, or delete its checkpoints by "
            "overwrite_output_dir=True."
        )

    def in_the_way(self, start: Path | None) -> list[Path]:
        """Those that a run from `start` would overwrite. Its own damaged ones do not count."""
        if start is None or start.parent.resolve() != self.root.resolve():
            return self.all()
        later = [path for path in self.all() if _step(path) > _step(start)]
        if not (start / MANIFEST).exists():  # Another trainer's cannot be checked.
            return later
        return [path for path in later if _damage(path) is None]

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A folder to fill, which then becomes the checkpoint in one rename."""
        on_drive = drive.holds(self.root)
        place = Path(tempfile.gettempdir()) if on_drive else self.root
        try:
            with staging.scratch(place) as scratch:
                folder = scratch / "checkpoint"
                folder.mkdir()
                yield folder
                if on_drive:
                    _seal(folder)
                    drive.deliver(folder, self.path(step))
                else:
                    self.publish(folder, step)
        except Exception as error:  # torch and safetensors each have their own for a full disk.
            raise OSError(
                f"{self.path(step)} could not be written ({error}). Earlier checkpoints are "
                "untouched. If the disk is full, free some of it or lower save_total_limit, and go "
                "on by resume_from_checkpoint=True."
            ) from error

    def publish(self, written: Path, step: int) -> None:
        """Makes a complete folder on the same disk the checkpoint of this step."""
        _seal(written)
        staging.remove(self.path(step))
        written.rename(self.path(step))

    def adopt(self, checkpoint: Path, step: int) -> None:
        """Copies in a checkpoint of the run that this one has branched from."""
        with self.writing(step) as stage:
            leave_out = shutil.ignore_patterns(MANIFEST)
            shutil.copytree(
                checkpoint, stage, False, leave_out, shutil.copyfile, dirs_exist_ok=True
            )

    def keep_newest(self, count: int, step: int, protected: Iterable[str | Path | None]) -> None:
        """Deletes all but `count` of those up to `step`. The newest and the `protected` stay."""
        existing = [path for path in self.all() if _step(path) <= step]
        names = {Path(path).name for path in protected if path}
        spare = [path for path in existing[:-1] if path.name not in names]
        for path in spare[: max(len(existing) - count, 0)]:
            self.remove(path)

    def remove(self, checkpoint: Path) -> None:
        if drive.holds(self.root):
            drive.retire(checkpoint)
        else:
            staging.remove(checkpoint)

    def chosen(self, resume: Resume) -> Path | None:
        """The checkpoint that a value of `resume_from_checkpoint` means."""
        if isinstance(resume, str) and resume.lower() in ("true", "false"):  # from a flag or a file
            resume = resume.lower() == "true"
        if not resume:
            return None
        if resume is not True:
            return _named(Path(resume).expanduser())
        if self.all():
            return self.newest_whole()
        logger.warning(
            "fastgrpo: %s has no checkpoint yet, so training starts from the beginning.", self.root
        )
        return None

    def newest_usable(self) -> Path:
        """As `newest_whole`, but it also takes another trainer's, which cannot be checked."""
        if any((path / MANIFEST).exists() for path in self.all()):
            return self.newest_whole()
        return self.all()[-1]

    def newest_whole(self) -> Path:
        for path in reversed(self.all()):
            damage = _damage(path)
            if damage is None:
                return path
            logger.warning("fastgrpo: %s is skipped, since %s.", path, damage)
        raise ValueError(
            f"No checkpoint in {self.root} is known to be whole. If another trainer wrote them, "
            "resume from one by its own path. Otherwise choose another output_dir."
        )


def first_step(checkpoint: Path | None) -> int:
    """The number of steps that a run from `checkpoint` has behind it."""
    if checkpoint is None:
        return 0
    return json.loads((checkpoint / TRAINER_STATE).read_bytes())["global_step"]


def step_in_name(path: Path) -> int | None:
    found = re.fullmatch(r"checkpoint-([0-9]+)", path.name)
    return int(found[1]) if found else None


def _step(path: Path) -> int:
    """It is -1 for anything but a checkpoint's folder."""
    step = step_in_name(path)
    return step if step is not None and path.is_dir() else -1


def _named(path: Path) -> Path:
    """The checkpoint at `path`, or the newest whole one if that is a run's folder."""
    if Checkpoints(path).all():
        return Checkpoints(path).newest_whole()
    if (path / MANIFEST).exists():
        damage = _damage(path)
        if damage:
            raise ValueError(
                f"{path} is damaged: {damage}. Resume from {path.parent}, for the newest whole one."
            )
    elif (path / TRAINER_STATE).exists():
        logger.warning(
            "fastgrpo: %s has no %s, so it cannot be checked for damage.", path, MANIFEST
        )
    else:
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. "
            "Give a checkpoint-N folder, or the output_dir that holds it."
        )
    return path


def _seal(folder: Path) -> None:
    """Flushes the files to disk, and lists their checksums."""
    files = {file.as_posix(): _checksum(folder / file) for file in staging.flushed(folder)}
    manifest = {"format": FORMAT, "crc32": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
    staging.flushed(folder)


def _damage(folder: Path) -> str | None:
    """A rename is atomic here, but a copy or a cloud drive may deliver only some of the files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
        files = {} if is_newer else dict(manifest["crc32"])
    except (OSError, ValueError, LookupError, TypeError):
        return f"its {MANIFEST} is missing or unreadable"
    if is_newer:
        raise ValueError(
            f"{folder} has format {manifest['format']}, and this fastgrpo reads formats up to "
            f"{FORMAT}. Upgrade it."
        )
    for name, checksum in files.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return f"{name} is missing or is not as it was written"
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
