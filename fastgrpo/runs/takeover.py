"""`Takeover` clears a folder for a run, and loses nothing that it was not told to overwrite."""

import itertools
import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fastgrpo.runs import card, model_files, result
from fastgrpo.runs.checkpoints import first_step
from fastgrpo.runs.folder import LOGS, RunFolder
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


@dataclass
class Takeover:
    """Once it is carried out, any weights in the folder itself were saved since the run began."""

    folder: RunFolder
    start: Path | None  # the checkpoint that the run resumes from
    overwrite: bool
    inputs: Collection[Path]  # the folders that the model was loaded from

    def __post_init__(self) -> None:
        self._in_the_way = self.folder.checkpoints.in_the_way(self.start)
        if self.folder.last_good.is_dir() and not self.resumes_in_place:
            self._in_the_way.append(self.folder.last_good)
        for path in self._in_the_way:
            if path.resolve() in self.inputs:
                raise ValueError(
                    f"The model was loaded from {path}, which this run would replace. Choose "
                    "another output_dir, or go on with that run by "
                    f"resume_from_checkpoint={str(path)!r}."
                )

    @property
    def resumes_in_place(self) -> bool:
        return self.start is not None and self.start.parent.resolve() == self.folder.path.resolve()

    def carry_out(self, step: int, *, has_trained: bool) -> None:
        """`step` is that of the weights that the run has now."""
        weights = model_files.weights_in(self.folder.path)
        saved = result.in_the_root(self.folder) if self.resumes_in_place else None
        if saved == step and not has_trained:
            weights = []  # They are still the result.
        is_a_copy = saved == first_step(self.start)
        is_an_input = self.folder.path.resolve() in self.inputs

        if is_a_copy or (self.overwrite and not is_an_input):
            self._delete(weights)
            weights = []
        if self.overwrite:
            while self._in_the_way:
                self.folder.checkpoints.remove(self._in_the_way.pop())
        if weights or self._in_the_way:
            self._set_aside(weights)

    def _delete(self, weights: list[Path]) -> None:
        for path in self._with_card(weights):
            path.unlink()

    def _set_aside(self, weights: list[Path]) -> None:
        """The new folder is a run's folder too, which every command takes."""
        root = self.folder.path
        names = (root / f"earlier-{number}" for number in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir()
        for path in model_files.matching(root, (*LOGS, *model_files.TOKENIZER)):
            copy = aside / path.relative_to(root)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        for path in [*self._with_card(weights), *self._in_the_way]:
            path.rename(aside / path.name)
        message = f"{root} held weights that this run would replace. They are now in {aside}."
        logger.warning("fastgrpo: %s", printable(message))

    def _with_card(self, weights: list[Path]) -> list[Path]:
        path = self.folder.path / card.CARD
        if weights and path.exists() and card.is_replaceable(path):
            return [*weights, path]
        return weights
