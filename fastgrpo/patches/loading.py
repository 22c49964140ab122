"""Bridges the releases of transformers and bitsandbytes when a model is loaded."""

import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PretrainedConfig, PreTrainedModel
from transformers.models.auto import tokenization_auto

from fastgrpo.patches.attributes import replaced


def dtype_keyword(dtype: torch.dtype) -> dict[str, torch.dtype]:
    """transformers renamed `torch_dtype` to `dtype`, and left a property under the old name."""
    if isinstance(inspect.getattr_static(PretrainedConfig, "torch_dtype", None), property):
        return {"dtype": dtype}
    return {"torch_dtype": dtype}


def without_hub_kernels(**keywords: Any) -> dict[str, Any]:
    """`keywords` for a model's `from_pretrained`, with the Hub's kernels off unless asked for.

    Newer transformers downloads kernels as it loads a model on a GPU. That fails without a network,
    and with one the kernels take the place of the layers that fastgrpo would fuse.
    """
    is_chosen = any(
        keywords.get(name) is not None for name in ("use_kernels", "kernel_config", "kernels_mode")
    )
    if is_chosen or not hasattr(PreTrainedModel, "use_kernels"):
        return keywords
    return keywords | {"use_kernels": False}


def without_mistral_format(**keywords: Any) -> dict[str, Any]:
    """`keywords` for `AutoTokenizer.from_pretrained`, which give Mistral an ordinary tokenizer.

    Where mistral_common is installed, as it is beside vLLM, transformers prefers that library's
    tokenizer for a model with a tekken.json. That tokenizer has no chat template. Older
    transformers would save the keyword as a setting.
    """
    if hasattr(tokenization_auto, "_use_mistral_format"):
        return {"mistral_format": False} | keywords
    return keywords


@contextmanager
def loading_as_we_do() -> Iterator[None]:
    """Inside the block, `from_pretrained` avoids the Hub's kernels and Mistral's tokenizer."""
    with (
        _loading_with(PreTrainedModel, without_hub_kernels),
        _loading_with(AutoTokenizer, without_mistral_format),
    ):
        yield


def _loading_with(
    owner: type, complete: Callable[..., dict[str, Any]]
) -> AbstractContextManager[None]:
    load = vars(owner)["from_pretrained"]

    @wraps(load)
    def from_pretrained(cls: type, /, *args: Any, **keywords: Any) -> Any:
        return load.__get__(None, cls)(*args, **complete(**keywords))

    return replaced(owner, from_pretrained=classmethod(from_pretrained))


def bitsandbytes_allowed_on_a_cpu() -> AbstractContextManager[None]:
    """Older transformers demands IPEX for bitsandbytes on a CPU, though that works without."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_not_about_a_hub_kernel)
    integration = importlib.import_module("transformers.integrations.bitsandbytes")
    if "is_ipex_available" in vars(integration):
        return replaced(integration, is_ipex_available=lambda: True)
    return nullcontext()


def _is_not_about_a_hub_kernel(record: logging.LogRecord) -> bool:
    """On a CPU with bf16, bitsandbytes asks the user to install a kernel that we never call."""
    return not record.getMessage().startswith("Failed to load CPU gemm_4bit_forward")


def compute_in(
    model: nn.Module,
    dtype: torch.dtype,
    casts: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16),
) -> None:
    """Make a model, quantised or not, compute in `dtype`.

    An unquantised parameter is cast if its dtype is one of `casts`.
    """
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            vars(module)["compute_dtype"] = dtype
    for parameter in model.parameters():
        state = getattr(parameter, "quant_state", None)
        if state:
            state.dtype = dtype
        elif parameter.dtype in casts:
            parameter.data = parameter.data.to(dtype)


def silence_8bit_casts() -> None:
    """Outside fp16, bitsandbytes warns of a cast at every 8-bit product: hundreds a token."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_a_cast_warning)


def _is_not_a_cast_warning(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)


def keep_4bit_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking weights in eval mode on CPUs with AVX512-BF16.

    A repacked weight gives wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.__dict__["support_avx512bf16_for_cpu"] = False
