"""Gives TRL's trainer the care that ours takes of a run."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from peft import PeftModel
from transformers import TrainerState

from fastgrpo.episodes.overlap import all_keys
from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.export.described import form_of
from fastgrpo.export.destinations import check_not_the_base
from fastgrpo.patches.trl.checkpoints import save_atomically
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import check_nothing_was_merged
from fastgrpo.policy.threads import THREADS
from fastgrpo.runs import card
from fastgrpo.runs.checkpoints import TRAINER_STATE, first_step
from fastgrpo.training.keeper import RunKeeper
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.trl_bridge.job import job_of
from fastgrpo.util.signals import Signals


class Protection(RunKeeper):
    """Only the one trainer object is changed, and not its class."""

    def __init__(self, trainer: Any, policy: Policy | None) -> None:
        """`policy` is the trainer's copy, if the model is one of ours."""
        has_environment = getattr(trainer, "environment_factory", None) is not None
        own_policy = Policy.find(trainer.model)
        super().__init__(trainer, own_policy, has_environment=has_environment)
        self._trainers_policy = policy
        self._signals = Signals()
        self._weights_are_whole = False
        # DeepSpeed and FSDP partition the weights and keep the optimizer, so their settings are
        # not compared.
        self._is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        self._write_checkpoint = save_atomically(
            trainer, self._add_own_files, self._delete_old_checkpoints
        )

        self._wrap("train", self._train)
        self._wrap("evaluate", self._evaluate)
        self._wrap("training_step", self._training_step)
        self._wrap("prediction_step", self._interruptible)
        self._wrap("save_model", self._save_model)
        self._wrap("create_model_card", self._create_model_card)
        trainer.push_to_hub = self.uploads.push_to_hub
        if not self._is_sharded:
            self._wrap("create_scheduler", self._create_scheduler)
            self.follow_config_on_resuming()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = True

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._weights_are_whole = False

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._weights_are_whole = True
        super().on_step_end(*args, **kwargs)

    def on_save(self, *_: Any, **__: Any) -> None:
        """Every rank notes it, or they would disagree on whether a last checkpoint is due."""
        self.recorder.saved_step = self.trainer.state.global_step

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
        self.folder = self._output_folder()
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
            self._plan_takeover(
                start, overwrite=getattr(trainer.args, "overwrite_output_dir", False)
            )
            self.uploads.check()
            self.recorder.job = job_of(trainer, self._trainers_policy, self._rewards())
            if not self._is_sharded:
                self._compare_settings(start)
            if self._is_alone:
                stack.enter_context(self._signals.held())
            has_steps_left = not (start and self._is_finished(start))
            with self.running(start, has_steps_left=has_steps_left):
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
        return start.absolute() if start and (start / TRAINER_STATE).exists() else None

    def _compare_settings(self, start: Path | None) -> None:
        trainer = self.trainer
        self._settings = RunSettings.of(
            trainer.model,
            trainer.args,
            self._rewards(),
            trainer.train_dataset,
            policy=self._trainers_policy,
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
        is_new = self.trainer.state.global_step > self.recorder.saved_step
        return self._is_alone and self._weights_are_whole and is_new

    def _write_last_checkpoint(self) -> Path:
        return self._write_checkpoint()

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        rows = inputs if isinstance(inputs, list) else []
        # The rows of a group are copies of one, side by side.
        distinct = rows[:: self.trainer.args.num_generations] + rows[-1:]
        self.subjects.note_trained(gather_object(list(all_keys(distinct))))
        return self._interruptible(step, model, inputs, *args, **kwargs)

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
        trainer = self.trainer
        folder = Path(output_dir or trainer.args.output_dir)
        own_card = None if card.is_replaceable(folder / card.CARD) else folder / card.CARD
        text = own_card.read_bytes() if own_card else b""
        save(output_dir, *args, **kwargs)
        if not (trainer.args.should_save and folder.is_dir()):
            return
        note.write(trainer.model, folder)
        self.description().write_run(folder, folder)
        if own_card:  # PEFT adds its own words to it.
            own_card.write_bytes(text)
        else:
            (folder / card.CARD).unlink(missing_ok=True)
            self.description().write_card(folder, folder, form_of(trainer.model))

    def _create_model_card(self, _: Callable[..., None], *__: Any, **___: Any) -> None:
        """TRL would write one at each checkpoint, over the user's own and beside no weights."""
        self.update_card()

    def _evaluate(
        self,
        evaluate: Callable[..., dict[str, float]],
        eval_dataset: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, float]:
        with self.evaluating(eval_dataset):
            metrics = evaluate(self._without_trained_rows(eval_dataset), *args, **kwargs)
        # Older releases only log the reward, so the best checkpoint could not be chosen by it.
        log = self.trainer.state.log_history
        if log and "eval_reward" in log[-1]:
            metrics["eval_reward"] = log[-1]["eval_reward"]
        return metrics

    def _without_trained_rows(self, given: Any) -> Any:
        dataset = self.held_out(given)
        if dataset is None or isinstance(dataset, Mapping):
            return given
        if number_of_rows(dataset) is None:
            return dataset.filter(self.subjects.is_unseen) if hasattr(dataset, "filter") else given
        trained = set(self.subjects.trained_rows(dataset))
        if not trained:
            return given
        kept = [place for place in range(len(dataset)) if place not in trained]
        if hasattr(dataset, "select"):
            return dataset.select(kept)
        return [dataset[place] for place in kept]
