"""The checkpoints in a run's folder: written whole or not at all, and checked before a run resumes from one."""

import json
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastgrpo.runs import drive
from fastgrpo.util import staging

logger = logging.getLogger(__name__)

FORMAT = 2
MANIFEST = "fastgrpo_checkpoint.json"

Resume = str | os.PathLike[str] | bool | None


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def path(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def all(self) -> list[Path]:
        """Oldest first."""
        return sorted(
            (path for path in self.root.glob("checkpoint-*") if _step(path) >= 0), key=_step
        )

    def starting_point(self, resume: Resume, *, overwrite: bool) -> Path | None:
        """The checkpoint to resume from, if any. Raises if the run would overwrite other checkpoints unasked."""
        start = self._chosen(resume)
        if not overwrite and (others := self.in_the_way(start)):
            if start is None:
                way_on = "go on with that run by resume_from_checkpoint=True"
            else:
                way_on = f"resume from {others[-1].name} in place of {start}"
            raise FileExistsError(
                f"{self.root} holds {others[-1].name} of an earlier run, which this one would overwrite. Choose "
                f"another output_dir, {way_on}, or delete its checkpoints by overwrite_output_dir=True."
            )
        return start

    def in_the_way(self, start: Path | None) -> list[Path]:
        """The checkpoints that a run from `start` would overwrite. Its own damaged later ones do not count."""
        if start is None or start.parent.resolve() != self.root.resolve():
            return self.all()
        is_ours = (start / MANIFEST).exists()
        return [
            path
            for path in self.all()
            if _step(path) > _step(start) and not (is_ours and _damage(path))
        ]

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A folder to fill, which then becomes the checkpoint in one rename."""
        on_drive = drive.holds(self.root)
        try:
            with staging.scratch(Path(tempfile.gettempdir()) if on_drive else self.root) as scratch:
                (folder := scratch / "checkpoint").mkdir()
                yield folder
                files = {
                    file.as_posix(): _checksum(folder / file) for file in staging.flushed(folder)
                }
                manifest = {"format": FORMAT, "crc32": files}
                (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
                staging.flushed(folder)
                if on_drive:
                    drive.deliver(folder, self.path(step))
                else:
                    staging.remove(self.path(step))
                    folder.rename(self.path(step))
        except Exception as error:  # torch and safetensors each have their own for a full disk.
            raise OSError(
                f"{self.path(step)} could not be written ({error}). Earlier checkpoints are untouched. If the disk "
                "is full, free some of it or lower save_total_limit, and go on by resume_from_checkpoint=True."
            ) from error

    def keep_newest(self, count: int, step: int, best: str | None) -> None:
        """Delete all but `count` of the checkpoints up to `step`. The newest and the best are always kept."""
        *older, _ = (path for path in self.all() if _step(path) <= step)
        spare = [path for path in older if not (best and path.name == Path(best).name)]
        for path in spare[: max(len(older) + 1 - count, 0)]:
            self.remove(path)

    def remove(self, checkpoint: Path) -> None:
        (drive.retire if drive.holds(self.root) else staging.remove)(checkpoint)

    def _chosen(self, resume: Resume) -> Path | None:
        if isinstance(resume, str) and resume.lower() in (
            "true",
            "false",
        ):  # from a flag or a settings file
            resume = resume.lower() == "true"
        if not resume:
            return None
        if resume is True:
            if not self.all():
                logger.warning(
                    "fastgrpo: %s has no checkpoint yet, so training starts from the beginning.",
                    self.root,
                )
                return None
            return self._newest_whole()
        path = Path(resume).expanduser()
        if Checkpoints(path).all():
            return Checkpoints(path)._newest_whole()
        if not (path / MANIFEST).exists():
            if not (path / "trainer_state.json").exists():
                raise FileNotFoundError(
                    f"There is no checkpoint at {path}. Give a checkpoint-N folder, or the output_dir that holds it."
                )
            logger.warning(
                "fastgrpo: %s has no %s, so it cannot be checked for damage.", path, MANIFEST
            )
        elif damage := _damage(path):
            raise ValueError(
                f"{path} is damaged: {damage}. Resume from {path.parent}, for the newest whole one."
            )
        return path

    def _newest_whole(self) -> Path:
        for path in reversed(self.all()):
            if (damage := _damage(path)) is None:
                return path
            logger.warning("fastgrpo: %s is skipped, since %s.", path, damage)
        raise ValueError(
            f"No checkpoint in {self.root} is known to be whole. If another trainer wrote them, resume from one by "
            "its own path. Otherwise choose another output_dir."
        )


def first_step(checkpoint: Path | None) -> int:
    """The number of steps that a run from `checkpoint` has behind it."""
    return (
        json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
        if checkpoint
        else 0
    )


def _step(path: Path) -> int:
    found = re.fullmatch(r"checkpoint-([0-9]+)", path.name)
    return int(found[1]) if found and path.is_dir() else -1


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
            f"{folder} has format {manifest['format']}, and this fastgrpo reads formats up to {FORMAT}. Upgrade it."
        )
    for name, checksum in files.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return f"{name} is missing or is not as it was written"
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
