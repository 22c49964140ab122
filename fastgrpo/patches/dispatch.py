"""Watches torch's operations, and makes the `meta` device act as a GPU does."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastgrpo.patches.attributes import replaced

_NO_KERNEL = (
    "aten::empty",
    "aten::new_empty",
    "aten::_unsafe_view",
    "aten::lift_fresh",
    "aten::unsafe_split",
    "prim::",
)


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


def launches_a_kernel(operation: Any) -> bool:
    return not operation.is_view and not operation.name().startswith(_NO_KERNEL)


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


def quantise_on_meta(model: Any, dtype: torch.dtype) -> None:
    """Give a model on the `meta` device the 4-bit layers that transformers would load it with."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer is not model.get_output_embeddings():
            model.set_submodule(name, _quantised_on_meta(layer, dtype))
    model.is_loaded_in_4bit = True


def _quantised_on_meta(layer: nn.Linear, dtype: torch.dtype) -> nn.Module:
    bitsandbytes = importlib.import_module("bitsandbytes")
    quantised = bitsandbytes.nn.Linear4bit(
        layer.in_features,
        layer.out_features,
        bias=False,
        compute_dtype=dtype,
        quant_type="nf4",
        device="meta",
    )
    # bitsandbytes would move its cached table of codes to `meta` for good.
    with replaced(bitsandbytes.functional, name2qmap={}):
        packed, state = bitsandbytes.functional.quantize_4bit(
            layer.weight.data, compress_statistics=True, quant_type="nf4"
        )
    quantised.weight = bitsandbytes.nn.Params4bit(
        packed, requires_grad=False, quant_state=state, quant_type="nf4", bnb_quantized=True
    )
    quantised.bias = layer.bias
    return quantised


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
