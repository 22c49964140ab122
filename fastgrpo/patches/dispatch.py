"""Watches torch's operations, and makes the `meta` device act as a GPU does. Both need torch's private names."""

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
        result = func(*args, **kwargs or {})
        self.observe(func, args, kwargs or {}, result)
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
    """Masks are ignored, since they change no shape. Shared key heads are not repeated, as on sm_80 and later."""
    grouped = (
        query.unflatten(1, (key.shape[1], -1)).flatten(2, 3)
        if key.shape[1] != query.shape[1]
        else query
    )
    output = torch.ops.aten._scaled_dot_product_efficient_attention(
        grouped, key, value, None, True
    )[0]
    return output if grouped is query else output.unflatten(2, (-1, query.shape[2])).flatten(1, 2)


def quantise_on_meta(model: Any, dtype: torch.dtype) -> None:
    """Give a model on the `meta` device the 4-bit layers that transformers would load it with."""
    bitsandbytes = importlib.import_module("bitsandbytes")
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer is not model.get_output_embeddings():
            sizes = (layer.in_features, layer.out_features, False, dtype)
            quantised = bitsandbytes.nn.Linear4bit(*sizes, quant_type="nf4", device="meta")
            with replaced(
                bitsandbytes.functional, name2qmap={}
            ):  # It would move its cached table to `meta` for good.
                packed, state = bitsandbytes.functional.quantize_4bit(
                    layer.weight.data, compress_statistics=True, quant_type="nf4"
                )
            quantised.weight = bitsandbytes.nn.Params4bit(
                packed, False, state, quant_type="nf4", bnb_quantized=True
            )
            quantised.bias = layer.bias
            model.set_submodule(name, quantised)
    model.is_loaded_in_4bit = True


def model_tensors(model: nn.Module) -> list[Tensor]:
    return [
        *(tensor for parameter in model.parameters() for tensor in stored_tensors(parameter)),
        *model.buffers(),
    ]


def stored_tensors(parameter: Tensor) -> list[Tensor]:
    """The parameter and, if it is 4-bit, its scales, which torch lists neither as parameters nor as buffers."""
    state = getattr(parameter, "quant_state", None)
    return [
        parameter,
        *(level.absmax for level in (state, getattr(state, "state2", None)) if level is not None),
    ]
