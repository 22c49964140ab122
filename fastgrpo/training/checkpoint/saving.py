"""A `Trainer` that does not lose work: whole checkpoints, exact resuming, and a last save whatever stops it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel

from fastgrpo import staging
from fastgrpo.model.export import SHARDS, adapter
from fastgrpo.patches.trainer import OwnCheckpoints
from fastgrpo.text import printable
from fastgrpo.training.checkpoint.folders import Checkpoints, Resume
from fastgrpo.training.checkpoint.state import ResumeState
from fastgrpo.training.distributed import Ranks

logger = logging.getLogger(__name__)


class SavingTrainer(OwnCheckpoints):
    _ranks: Ranks
    _resume_state: ResumeState
    # The latest step that is in no checkpoint. While `global_step` is below it, the weights may be half updated.
    _unsaved_step: int | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the adapter, or the whole model if there is none. A failure leaves the earlier files whole."""
        if self.args.should_save:
            replacing = "" if isinstance(self.model, PeftModel) else SHARDS
            with staging.staged(Path(output_dir or self.args.output_dir), replacing) as stage:
                self._write_model(stage)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(Path(self.args.output_dir))

    def _starting_point(self, resume: Resume) -> Path | None:
        """The checkpoint to resume from, with the folder made ready for the run."""
        start, checkpoints = None, self._checkpoints
        with self._ranks.together():
            if self._ranks.is_first:
                start = checkpoints.starting_point(resume, overwrite=self.args.overwrite_output_dir)
                for path in checkpoints.in_the_way(start):
                    staging.remove(path)
                staging.clear_leftovers(checkpoints.root)
            return self._ranks.gather(start)[0]

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        self._unsaved_step = None
        with self._ranks.signals.held():
            try:
                yield
            except BaseException:
                if self._ranks.is_first and self._unsaved_step == self.state.global_step:
                    self._save_last()
                self._ranks.wait_after_failure()
                raise

    def _save_last(self) -> None:
        """No older checkpoint is deleted for this one, since whatever stopped the run may have spoiled its weights."""
        try:
            path = self._write_checkpoint()
        except OSError as error:  # The user needs to see what stopped the run, too.
            logger.error("fastgrpo: %s", printable(str(error)))
        else:
            logger.warning("fastgrpo: stopped, and saved %s. resume_from_checkpoint=True goes on from it.", path)

    def _checkpoint(self) -> None:
        self._unsaved_step = None
        with self._ranks.together():
            if self._ranks.is_first:
                self._upload(self._write_checkpoint())
                if (limit := self.args.save_total_limit or 0) > 0:
                    self._checkpoints.keep_newest(limit, self.state.global_step, self.state.best_model_checkpoint)

    def _write_checkpoint(self) -> Path:
        path = self._checkpoints.path(self.state.global_step)
        with self._checkpoints.writing(self.state.global_step) as folder:
            self._write_model(folder)
            self._write_progress(folder, path)
            self._resume_state.save(folder)
        return path

    def _write_model(self, folder: Path) -> None:
        super()._write_model(folder)
        if isinstance(self.model, PeftModel):
            adapter.note_base(self.model, folder)
