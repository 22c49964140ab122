"""Gives TRL's trainer the care that ours takes of a run: its folder, its checkpoints, and resuming from them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.export.destinations import check_not_the_base
from fastgrpo.patches.trl.checkpoints import save_atomically
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import check_base_can_be_found
from fastgrpo.policy.threads import THREADS
from fastgrpo.runs.checkpoints import Checkpoints, first_step
from fastgrpo.runs.lock import locked
from fastgrpo.training.checkpoint.resuming import ConfigOverCheckpoint
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.util import staging
from fastgrpo.util.signals import Signals
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


class Protection(TrainerCallback):
    """Only the one trainer object is changed, and not its class."""

    def __init__(self, trainer: Any, policy: Policy | None) -> None:
        self._trainer = trainer
        self._policy = policy
        self._signals = Signals()
        self._settings: RunSettings | None = None
        self._saved_step, self._weights_are_whole = 0, False
        # DeepSpeed and FSDP partition the weights and keep the optimizer, so their settings are not compared.
        self._is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        self._config_over_checkpoint = ConfigOverCheckpoint()
        self._write_checkpoint = save_atomically(trainer, self._complete, self._after_saving)

        methods: dict[str, Callable[..., Any]] = {"train": self._train, "evaluate": self._evaluate}
        methods |= {"training_step": self._interruptible, "prediction_step": self._interruptible}
        methods |= {"save_model": self._save_model}
        if not self._is_sharded:
            methods["create_scheduler"] = self._create_scheduler
            trainer.callback_handler.callbacks.insert(0, self._config_over_checkpoint)
        for name, around in methods.items():
            original = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(around, original), original))
        trainer.callback_handler.callbacks.insert(0, self)

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        self._saved_step, self._weights_are_whole = state.global_step, True

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = True

    def _train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer, folder = self._trainer, Path(self._trainer.args.output_dir)
        check_not_the_base(folder, base_model(trainer.model))
        check_base_can_be_found(trainer.model)
        self._weights_are_whole = False
        with ExitStack() as stack:
            stack.enter_context(THREADS.following_the_load(trainer.args.device))
            if trainer.is_world_process_zero():
                stack.enter_context(locked(folder))
                staging.clear_leftovers(folder)
            if not self._is_sharded:
                self._compare_settings(folder, resume_from_checkpoint)
            # With several ranks a save needs them all, and a signal does not stop them at the same place.
            if is_alone := trainer.args.world_size == 1:
                stack.enter_context(self._signals.held())
            try:
                return train(resume_from_checkpoint, *args, **kwargs)
            except BaseException:
                if (
                    is_alone
                    and self._weights_are_whole
                    and trainer.state.global_step > self._saved_step
                ):
                    self._save_last()
                raise

    def _compare_settings(self, folder: Path, resume: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        rewards = Rewards(trainer.reward_funcs, None).functions if trainer.reward_funcs else {}
        self._settings = RunSettings.of(
            trainer.model, args, rewards, trainer.train_dataset, policy=self._policy
        )
        start = (
            next(reversed(Checkpoints(folder).all()), None)
            if resume is True
            else resume and Path(resume)
        )
        if start and (start / "trainer_state.json").exists():  # If not, TRL says what is missing.
            epoch = TrainerState.load_from_json(str(start / "trainer_state.json")).epoch or 0
            is_finished = (
                first_step(start) >= args.max_steps
                if args.max_steps > 0
                else epoch >= args.num_train_epochs
            )
            self._settings.check_against(start, is_finished=is_finished)
            self._settings.keep_precision_of(start)

    def _save_last(self) -> None:
        try:
            path = self._write_checkpoint()
        except Exception as error:  # noqa: BLE001  (The user needs to see what stopped the run, too.)
            logger.error(
                "fastgrpo: no last checkpoint could be written (%s).", printable(str(error))
            )
        else:
            logger.warning(
                "fastgrpo: stopped, and saved %s. resume_from_checkpoint=True goes on from it.",
                path,
            )

    def _complete(self, checkpoint: Path) -> None:
        if self._settings:
            self._settings.save(checkpoint)

    def _after_saving(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        self._saved_step = state.global_step
        if (limit := args.save_total_limit or 0) > 0:
            Checkpoints(Path(args.output_dir)).keep_newest(
                limit, state.global_step, state.best_model_checkpoint
            )

    def _interruptible(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._signals.allowed():
            return step(*args, **kwargs)

    def _create_scheduler(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler = create(*args, **kwargs)
        self._config_over_checkpoint.remember(self._trainer.optimizer)
        return scheduler

    def _save_model(
        self, save: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        save(output_dir, *args, **kwargs)
        if (
            self._trainer.args.should_save
            and (folder := Path(output_dir or self._trainer.args.output_dir)).is_dir()
        ):
            note.write(self._trainer.model, folder)

    def _evaluate(
        self, evaluate: Callable[..., dict[str, float]], *args: Any, **kwargs: Any
    ) -> dict[str, float]:
        """Older releases log the reward and do not return it, so the best checkpoint could not be chosen by it."""
        metrics, history = evaluate(*args, **kwargs), self._trainer.state.log_history
        metrics |= {
            name: value
            for entry in history[-1:]
            for name, value in entry.items()
            if name == "eval_reward"
        }
        return metrics
