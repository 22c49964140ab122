"""Makes torch's `meta` device stand in for a GPU, by patching fastgrpo from outside.

A `meta` tensor has a shape and no values. So code that reads a value, or copies one to the host,
is replaced by code that allocates what a GPU would.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.kernels import cards, logprob, matmul
from fastgrpo.kernels.offload import Offload
from fastgrpo.layers import products
from fastgrpo.patches import fused_gemm
from fastgrpo.patches.attributes import replaced, wrapped
from fastgrpo.patches.dispatch import fused_attention_on_meta


@contextmanager
def meta_gpu() -> Iterator[None]:
    """Inside the block, training and decoding run on `meta` as they would on a GPU."""
    with (
        fused_attention_on_meta(),
        wrapped(torch.autocast, "__init__", _start_autocast),
        replaced(Offload, _copy_to_host=_copy_to_host),
        replaced(logprob, _check_token_ids=lambda *_: None),
        replaced(matmul, _is_exact=partial(_is_exact, matmul._is_exact)),
        replaced(products, has_fused_gemm=has_fused_gemm),
    ):
        yield


def standing_for(card: cards.Card) -> AbstractContextManager[None]:
    """Inside the block, kernels are chosen and tuned for `card`, and not for a T4."""
    return replaced(cards, ASSUMED_CARD=card)


def has_fused_gemm(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """fastgrpo's `has_fused_gemm`, which on `meta` answers for the card that it stands for."""
    if device.type != "meta":
        return fused_gemm.has_fused_gemm(device, dtype, *sizes)
    with replaced(fused_gemm, card_of=lambda _: cards.ASSUMED_CARD):
        return fused_gemm.has_fused_gemm(torch.device("cuda"), dtype, *sizes)


def quantise(model: Any, dtype: torch.dtype) -> None:
    """Gives a model on `meta` the 4-bit layers that transformers would load it with."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer is not model.get_output_embeddings():
            model.set_submodule(name, _in_4_bits(layer, dtype))
    model.is_loaded_in_4bit = True


def _in_4_bits(layer: nn.Linear, dtype: torch.dtype) -> nn.Module:
    bitsandbytes = importlib.import_module("bitsandbytes")
    quantised = bitsandbytes.nn.Linear4bit(
        layer.in_features,
        layer.out_features,
        bias=False,
        compute_dtype=dtype,
        quant_type="nf4",
        device="meta",
    )
    # bitsandbytes would move its cached table to `meta` for good.
    with replaced(bitsandbytes.functional, name2qmap={}):
        packed, state = bitsandbytes.functional.quantize_4bit(
            layer.weight.data, compress_statistics=True, quant_type="nf4"
        )
    quantised.weight = bitsandbytes.nn.Params4bit(
        packed, requires_grad=False, quant_state=state, quant_type="nf4", bnb_quantized=True
    )
    quantised.bias = layer.bias
    return quantised


def _start_autocast(
    start: Callable[..., None], autocast: object, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """torch has no autocast for `meta`. The CPU's leaves `meta` tensors alone."""
    if device_type == "meta":
        device_type = "cpu"
    start(autocast, device_type, *args, **kwargs)


def _copy_to_host(_: Offload, tensor: Tensor) -> Tensor:
    """The host's copy takes none of the device's memory."""
    return tensor.new_empty(()).expand(tensor.shape)


def _is_exact(check: Callable[[Tensor], bool], product: Tensor) -> bool:
    return product.is_meta or check(product)
