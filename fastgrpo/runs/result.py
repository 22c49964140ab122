"""Which weights a folder stands for. Every command, and `from_pretrained`, asks here."""

import json
from pathlib import Path
from typing import NamedTuple

from fastgrpo.runs import model_files
from fastgrpo.runs.checkpoints import step_in_name
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.history import History


class Weights(NamedTuple):
    path: Path
    step: int | None  # None if they are not known to come from the folder's run


def of(path: Path) -> Weights:
    """A finished run's final weights, or an unfinished one's newest whole checkpoint.

    A checkpoint, or a folder that is no run's, stands for itself.
    """
    step = step_in_name(path.resolve())
    folder = RunFolder(path)
    if step is not None or not folder.is_a_run:
        return Weights(path, step)

    history = folder.history()
    saved = in_the_root(folder)
    has_weights = bool(model_files.weights_in(path))
    if has_weights and saved is None and (path / model_files.STAMP).exists():
        return Weights(path, None)  # The user has saved another model here.
    if saved == history.final_step or not folder.checkpoints.all():
        return Weights(path, saved)

    kept = folder.checkpoints.path(history.final_step)
    checkpoint = kept if history.kept_step and kept.exists() else folder.checkpoints.newest_usable()
    step = step_in_name(checkpoint)
    if saved is not None and saved > (step or 0):
        return Weights(path, saved)
    return Weights(checkpoint, step)


def in_the_root(folder: RunFolder) -> int | None:
    """The step of the weights in the folder itself, if they are those of its run."""
    if not model_files.weights_in(folder.path):
        return None
    history = folder.history()
    stamped = _stamp_in(folder.path)
    if stamped is None:  # Formats 1 and 2 saved there only when a run had finished.
        return history.final_step if history.has_finished else None
    step, signature = stamped
    return step if step and signature == history.signature(step) else None


def stamped_step(folder: Path) -> int:
    """How many steps the weights in any folder have behind them, or 0 if that is not known."""
    step, _ = _stamp_in(folder) or (0, 0)
    return step


def _stamp_in(folder: Path) -> tuple[int, int] | None:
    try:
        values = json.loads((folder / model_files.STAMP).read_bytes())
        return int(values["step"]), int(values["run"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def stamp(folder: Path, history: History, step: int) -> None:
    """Notes which step of which run the weights in `folder` are."""
    values = {"step": step, "run": history.signature(step)}
    (folder / model_files.STAMP).write_text(json.dumps(values))


def openable(name: str) -> str:
    """What to load for a Hub name or a folder."""
    path = Path(name)
    if not RunFolder(path).is_a_run:
        return name
    weights = of(path)
    if not model_files.weights_in(weights.path):
        raise FileNotFoundError(
            f"The run in {name} has saved no weights. If it is still training, wait for its first "
            "checkpoint. If it was killed, train again with a lower save_steps."
        )
    return name if weights.path == path else str(weights.path)
