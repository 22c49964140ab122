"""Notices a setting that was changed after the trainer was built, and would be ignored."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import Trainer

from fastgrpo.settings import transformers_fields
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.declaring import Trait, declared, having
from fastgrpo.training.config import CONFIG_SETTINGS, GRPOConfig

logger = logging.getLogger(__name__)

# TRL's trainer reads these from itself, so scripts written for it set them there.
_TRL_ATTRIBUTES = {
    *declared(TrainingSettings),
    "reward_funcs",
    "loss_func",
    "advantage_func",
    "epsilon_low",
    "tools",
    "environment_factory",
    "environment",
    "agent",
    "teacher",
}


class LateChanges:
    def __init__(self, trainer: Trainer, given: GRPOConfig) -> None:
        """`given` is the user's own config, of which `trainer.args` is a copy."""
        self._args = trainer.args
        self._given = given
        self._rollout_func = trainer.rollout_func
        self._fixed = self._values_with(Trait.FIXED)
        self._of_the_optimizer = self._values_with(Trait.OPTIMIZER)
        self._of_the_run: dict[str, Any] = {}
        self._as_given = _values(given, [*declared(TrainingSettings), *transformers_fields.TRAITS])
        self._was_cispo = given.loss_type == "cispo"  # It has another default for epsilon_high.
        self._own_attributes = set(vars(trainer))
        self._has_users_optimizer = trainer.optimizer is not None

    def before_training(self, trainer: Trainer) -> None:
        if _changed(self._args, self._of_the_optimizer) and not self._has_users_optimizer:
            trainer.optimizer = None  # `Trainer` would go on with the one that its last run made.
            self._of_the_optimizer = self._values_with(Trait.OPTIMIZER)
        self._warn_of_changes_in_the_wrong_place(trainer)
        self._of_the_run = self._values_with(Trait.READ_AT_START)
        self.check(trainer, is_training=True)

    def accept(self, *names: str) -> None:
        """The trainer itself has changed these settings."""
        self._fixed |= _values(self._args, names)

    def check(self, trainer: Trainer, *, is_training: bool = False) -> None:
        if is_training:
            for name in _changed(self._args, self._of_the_run):
                logger.warning(
                    "fastgrpo: the change to %s takes effect only at the next call of train.", name
                )
                del self._of_the_run[name]
        too_late = self._changed_too_late(trainer, is_training=is_training)
        if too_late:
            raise ValueError(
                f"trainer.{too_late[0]} was changed too late to take effect. Build a new trainer "
                "with that setting. To keep what has been learned, give it the same model."
            )
        self._args.check()

    def _changed_too_late(self, trainer: Trainer, *, is_training: bool) -> list[str]:
        """The changed attributes of `trainer` that only a new trainer would follow."""
        fields = _changed(self._args, self._fixed)
        if is_training:
            fields += _changed(self._args, self._of_the_optimizer)
        if self._was_cispo != (self._args.loss_type == "cispo"):
            fields.append("loss_type")
        names = [f"args.{field}" for field in fields]
        if trainer.args is not self._args:
            names.append("args")
        if trainer.rollout_func != self._rollout_func:
            names.append("rollout_func")
        return names

    def _warn_of_changes_in_the_wrong_place(self, trainer: Trainer) -> None:
        for name in _changed(self._given, self._as_given):
            if getattr(self._given, name) != getattr(self._args, name):
                logger.warning(
                    "fastgrpo: the config's %s was changed after the trainer made its own copy, so "
                    "it has no effect. Set trainer.args.%s, or build the trainer again.",
                    name,
                    name,
                )
        new_attributes = vars(trainer).keys() - self._own_attributes
        for name in sorted(_TRL_ATTRIBUTES & new_attributes):
            logger.warning(
                "fastgrpo: trainer.%s has no effect. Build the trainer again with that setting.",
                name,
            )

    def _values_with(self, trait: Trait) -> dict[str, Any]:
        return _values(self._args, having(trait, CONFIG_SETTINGS))


def _values(args: GRPOConfig, names: Iterable[str]) -> dict[str, Any]:
    """Lists and dicts are copied, so that a change inside one shows too."""
    values = {}
    for name in names:
        if name not in CONFIG_SETTINGS:
            continue  # It belongs to another release of transformers.
        value = getattr(args, name)
        values[name] = copy.copy(value) if isinstance(value, list | dict) else value
    return values


def _changed(args: GRPOConfig, before: Mapping[str, Any]) -> list[str]:
    names = []
    for name, value in before.items():
        now = getattr(args, name)
        if now is not value and now != value:
            names.append(name)
    return names
