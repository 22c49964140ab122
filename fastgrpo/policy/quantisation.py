"""Quantises a model as it loads: linear layers by bitsandbytes, and a mixture's experts by us."""

import copy
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.layers import packed_experts
from fastgrpo.layers.experts import experts_in, is_packed
from fastgrpo.patches.architecture import has_towers, hollow_model, towers
from fastgrpo.patches.expert_loading import MXFP4_BLOCK, as_stored_in_mxfp4, each_weight_through
from fastgrpo.patches.experts import projection_names
from fastgrpo.patches.loading import silence_8bit_casts
from fastgrpo.policy.precision import Bits, nf4_config

logger = logging.getLogger(__name__)


def stored_bits(config: PretrainedConfig) -> Bits:
    settings = getattr(config, "quantization_config", None) or {}
    if settings.get("load_in_4bit"):
        return 4
    if settings.get("load_in_8bit"):
        return 8
    return None


def is_mxfp4(config: PretrainedConfig) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    return settings.get("quant_method") == "mxfp4"


def keywords(config: PretrainedConfig, bits: Bits, dtype: torch.dtype) -> dict[str, Any]:
    """For transformers' `from_pretrained`."""
    if is_mxfp4(config):
        if bits != 4:
            # transformers' own kernels for it have no backward pass.
            transformers = importlib.import_module("transformers")
            return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    elif bits is None or getattr(config, "quantization_config", None):
        return {}
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ImportError(
            f"Loading in {bits} bits needs bitsandbytes. "
            f"Run `pip install bitsandbytes`, or pass load_in_{bits}bit=False."
        )
    skipped = None
    if has_towers(config):
        skipped = never_quantised(hollow_model(config, dtype))
    if bits == 8:
        silence_8bit_casts()
        settings = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
        return {"quantization_config": settings}
    chosen = {"quantization_config": nf4_config(dtype, llm_int8_skip_modules=skipped)}
    if is_mxfp4(config):
        chosen["config"] = copy.deepcopy(config)
        del chosen["config"].quantization_config
    return chosen


def never_quantised(model: PreTrainedModel) -> list[str]:
    """The modules to keep in 16 bits, or none if transformers' own choice will do.

    A tower is small, and some cast their input to their weights' dtype. And transformers cannot
    read a 4-bit layer back if its own name ends in "weight", as one of Qwen4's does.
    """
    modules = dict(model.named_modules())
    names = list(towers(model))
    names += [name for name in modules if name.endswith("weight")]
    if not names:
        return []
    # A list replaces transformers' own choice, which is the head.
    head = model.get_output_embeddings()
    return names + [name for name, module in modules.items() if module is head]


def with_4bit_experts(
    load: Callable[[], PreTrainedModel], config: PretrainedConfig, dtype: torch.dtype
) -> Any:
    """Calls `load`, and quantises each layer's experts as soon as they have been read."""
    if not any("expert" in name for name in config.get_text_config().to_dict()):
        return load()
    if is_mxfp4(config):
        return _with_mxfp4_experts(load, dtype)
    return _with_nf4_experts(load)


def _with_mxfp4_experts(load: Callable[[], PreTrainedModel], dtype: torch.dtype) -> Any:
    """These experts are in 4 bits already, so they keep their values."""
    with as_stored_in_mxfp4():
        model = load()
    for experts in experts_in(model).values():
        buffers = vars(experts)["_buffers"]
        for name in projection_names(experts):
            blocks = buffers.pop(f"{name}_blocks")
            scales = buffers.pop(f"{name}_scales")
            packed_experts.install(experts, name, packed_experts.from_mxfp4(blocks, scales, dtype))
    return model


def _with_nf4_experts(load: Callable[[], PreTrainedModel]) -> Any:
    packed: dict[tuple[nn.Module, str], Stacked] = {}
    fits: dict[nn.Module, bool] = {}

    def quantise(experts: nn.Module, name: str, weight: Tensor) -> Tensor:
        if experts not in fits:
            fits[experts] = packed_experts.can_pack(experts)
        if not fits[experts]:
            return weight.data
        packed[experts, name] = packed_experts.in_nf4(experts, weight)
        return packed[experts, name].weight

    with each_weight_through(quantise):
        model = load()
    for (experts, name), matrices in packed.items():
        packed_experts.install(experts, name, matrices)
    return model


def quantise_experts_on_meta(model: nn.Module, *, mxfp4: bool = False) -> None:
    for experts in filter(packed_experts.can_pack, experts_in(model).values()):
        for name in projection_names(experts):
            codes, scales, values = packed_experts.in_nf4(experts, getattr(experts, name))
            if mxfp4:  # Its blocks are smaller, so it has more scales.
                scales = scales.repeat(1, 1, packed_experts.BLOCK // MXFP4_BLOCK)
            packed_experts.install(experts, name, Stacked(codes, scales, values))


def cast_dequantised_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """Some releases of transformers unpack MXFP4 to bfloat16, whatever dtype was asked for."""
    for experts in experts_in(model).values():
        experts.to(dtype)


def warn_of_unquantised_experts(model: nn.Module, bits: Bits) -> None:
    left = []
    for name, module in model.named_modules():
        if name.endswith("experts") and not is_packed(module):
            left += [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
    if not left:
        return
    if bits == 8:
        advice = "Load with load_in_4bit=True to quantise them too."
    else:
        advice = (
            "That needs transformers 5, experts of the usual kind, "
            f"and widths that {packed_experts.BLOCK} divides."
        )
    gib = sum(weight.nbytes for weight in left) / 2**30
    logger.warning("fastgrpo: the experts are not quantised, and take %.1f GiB. %s", gib, advice)
