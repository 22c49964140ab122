"""Watches torch's operations, and makes the `meta` device act as a GPU does."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastgrpo.patches.attributes import replaced


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.observe(func, args, kwargs, result)
        return result

    def observe(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        raise NotImplementedError


def tensors_in(structure: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]


def fused_attention_on_meta() -> AbstractContextManager[None]:
    """On `meta`, SDPA writes out every score. On a GPU its memory-efficient kernel would run."""
    return replaced(F, scaled_dot_product_attention=_efficient_attention)


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> Tensor:
    """Ignores masks, which change no shape. As on sm_80 and later, key heads are not repeated."""
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    key_heads = key.shape[1]
    if key_heads == query.shape[1]:
        return attend(query, key, value, None, True)[0]
    # The query heads that share a key head become more tokens of one head.
    grouped = query.unflatten(1, (key_heads, -1)).flatten(2, 3)
    output = attend(grouped, key, value, None, True)[0]
    return output.unflatten(2, (-1, query.shape[2])).flatten(1, 2)


def model_tensors(model: nn.Module) -> list[Tensor]:
    tensors = []
    for parameter in model.parameters():
        tensors += stored_tensors(parameter)
    return [*tensors, *model.buffers()]


def stored_tensors(parameter: Tensor) -> list[Tensor]:
    """The parameter and, if it is 4-bit, its scales, which are neither parameters nor buffers."""
    tensors = [parameter]
    state = getattr(parameter, "quant_state", None)
    for level in (state, getattr(state, "state2", None)):
        if level is not None:
            tensors.append(level.absmax)
    return tensors
