"""A `Trainer` that does not lose work: whole checkpoints, exact resuming, and a last save whatever stops it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainerCallback

from fastgrpo.export.described import write_card
from fastgrpo.export.destinations import WEIGHT_FILES, check_folder, check_repository
from fastgrpo.patches.trainer import OwnCheckpoints
from fastgrpo.policy import migration, warm_weights
from fastgrpo.policy.image_prompts import save_processor
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.checkpoints import Checkpoints, Resume, first_step
from fastgrpo.runs.lock import RunLock, locked
from fastgrpo.runs.run_logger import RunLogger
from fastgrpo.training.checkpoint.resuming import ConfigOverCheckpoint
from fastgrpo.training.checkpoint.state import ResumeState
from fastgrpo.training.ranks import Ranks
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.util import staging
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _AfterEachStep(TrainerCallback):
    action: Callable[[], None]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.action()


class SavingTrainer(OwnCheckpoints):
    _ranks: Ranks
    _run_logger: RunLogger
    _resume_state: ResumeState
    _settings: RunSettings
    _lock: RunLock  # on the first rank
    _in_the_way: list[Path]  # an earlier run's checkpoints, which go once this run has taken a step
    _saved_step = 0
    # The latest step whose gradient is complete. While `global_step` is below it, the weights may be half updated.
    _computed_step = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._config_over_checkpoint = ConfigOverCheckpoint()
        self.callback_handler.callbacks[:0] = [
            self._config_over_checkpoint,
            _AfterEachStep(self._take_over_folder),
        ]

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(*args, **kwargs)
        self._config_over_checkpoint.remember(self.optimizer)
        return scheduler

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the adapter, or the whole model if there is none. A failure leaves the earlier files whole."""
        if self.args.should_save:
            folder, is_adapter = (
                Path(output_dir or self.args.output_dir),
                isinstance(self.model, PeftModel),
            )
            check_folder(folder, Policy.of(self.model).model, is_adapter=is_adapter)
            with staging.staged(
                folder, [warm_weights.FILE] if is_adapter else WEIGHT_FILES
            ) as stage:
                self._write_model(stage)
                save_processor(Policy.of(self.model).model, stage)
                self._write_card(stage, folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Writes README.md into `output_dir` again, with any evaluation that came after training."""
        if self.args.should_save:
            with staging.staged(Path(self.args.output_dir)) as stage:
                self._write_card(stage, Path(self.args.output_dir))

    def _write_card(self, stage: Path, folder: Path) -> None:
        policy = Policy.of(self.model)
        if self._run_logger.run.history:
            policy.run = self._run_logger.run
        write_card(
            policy, stage, folder, "adapter" if isinstance(self.model, PeftModel) else "model"
        )

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(Path(self.args.output_dir))

    @contextmanager
    def _run_folder(
        self, resume: Resume, settings: RunSettings, steps: int
    ) -> Iterator[Path | None]:
        """Holds `output_dir` for a run of `steps` steps, and yields the checkpoint to resume from."""
        start, self._settings, self._in_the_way = None, settings, []
        with ExitStack() as stack:
            with self._ranks.together():
                if self._ranks.is_first:
                    self._lock = stack.enter_context(locked(self._checkpoints.root))
                    start = self._checkpoints.starting_point(
                        resume, overwrite=self.args.overwrite_output_dir
                    )
                    self._in_the_way = self._checkpoints.in_the_way(start)
                    self._check_nothing_is_lost()
                if start := self._ranks.gather(start)[0]:
                    start = stack.enter_context(migration.in_current_names(start, self.model))
                    if (
                        isinstance(self.model, PeftModel)
                        and Policy.of(self.model).has_default_targets
                    ):
                        migration.widen_default_adapter(self.model, start)
                if self._ranks.is_first:
                    if start:
                        migration.warn_if_experts_differ(self.model, start)
                        settings.check_against(start, is_finished=first_step(start) >= steps > 0)
                    staging.clear_leftovers(self._checkpoints.root)
            self._saved_step = self._computed_step = first_step(start)
            yield start

    def _check_nothing_is_lost(self) -> None:
        policy, is_adapter = Policy.of(self.model), isinstance(self.model, PeftModel)
        check_folder(self._checkpoints.root, policy.model, is_adapter=is_adapter)
        if self.args.push_to_hub:
            check_repository(self.hub_model_id, [], policy.model, is_adapter=is_adapter)
        inputs = {policy.adapter_folder, Path(policy.model.name_or_path).resolve()}
        if lost := [path for path in self._in_the_way if path.resolve() in inputs]:
            raise ValueError(
                f"The model was loaded from {lost[0]}, which overwrite_output_dir=True would delete. Choose another "
                f"output_dir, or go on with that run by resume_from_checkpoint={str(lost[0])!r}."
            )

    def _take_over_folder(self) -> None:
        if self._ranks.is_first:
            self._lock.check()
            while self._in_the_way:
                self._checkpoints.remove(self._in_the_way.pop())

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        with self._ranks.signals.held():
            try:
                yield
            except BaseException as error:
                if (
                    self._ranks.is_first
                    and min(self._computed_step, self.state.global_step) > self._saved_step
                ):
                    self._save_last()
                self._report_failure(error)
                self._ranks.wait_after_failure()
                raise

    def _report_failure(self, error: BaseException) -> None:
        cause = (
            f"It failed with {type(error).__name__}: {error!s:.300}"
            if isinstance(error, Exception)
            else ""
        )
        newest = "".join(
            f" To go on, resume from {path.name}." for path in self._checkpoints.all()[-1:]
        )
        self._run_logger.stop_reason = f"{cause.rstrip('. ') or 'It was interrupted'}.{newest}"
        self._run_logger.write_report()

    def _save_last(self) -> None:
        """No older checkpoint is deleted for this one, since whatever stopped the run may have spoiled its weights."""
        if self.state.global_step < self._computed_step:
            logger.warning(
                "fastgrpo: the optimizer's step failed, so only some weights may have its update. They are saved "
                "without the optimizer's running averages, which a resumed run builds up again."
            )
            self.optimizer.state.clear()
            self.state.global_step = self._computed_step
        try:
            path = self._write_checkpoint()
        except OSError as error:  # The user needs to see what stopped the run, too.
            logger.error("fastgrpo: %s", printable(str(error)))
        else:
            logger.warning(
                "fastgrpo: stopped, and saved %s. resume_from_checkpoint=True goes on from it.",
                path,
            )

    def _checkpoint(self) -> None:
        self._saved_step = self.state.global_step
        with self._ranks.together():
            if self._ranks.is_first:
                self._upload(self._write_checkpoint())
                if (limit := self.args.save_total_limit or 0) > 0:
                    self._checkpoints.keep_newest(
                        limit, self.state.global_step, self.state.best_model_checkpoint
                    )

    def _write_checkpoint(self) -> Path:
        self._take_over_folder()
        path = self._checkpoints.path(self.state.global_step)
        with self._checkpoints.writing(self.state.global_step) as folder:
            self._write_model(folder)
            save_processor(Policy.of(self.model).model, folder)
            self._write_progress(folder, path)
            self._resume_state.save(folder)
            self._settings.save(folder)
        return path
