"""Chooses the device, and the precision to compute in."""

import logging
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig, PretrainedConfig, TrainingArguments

from fastgrpo.kernels import cpu
from fastgrpo.patches import launch
from fastgrpo.patches.architecture import overflows_in_fp16
from fastgrpo.patches.residual import can_have_fp32_residual

logger = logging.getLogger(__name__)

Bits = Literal[4, 8] | None  # None is unquantised.

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_UNSET = (None, "auto")
# The products of a narrower model take less time than the work around them.
_NARROWEST_FOR_CPU_BF16 = 512


def default_device() -> torch.device:
    """This process's one GPU, or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", launch.local_rank())


def default_bits(device: torch.device) -> Bits:
    """4 bits save a GPU's scarce memory. On a CPU they mostly cost time."""
    return None if device.type == "cpu" else 4


def has_bf16(device: torch.device) -> bool:
    """`torch.cuda.is_bf16_supported` counts emulation, so it says yes on a T4."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def is_bfloat16_supported() -> bool:
    """Whether there is a GPU with real bfloat16 arithmetic."""
    return torch.cuda.is_available() and has_bf16(default_device())


def asked_dtype(args: TrainingArguments) -> torch.dtype | None:
    if args.fp16:
        return torch.float16
    if args.bf16:
        return torch.bfloat16
    return None


def choose_dtype(
    requested: torch.dtype | str | None,
    device: torch.device,
    config: PretrainedConfig,
    *,
    fp32_residual: bool = False,
) -> torch.dtype:
    """The dtype of the weights: the one requested if it works, and otherwise the device's best.

    With `fp32_residual`, the caller keeps the residual stream in fp32 if it would overflow fp16.
    """
    name = str(requested).removeprefix("torch.")
    if requested in _UNSET:
        dtype = _best_dtype(device)
    elif name in DTYPES:
        dtype = DTYPES[name]
    else:
        raise ValueError(
            f"dtype={requested!r} is not supported. Pass float32, float16, bfloat16, or None to "
            "follow the device."
        )

    if dtype == torch.bfloat16 and not has_bf16(device):
        logger.warning("fastgrpo: this GPU has no bfloat16, so float16 is used instead.")
        dtype = torch.float16
    if dtype == torch.float16 and overflows_in_fp16(config):
        is_safe = fp32_residual and can_have_fp32_residual(config)
        if not is_safe:
            logger.warning("fastgrpo: Gemma overflows in float16, so it computes in float32.")
            dtype = torch.float32
    return dtype


def _best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if has_bf16(device):
        return torch.bfloat16
    return torch.float16


def gains_from_cpu_bf16(
    requested: torch.dtype | str | None, device: torch.device, config: PretrainedConfig
) -> bool:
    """Whether to multiply in bf16 on a CPU. The weights stay in fp32, so exports lose nothing."""
    is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _NARROWEST_FOR_CPU_BF16
    return requested in _UNSET and device.type == "cpu" and is_wide and cpu.is_bf16_faster()


def nf4_config(dtype: torch.dtype, **options: Any) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        **options,
    )


def bits_of(model: object) -> Bits:
    """How bitsandbytes has quantised the model, if it has."""
    if getattr(model, "is_loaded_in_4bit", False):
        return 4
    if getattr(model, "is_loaded_in_8bit", False):
        return 8
    return None
