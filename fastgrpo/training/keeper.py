"""The care that both trainers take of a run: its folder, its history, and a last checkpoint."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from fastgrpo.data import frames
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.checkpoints import first_step
from fastgrpo.runs.folder import RunFolder, save_history, saved_history
from fastgrpo.runs.history import Subject
from fastgrpo.runs.recorder import Recorder
from fastgrpo.training import fingerprints
from fastgrpo.training.resuming import ConfigOverCheckpoint
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


class RunKeeper(TrainerCallback):
    """A subclass says how its trainer writes a checkpoint, and when the weights are fit for one."""

    def __init__(self, trainer: Trainer, policy: Policy | None) -> None:
        """`policy` is None for a model that is not one of ours."""
        self.trainer = trainer
        self.recorder = Recorder()
        self.folder = RunFolder(Path(trainer.args.output_dir))
        self.config_over_checkpoint = ConfigOverCheckpoint()
        self._policy = policy
        self._settings: RunSettings | None = None
        self._saved_step = 0
        self._data_checksums: list[tuple[object, int]] = []
        self._reward_checksums: list[tuple[object, int]] = []
        trainer.callback_handler.callbacks.insert(0, self)
        trainer.add_callback(self.recorder)

    def _rewards(self) -> Mapping[str, object]:
        """The reward functions, by name."""
        raise NotImplementedError

    def _has_unsaved_step(self) -> bool:
        """Whether this process can and should save, if the run stops now."""
        raise NotImplementedError

    def _write_last_checkpoint(self) -> Path:
        raise NotImplementedError

    def follow_config_on_resuming(self) -> None:
        """The trainer must then call `config_over_checkpoint.remember` as it makes a scheduler."""
        self.trainer.callback_handler.callbacks.insert(0, self.config_over_checkpoint)

    @contextmanager
    def running(self, start: Path | None) -> Iterator[None]:
        """Train inside this block. Whatever stops the run, its last step is saved."""
        self._saved_step = first_step(start)
        subject = self._subject(self.trainer.train_dataset)
        self.recorder.prepare(self.folder, subject, saved_history(start) if start else None)
        try:
            yield
        except BaseException as error:
            if self._has_unsaved_step():
                self._save_last()
            self.recorder.note_stop(self.trainer.state.global_step, self._stop_reason(error))
            raise

    @contextmanager
    def evaluating(self, dataset: Any) -> Iterator[None]:
        """What is logged inside the block is about this argument of `Trainer.evaluate`."""
        if dataset is None:
            dataset = self.trainer.eval_dataset
        elif isinstance(dataset, str) and isinstance(self.trainer.eval_dataset, Mapping):
            dataset = self.trainer.eval_dataset[dataset]
        outer = self.recorder.subject
        self.recorder.subject = self._subject(dataset)
        try:
            yield
        finally:
            self.recorder.subject = outer

    def _add_own_files(self, checkpoint: Path) -> None:
        save_history(self.recorder.history, checkpoint)
        if self._settings:
            self._settings.save(checkpoint)

    def _delete_old_checkpoints(self) -> None:
        state = self.trainer.state
        limit = self.trainer.args.save_total_limit or 0
        if limit > 0:
            best = state.best_model_checkpoint
            self.folder.checkpoints.keep_newest(limit, state.global_step, best)

    def _save_last(self) -> None:
        """It deletes no older checkpoint, since what stopped the run may have spoiled this one."""
        try:
            path = self._write_last_checkpoint()
        except Exception as error:  # noqa: BLE001  (The user needs to see what stopped the run.)
            cause = printable(str(error))
            logger.error("fastgrpo: no last checkpoint could be written (%s).", cause)
        else:
            logger.warning(
                "fastgrpo: stopped, and saved %s. resume_from_checkpoint=True goes on from it.",
                path,
            )

    def _stop_reason(self, error: BaseException) -> str:
        """An error's own text is left out, since it may hold a key or a prompt."""
        if not isinstance(error, Exception):
            reason = "It was interrupted."
        elif error.__cause__ is None:
            reason = f"It failed with {type(error).__name__}."
        else:
            cause = type(error.__cause__).__name__
            reason = f"It failed with {type(error).__name__}, caused by {cause}."
        newest = self.folder.checkpoints.newest()
        if newest:
            reason += f" To go on, resume from {newest.name}."
        return reason

    def _subject(self, dataset: Any) -> Subject:
        rewards = {
            name: _remembered(self._reward_checksums, function, _reward_checksum)
            for name, function in self._rewards().items()
        }
        return Subject(
            warm_start=bool(self._policy and self._policy.origin.warm_weights),
            data=_remembered(self._data_checksums, dataset, _data_checksum),
            rewards=fingerprints.checksum(rewards),
        )


def _remembered(
    known: list[tuple[object, int]], thing: object, checksum: Callable[[Any], int]
) -> int:
    """Each object is read only once.

    A data set may have a random transform, and a function may fill a cache or have its file edited
    during the run. None of that makes it another one.
    """
    for other, value in known:
        if other is thing:
            return value
    value = checksum(thing)
    known.append((thing, value))
    return value


def _reward_checksum(function: object) -> int:
    return fingerprints.of_functions({"reward": function})["reward"]


def _data_checksum(dataset: Any) -> int:
    if isinstance(dataset, Mapping | str):  # `Trainer` goes on to evaluate each part by itself.
        return 0
    rows = list(frames.records(dataset)) if frames.is_frame(dataset) else dataset
    return fingerprints.checksum(fingerprints.of_data(rows))
