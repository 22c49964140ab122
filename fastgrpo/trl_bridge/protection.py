"""Gives TRL's trainer the care that ours takes of a run."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainerState

from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.export.destinations import check_not_the_base
from fastgrpo.patches.trl.checkpoints import save_atomically
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import check_nothing_was_merged
from fastgrpo.policy.threads import THREADS
from fastgrpo.runs.checkpoints import TRAINER_STATE, first_step
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training.keeper import RunKeeper
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.util.signals import Signals


class Protection(RunKeeper):
    """Only the one trainer object is changed, and not its class."""

    def __init__(self, trainer: Any, policy: Policy | None) -> None:
        """`policy` is the trainer's copy, if the model is one of ours."""
        super().__init__(trainer, policy)
        self._signals = Signals()
        self._weights_are_whole = False
        # DeepSpeed and FSDP partition the weights and keep the optimizer, so their settings are
        # not compared.
        self._is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        self._write_checkpoint = save_atomically(trainer, self._add_own_files, self._after_saving)

        self._wrap("train", self._train)
        self._wrap("evaluate", self._evaluate)
        self._wrap("training_step", self._interruptible)
        self._wrap("prediction_step", self._interruptible)
        self._wrap("save_model", self._save_model)
        if not self._is_sharded:
            self._wrap("create_scheduler", self._create_scheduler)
            self.follow_config_on_resuming()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = True

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = True

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self.trainer, name)
        setattr(self.trainer, name, update_wrapper(partial(around, original), original))

    def _train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer = self.trainer
        self.folder = RunFolder(Path(trainer.args.output_dir))
        check_not_the_base(self.folder.path, base_model(trainer.model))
        if self._policy and isinstance(trainer.model, PeftModel):
            check_nothing_was_merged(self._policy)
        self._weights_are_whole = False
        with ExitStack() as stack:
            stack.enter_context(THREADS.following_the_load(trainer.args.device))
            if trainer.is_world_process_zero():
                stack.enter_context(self.folder.held())
                self.folder.clear_leftovers()
            start = self._starting_point(resume_from_checkpoint)
            if not self._is_sharded:
                self._compare_settings(start)
            if self._is_alone:
                stack.enter_context(self._signals.held())
            with self.running(start):
                return train(resume_from_checkpoint, *args, **kwargs)

    @property
    def _is_alone(self) -> bool:
        """With several ranks a save needs them all, and a signal stops each at another place."""
        return self.trainer.args.world_size == 1

    def _starting_point(self, resume: Any) -> Path | None:
        """The checkpoint that transformers will choose. If it is missing, transformers says so."""
        if not resume:
            return None
        start = self.folder.checkpoints.newest() if resume is True else Path(resume)
        return start if start and (start / TRAINER_STATE).exists() else None

    def _compare_settings(self, start: Path | None) -> None:
        trainer = self.trainer
        self._settings = RunSettings.of(
            trainer.model, trainer.args, self._rewards(), trainer.train_dataset, policy=self._policy
        )
        if start:
            self._settings.check_against(start, is_finished=self._is_finished(start))
            self._settings.keep_precision_of(start)

    def _is_finished(self, checkpoint: Path) -> bool:
        args = self.trainer.args
        if args.max_steps > 0:
            return first_step(checkpoint) >= args.max_steps
        state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE))
        return (state.epoch or 0) >= args.num_train_epochs

    def _rewards(self) -> Mapping[str, object]:
        functions = self.trainer.reward_funcs
        return Rewards(functions, None).functions if functions else {}

    def _has_unsaved_step(self) -> bool:
        is_new = self.trainer.state.global_step > self._saved_step
        return self._is_alone and self._weights_are_whole and is_new

    def _write_last_checkpoint(self) -> Path:
        return self._write_checkpoint()

    def _after_saving(self) -> None:
        self._saved_step = self.trainer.state.global_step
        self._delete_old_checkpoints()

    def _interruptible(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._signals.allowed():
            return step(*args, **kwargs)

    def _create_scheduler(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler = create(*args, **kwargs)
        self.config_over_checkpoint.remember(self.trainer.optimizer)
        return scheduler

    def _save_model(
        self, save: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        save(output_dir, *args, **kwargs)
        folder = Path(output_dir or self.trainer.args.output_dir)
        if self.trainer.args.should_save and folder.is_dir():
            note.write(self.trainer.model, folder)

    def _evaluate(
        self,
        evaluate: Callable[..., dict[str, float]],
        eval_dataset: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, float]:
        with self.evaluating(eval_dataset):
            metrics = evaluate(eval_dataset, *args, **kwargs)
        # Older releases only log the reward, so the best checkpoint could not be chosen by it.
        log = self.trainer.state.log_history
        if log and "eval_reward" in log[-1]:
            metrics["eval_reward"] = log[-1]["eval_reward"]
        return metrics
