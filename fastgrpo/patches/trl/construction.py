"""Wraps the constructors of TRL's configs and trainers, and protects the model from them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

from peft import PeftModel
from torch import nn

from fastgrpo.patches.attributes import replaced, wrapped
from fastgrpo.patches.wrappers import base_model

# Takes the new object, its arguments by name, and the original constructor, which it calls with any
# arguments it likes.
Constructor = Callable[[Any, dict[str, Any], Callable[..., None]], None]


def constructed_by(owner: type, construct: Constructor) -> AbstractContextManager[None]:
    def around(original: Callable[..., None], self: object, /, *args: Any, **kwargs: Any) -> None:
        _, *names = inspect.signature(original).parameters
        positional = dict(zip(names, args, strict=False))
        if len(positional) < len(args) or positional.keys() & kwargs.keys():
            # The arguments are wrong, so let Python raise its usual error.
            return original(self, *args, **kwargs)
        return construct(self, positional | kwargs, partial(original, self))

    return wrapped(owner, "__init__", around)


def field_names(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


@contextmanager
def weights_left_alone(model: nn.Module, trainer_module: Any) -> Iterator[None]:
    """Undoes what a trainer's constructor does to a model that is ready to train.

    On a quantised base model, some releases cast the adapter to bf16, which a loss scaler refuses
    and in which small updates vanish. Others freeze the adapter, and upcast the weights that vLLM
    shares.
    """
    before = [
        (parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad
    ]
    with ExitStack() as stack:
        if isinstance(model, PeftModel) and getattr(trainer_module, "prepare_peft_model", None):
            prepare = partial(_unless_adapted, trainer_module.prepare_peft_model)
            stack.enter_context(replaced(trainer_module, prepare_peft_model=prepare))
        yield
    for parameter, data in before:
        if parameter.dtype != data.dtype and parameter.shape == data.shape:
            parameter.data = data.to(parameter.device)
    base = base_model(model)
    if "forward" in vars(base) and not isinstance(base.forward, _OwnForward):
        base.forward = update_wrapper(_OwnForward(_call, base, base.forward), base.forward)


def _unless_adapted(
    prepare: Callable[..., nn.Module], model: Any, peft_config: object, args: Any
) -> Any:
    if peft_config is not None:
        return prepare(model, peft_config, args)
    if args.gradient_checkpointing:
        # These releases use reentrant checkpointing after sampling, which needs this.
        model.enable_input_require_grads()
    return model


class _OwnForward(partial[Any]):
    """Keeps TRL's `forward` out of deep copies of the model.

    It closes over the model, so a copy would run the original's weights.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.args[0], "forward")


def _call(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
