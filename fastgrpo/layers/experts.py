"""The forward pass of a mixture's experts, in 4 bits or not, with their adapters.

PEFT would add an adapter into a copy of all the experts' weights at every call. Here it costs two thin products.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.kernels import experts_torch
from fastgrpo.kernels.backends import expert_code
from fastgrpo.kernels.experts import grouped_product
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.torch_settings import product_dtype
from fastgrpo.layers.lora import active_adapters
from fastgrpo.patches.experts import (
    activated,
    is_experts,
    lora_factors,
    projection_names,
    unwrapped,
)

FEW_TOKENS = 256  # Up to this many, as in every decode step, the host never waits to learn which experts were chosen.

Product = Callable[[Tensor, Stacked], Tensor]


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """Each layer's experts, named as they were before PEFT wrapped them."""
    return {
        name.replace(".base_layer", ""): module
        for name, module in model.named_modules()
        if is_experts(module)
    }


def matrices(experts: Any, name: str) -> Stacked:
    weight = getattr(experts, name)
    if is_packed(experts, name):
        return Stacked(weight, getattr(experts, f"{name}_scales"), experts.code_values.float())
    return Stacked(weight.mT if experts.is_transposed else weight)


def is_packed(experts: nn.Module, name: str = "down_proj") -> bool:
    return "code_values" in vars(experts)["_buffers"] and name in projection_names(experts)


def forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """`module` is the experts, or PEFT's outermost wrapper. The routing is each token's experts and their weights."""
    experts, wrappers = unwrapped(module)
    chosen, weights = sorted([*routing, *named.values()], key=torch.is_floating_point)
    x, per_token, chosen = (
        hidden_states.to(product_dtype(hidden_states)),
        chosen.shape[1],
        chosen.flatten(),
    )
    is_few = len(x) <= FEW_TOKENS and not torch.is_grad_enabled()
    chosen, order = chosen.sort(stable=True)
    x = x.index_select(0, order // per_token)
    count = len(experts.down_proj)
    if is_few and (code := expert_code(x.device, x.dtype)) is not experts_torch:
        starts = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device))
        product: Product = partial(code.sorted_product, starts=starts)
    else:
        product = partial(grouped_product, counts=_counts(chosen, count))

    def project(name: str, x: Tensor) -> Tensor:
        out = product(x, matrices(experts, name))
        for a, b, scale in _adapters(wrappers, name):
            out = out.add(product(product(x, Stacked(a)), Stacked(b)), alpha=scale)
        return (
            out + getattr(experts, f"{name}_bias").index_select(0, chosen).to(x.dtype)
            if experts.has_bias
            else out
        )

    up, down = projection_names(experts)
    out = project(down, activated(experts, project(up, x)).to(x.dtype))
    out = out.index_select(0, order.argsort()).view(-1, per_token, out.shape[1])
    return (out * weights[..., None].to(out.dtype)).sum(1, dtype=out.dtype).to(hidden_states.dtype)


def can_take_over(module: nn.Module) -> bool:
    """Whether `forward` does all that this module, and any wrappers inside it, would do."""
    experts, wrappers = unwrapped(module)
    return is_experts(experts) and all(
        getattr(x, "parameter_name", None) in projection_names(experts) for x in wrappers
    )


def _adapters(wrappers: list[Any], name: str) -> Iterator[tuple[Tensor, Tensor, float]]:
    for wrapper in wrappers:
        if wrapper.parameter_name == name and not (wrapper.disable_adapters or wrapper.merged):
            yield from (
                (*lora_factors(wrapper, key), wrapper.scaling[key])
                for key in active_adapters(wrapper)
            )


def _counts(chosen: Tensor, experts: int) -> list[int]:
    if chosen.is_meta:  # Work is only being counted, and there is no routing to read.
        return [(len(chosen) + expert) // experts for expert in range(experts)]
    return torch.bincount(chosen, minlength=experts).tolist()
