"""Reads a mixture's experts as transformers 5 and PEFT hold them: one module, with a 3-D tensor for each projection."""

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
    """Whether transformers has marked the module as computing `down(gate(up(x)))` for each expert, and no more."""
    marks = vars(module)
    return (
        "is_transposed" in marks and "has_bias" in marks and not marks.get("has_post_expert_norm")
    )


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def activated(experts: Any, x: Tensor) -> Tensor:
    return experts._apply_gate(x) if getattr(experts, "has_gate", True) else experts.act_fn(x)


def unwrapped(module: Any) -> tuple[Any, list[Any]]:
    """The module itself, and PEFT's wrappers around it. There is one for each parameter that has an adapter."""
    wrappers = []
    while isinstance(module, LoraLayer):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def lora_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Views of A, as [experts, rank, inputs], and of B, as [experts, outputs, rank]."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # Older releases take every 3-D weight for [experts, inputs, outputs], so there the two change roles.
    is_as_named = wrapper.get_base_layer().is_transposed or getattr(
        wrapper, "_did_swap_in_out_features", False
    )
    return (a, b) if is_as_named else (b.mT, a.mT)


@functools.cache
def adapt_4bit_experts(
    stand_in: Callable[[Any, str], Tensor | None],
    forward: Callable[..., Tensor],
    add: Callable[..., None],
) -> None:
    """Lets PEFT put LoRA on experts that fastgrpo has quantised. It lasts, and changes nothing for other parameters.

    `stand_in` gives a tensor of a 4-bit weight's true shape and dtype, or None for any other weight. `forward` runs a
    wrapper, and `add` adds a tensor into a 4-bit weight.
    """
    kind = lora_layers.ParamWrapper
    theirs = {name: getattr(kind, name) for name in ("get_param", "forward", "merge", "unmerge")}

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in [
            x for x in adapter_names or self.active_adapters if x not in self.merged_adapters
        ]:
            if name in self.lora_A:
                add(
                    self.get_base_layer(), self.parameter_name, self.get_delta_weight(name).detach()
                )
                self.merged_adapters.append(name)

    def unmerge(self: Any) -> None:
        while self.merged_adapters:
            add(
                self.get_base_layer(),
                self.parameter_name,
                -self.get_delta_weight(self.merged_adapters.pop()).detach(),
            )

    def get_param(self: Any) -> Tensor | None:
        return stand_in(self.get_base_layer(), self.parameter_name)

    def choose(self: Any, name: str, ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (theirs[name] if get_param(self) is None else ours)(self, *args, **kwargs)

    for name, ours in zip(theirs, (get_param, forward, merge, unmerge), strict=True):
        setattr(kind, name, functools.partialmethod(choose, name, ours))


def router_loss_coefficient(model: PreTrainedModel) -> float | None:
    """The model's own weight for its routers' load-balancing loss, or None if it has no such loss."""
    config = model.config.get_text_config()
    has_loss = hasattr(config, "output_router_logits") and hasattr(_source(model), _ROUTER_LOSS)
    is_dense = (
        getattr(config, "num_local_experts", None) == 0
    )  # Granite's dense models share a class with mixtures.
    # Some releases of transformers 5 record no router logits for Granite. Version 4 gathers them without a recorder.
    recorded = getattr(language_model(model), "_can_record_outputs", None) or ["router_logits"]
    if is_dense or not has_loss or "router_logits" not in recorded:
        return None
    return getattr(config, "router_aux_loss_coef", 0.0)


@contextmanager
def router_loss(model: PreTrainedModel, repeats: Tensor) -> Iterator[list[Tensor]]:
    """A forward pass with `output_router_logits=True` adds its loss to the list. Each token counts `repeats` times."""
    theirs, losses = getattr(_source(model), _ROUTER_LOSS), []

    def weighted(logits: Any, experts: int, chosen: int, *_: object, **__: object) -> Tensor:
        with torch.autocast("cpu" if repeats.is_meta else repeats.device.type, enabled=False):
            losses.append(
                theirs(tuple(x.float() for x in logits), experts, chosen, repeats)
            )  # in place of the mask
        return losses[-1]

    with replaced(_source(model), **{_ROUTER_LOSS: weighted}):
        yield losses


def _source(model: PreTrainedModel) -> object:
    return sys.modules[type(language_model(model)).__module__]
