"""The forward pass of a mixture's experts, in 4 bits or not, with their adapters.

PEFT would add an adapter into a copy of all the experts' weights at every call. Here it costs two
thin products.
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

# Up to this many tokens, as in every decode step, the host never waits to learn which experts were
# chosen.
FEW_TOKENS = 256

Product = Callable[[Tensor, Stacked], Tensor]


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """Each layer's experts, named as they were before PEFT wrapped them."""
    found = {}
    for name, module in model.named_modules():
        if is_experts(module):
            found[name.replace(".base_layer", "")] = module
    return found


def matrices(experts: Any, name: str) -> Stacked:
    weight = getattr(experts, name)
    if is_packed(experts, name):
        return Stacked(weight, getattr(experts, f"{name}_scales"), experts.code_values.float())
    return Stacked(weight.mT if experts.is_transposed else weight)


def is_packed(experts: nn.Module, name: str = "down_proj") -> bool:
    return "code_values" in vars(experts)["_buffers"] and name in projection_names(experts)


def forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """`module` is the experts, or PEFT's outermost wrapper of them.

    The routing is two tensors, in either order: each token's experts, and their weights.
    """
    experts, wrappers = unwrapped(module)
    chosen, weights = sorted([*routing, *named.values()], key=torch.is_floating_point)
    experts_per_token = chosen.shape[1]
    x = hidden_states.to(product_dtype(hidden_states))
    is_few = len(x) <= FEW_TOKENS and not torch.is_grad_enabled()
    # From here there is one row for each pair of token and expert, sorted by expert.
    chosen, order = chosen.flatten().sort(stable=True)
    x = x.index_select(0, order // experts_per_token)
    product = _product_by_expert(x, chosen, len(experts.down_proj), is_few=is_few)

    def project(name: str, x: Tensor) -> Tensor:
        out = product(x, matrices(experts, name))
        for a, b, scale in _adapters(wrappers, name):
            out = out.add(product(product(x, Stacked(a)), Stacked(b)), alpha=scale)
        if experts.has_bias:
            bias = getattr(experts, f"{name}_bias")
            return out + bias.index_select(0, chosen).to(x.dtype)
        return out

    up, down = projection_names(experts)
    out = project(down, activated(experts, project(up, x)).to(x.dtype))
    out = out.index_select(0, order.argsort()).view(-1, experts_per_token, out.shape[1])
    return (out * weights[..., None].to(out.dtype)).sum(1, dtype=out.dtype).to(hidden_states.dtype)


def can_take_over(module: nn.Module) -> bool:
    """Whether `forward` does all that this module, and any wrappers inside it, would do."""
    experts, wrappers = unwrapped(module)
    if not is_experts(experts):
        return False
    names = projection_names(experts)
    return all(getattr(wrapper, "parameter_name", None) in names for wrapper in wrappers)


def _product_by_expert(x: Tensor, chosen: Tensor, experts: int, *, is_few: bool) -> Product:
    """A function that multiplies each row by the matrix of its expert in the sorted `chosen`."""
    if is_few:
        code = expert_code(x.device, x.dtype)
        if code is not experts_torch:
            starts = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device))
            return partial(code.sorted_product, starts=starts)
    return partial(grouped_product, counts=_counts(chosen, experts))


def _adapters(wrappers: list[Any], name: str) -> Iterator[tuple[Tensor, Tensor, float]]:
    for wrapper in wrappers:
        if wrapper.parameter_name != name or wrapper.disable_adapters or wrapper.merged:
            continue
        for key in active_adapters(wrapper):
            a, b = lora_factors(wrapper, key)
            yield a, b, wrapper.scaling[key]


def _counts(chosen: Tensor, experts: int) -> list[int]:
    """How many rows each expert has."""
    if chosen.is_meta:  # `fastgrpo plan` has no routing to read, so it assumes an even one.
        return [(len(chosen) + expert) // experts for expert in range(experts)]
    return torch.bincount(chosen, minlength=experts).tolist()
