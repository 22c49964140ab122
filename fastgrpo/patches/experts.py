"""Reads a mixture's experts as transformers 5 and PEFT hold them.

A layer's experts are one module, with a 3-D tensor for each projection.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora import layer as lora_layers
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.attributes import replaced

_ROUTER_LOSS = "load_balancing_loss_func"


def is_experts(module: nn.Module) -> bool:
    """Whether transformers marks the module as experts that compute only `down(gate(up(x)))`."""
    marks = vars(module)
    is_marked = "is_transposed" in marks and "has_bias" in marks
    return is_marked and not marks.get("has_post_expert_norm")


def projection_names(experts: Any) -> tuple[str, str]:
    if getattr(experts, "has_gate", True):
        return "gate_up_proj", "down_proj"
    return "up_proj", "down_proj"


def activated(experts: Any, x: Tensor) -> Tensor:
    if getattr(experts, "has_gate", True):
        return experts._apply_gate(x)
    return experts.act_fn(x)


def unwrapped(module: Any) -> tuple[Any, list[Any]]:
    """The module itself, and PEFT's wrappers around it: one for each parameter with an adapter."""
    wrappers = []
    while isinstance(module, LoraLayer):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def lora_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Views of A, as [experts, rank, inputs], and of B, as [experts, outputs, rank]."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if wrapper.get_base_layer().is_transposed:
        return a, b
    if getattr(wrapper, "_did_swap_in_out_features", False):
        return a, b
    # Older PEFT takes every 3-D weight for [experts, inputs, outputs], so A and B change roles.
    return b.mT, a.mT


@functools.cache
def adapt_4bit_experts(
    stand_in: Callable[[Any, str], Tensor | None],
    forward: Callable[..., Tensor],
    add: Callable[..., None],
) -> None:
    """Let PEFT put LoRA on experts that fastgrpo has quantised.

    The patch stays, and changes nothing for other parameters. `stand_in` gives a tensor of a 4-bit
    weight's true shape and dtype, or None for any other weight. `forward` runs a wrapper, and `add`
    adds a tensor into a 4-bit weight.
    """
    wrapper_class = lora_layers.ParamWrapper

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = adapter_names or self.active_adapters
        unmerged = [name for name in names if name not in self.merged_adapters]
        for name in unmerged:
            if name in self.lora_A:
                delta = self.get_delta_weight(name).detach()
                add(self.get_base_layer(), self.parameter_name, delta)
                self.merged_adapters.append(name)

    def unmerge(self: Any) -> None:
        while self.merged_adapters:
            name = self.merged_adapters.pop()
            delta = self.get_delta_weight(name).detach()
            add(self.get_base_layer(), self.parameter_name, -delta)

    def get_param(self: Any) -> Tensor | None:
        return stand_in(self.get_base_layer(), self.parameter_name)

    ours: dict[str, Callable[..., Any]] = {
        "get_param": get_param,
        "forward": forward,
        "merge": merge,
        "unmerge": unmerge,
    }
    theirs = {name: getattr(wrapper_class, name) for name in ours}

    def dispatch(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if get_param(self) is None:
            return theirs[name](self, *args, **kwargs)
        return ours[name](self, *args, **kwargs)

    for name in ours:
        setattr(wrapper_class, name, functools.partialmethod(dispatch, name))


def router_loss_coefficient(model: PreTrainedModel) -> float | None:
    """The model's own weight for its routers' load-balancing loss, or None if it has none."""
    config = model.config.get_text_config()
    has_loss = hasattr(config, "output_router_logits") and hasattr(_source(model), _ROUTER_LOSS)
    # Granite's dense models share a class with its mixtures.
    is_dense = getattr(config, "num_local_experts", None) == 0
    # Some releases of transformers 5 record no router logits for Granite. Version 4 gathers them
    # without a recorder.
    recorded = getattr(language_model(model), "_can_record_outputs", None) or ["router_logits"]
    if is_dense or not has_loss or "router_logits" not in recorded:
        return None
    return getattr(config, "router_aux_loss_coef", 0.0)


@contextmanager
def router_loss(model: PreTrainedModel, repeats: Tensor) -> Iterator[list[Tensor]]:
    """Yields a list, to which each forward pass with `output_router_logits=True` adds its loss.

    Each token counts `repeats` times.
    """
    theirs = getattr(_source(model), _ROUTER_LOSS)
    losses: list[Tensor] = []

    def weighted(logits: Any, experts: int, chosen: int, *_: object, **__: object) -> Tensor:
        with torch.autocast(repeats.device.type, enabled=False):
            logits = tuple(layer_logits.float() for layer_logits in logits)
            loss = theirs(logits, experts, chosen, repeats)  # `repeats` takes the mask's place.
        losses.append(loss)
        return loss

    with replaced(_source(model), **{_ROUTER_LOSS: weighted}):
        yield losses


def _source(model: PreTrainedModel) -> object:
    return sys.modules[type(language_model(model)).__module__]
