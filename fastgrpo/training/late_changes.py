"""Notices a setting that was changed after the trainer was built, and that would otherwise be ignored."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import Trainer

from fastgrpo.patches.trainer import CHECKPOINTING_FIELDS, HAS_WARMUP_RATIO
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training.config import GRPOConfig

logger = logging.getLogger(__name__)

READ_ONCE = (
    "num_generations",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "num_iterations",
    "max_staleness",
    "recipe",
    "max_prompt_length",
    "chat_template_kwargs",
    "reward_weights",
    "max_tokens_per_batch",
    "disable_dropout",
    "vllm_sampling_params",
    "vllm_importance_sampling_cap",
    "router_aux_loss_coef",
    "fp16",
    "bf16",
    "use_cpu",
    "report_to",
    "disable_tqdm",
    *CHECKPOINTING_FIELDS,
    *vars(EpisodeSettings()),
    *["warmup_ratio"] * (not HAS_WARMUP_RATIO),
)
_OF_THE_OPTIMIZER = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
_READ_AS_A_RUN_STARTS = (
    "max_steps",
    "num_train_epochs",
    "lr_scheduler_type",
    "warmup_steps",
    "logging_steps",
    "save_steps",
    "eval_steps",
    "shuffle_dataset",
    "data_seed",
    "probe_generations",
    "skip_flat_prompts",
)
# TRL's trainer reads these from itself, so scripts written for it set them there.
_TRL_ATTRIBUTES = {
    *GRPOConfig.__annotations__,
    "reward_funcs",
    "loss_func",
    "advantage_func",
    "epsilon_low",
    "tools",
    "environment_factory",
    "environment",
}


class LateChanges:
    def __init__(self, trainer: Trainer, given: GRPOConfig) -> None:
        """`given` is the user's own config, of which `trainer.args` is a copy."""
        self._args, self._given, self._rollout_func = trainer.args, given, trainer.rollout_func
        self._read_once = _values(trainer.args, READ_ONCE)
        self._of_the_optimizer = _values(trainer.args, _OF_THE_OPTIMIZER)
        self._as_given = _values(
            given, [*GRPOConfig.__annotations__, *_OF_THE_OPTIMIZER, "max_steps", "output_dir"]
        )
        self._of_the_run: dict[str, Any] = {}
        self._was_cispo = given.loss_type == "cispo"  # It has another default for epsilon_high.
        self._own_attributes = set(vars(trainer))
        self._has_users_optimizer = trainer.optimizer is not None

    def before_training(self, trainer: Trainer) -> None:
        if _changed(self._args, self._of_the_optimizer) and not self._has_users_optimizer:
            trainer.optimizer = None  # `Trainer` would go on with the one that its last run made.
            self._of_the_optimizer = _values(self._args, _OF_THE_OPTIMIZER)
        for name in _changed(self._given, self._as_given):
            if getattr(self._given, name) != getattr(self._args, name):
                logger.warning(
                    "fastgrpo: the config's %s was changed after the trainer made its own copy, so it has no effect. "
                    "Set trainer.args.%s, or build the trainer again.",
                    name,
                    name,
                )
        for name in sorted(_TRL_ATTRIBUTES & (vars(trainer).keys() - self._own_attributes)):
            logger.warning(
                "fastgrpo: trainer.%s has no effect. Build the trainer again with that setting.",
                name,
            )
        self._of_the_run = _values(self._args, _READ_AS_A_RUN_STARTS)
        self.check(trainer, is_training=True)

    def check(self, trainer: Trainer, *, is_training: bool = False) -> None:
        args = self._args
        for name in _changed(args, self._of_the_run) if is_training else ():
            logger.warning(
                "fastgrpo: the change to %s takes effect only at the next call of train.", name
            )
            del self._of_the_run[name]
        names = [f"args.{name}" for name in _changed(args, self._read_once)]
        names += [f"args.{name}" for name in _changed(args, self._of_the_optimizer) if is_training]
        names += ["args.loss_type"] * (self._was_cispo != (args.loss_type == "cispo"))
        names += ["args"] * (trainer.args is not args) + ["rollout_func"] * (
            trainer.rollout_func != self._rollout_func
        )
        if names:
            raise ValueError(
                f"trainer.{names[0]} was changed too late to take effect. Build a new trainer with that setting. "
                "To keep what has been learned, give it the same model."
            )
        args.check()


def _values(args: GRPOConfig, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names if hasattr(args, name)}
    return {
        name: copy.copy(value) if isinstance(value, list | dict) else value
        for name, value in values.items()
    }


def _changed(args: GRPOConfig, before: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in before.items()
        if (now := getattr(args, name)) is not value and now != value
    ]
