"""Makes TRL 0.14 work under DeepSpeed's ZeRO-3.

Each patch tests TRL's own code to see whether it is needed.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fastgrpo.kernels.selfcheck import NotNeeded
from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trl import modules

_OLD_NAME = "_register_hooks_recursively"
_NEW_NAME = "_register_deepspeed_module"


def evaluation_step() -> AbstractContextManager[None]:
    """Add a `prediction_step`.

    `Trainer`'s looks for labels in the prompts, and raises "'list' object has no attribute 'get'".
    """
    if not modules.is_first_release():
        raise NotNeeded("GRPOTrainer has its own prediction_step")

    def prediction_step(
        trainer: Any, model: nn.Module, inputs: Any, *_: Any, **__: Any
    ) -> tuple[Any, None, None]:
        with torch.no_grad(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, inputs).mean(), None, None

    return replaced(modules.grpo().GRPOTrainer, prediction_step=prediction_step)


def hooks_of_a_bare_model() -> AbstractContextManager[None]:
    """Skip TRL's ZeRO hooks for the bare model that evaluation passes, which has no `optimizer`."""
    utilities = modules.load("trl.models.utils")
    if not _lacks(lambda: utilities.remove_hooks(nn.Module()), "optimizer"):
        raise NotNeeded("TRL handles a model that has no DeepSpeed engine")

    def for_engines(theirs: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(model: Any) -> None:
            if hasattr(model, "optimizer"):
                theirs(model)

        return guarded

    return replaced(
        utilities,
        remove_hooks=for_engines(utilities.remove_hooks),
        add_hooks=for_engines(utilities.add_hooks),
    )


def renamed_hook_method() -> AbstractContextManager[None]:
    utilities = modules.load("trl.models.utils")
    # The releases that use the old name import DeepSpeed eagerly.
    if "deepspeed" not in sys.modules:
        raise NotNeeded("DeepSpeed is not in use")
    owner = importlib.import_module("deepspeed.runtime.zero.parameter_offload").DeepSpeedZeRoOffload
    optimizer = SimpleNamespace(module=None, **{_NEW_NAME: lambda _: None})
    renamed = SimpleNamespace(optimizer=optimizer)
    if hasattr(owner, _OLD_NAME) or not _lacks(lambda: utilities.add_hooks(renamed), _OLD_NAME):
        raise NotNeeded("TRL and DeepSpeed agree on the method's name")
    return replaced(owner, **{_OLD_NAME: getattr(owner, _NEW_NAME)})


def _lacks(call: Callable[[], object], attribute: str) -> bool:
    try:
        call()
    except AttributeError as error:
        return repr(attribute) in str(error)
    return False
