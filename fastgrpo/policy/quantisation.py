"""Decides what is quantised as a model loads: linear layers by bitsandbytes, and a mixture's experts by fastgrpo."""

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
    return 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None


def is_mxfp4(config: PretrainedConfig) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def keywords(config: PretrainedConfig, bits: Bits, dtype: torch.dtype) -> dict[str, Any]:
    """For transformers' `from_pretrained`."""
    if is_mxfp4(config) and bits != 4:  # transformers' own kernels for it have no backward pass.
        return {
            "quantization_config": importlib.import_module("transformers").Mxfp4Config(
                dequantize=True
            )
        }
    if bits is None or (getattr(config, "quantization_config", None) and not is_mxfp4(config)):
        return {}
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ImportError(
            f"Loading in {bits} bits needs bitsandbytes. "
            f"Run `pip install bitsandbytes`, or pass load_in_{bits}bit=False."
        )
    skipped = {
        "llm_int8_skip_modules": never_quantised(hollow_model(config, dtype))
        if has_towers(config)
        else None
    }
    if bits == 8:
        silence_8bit_casts()
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, **skipped)}
    chosen = {"quantization_config": nf4_config(dtype, **skipped)}
    if is_mxfp4(config):
        chosen["config"] = copy.deepcopy(config)
        del chosen["config"].quantization_config
    return chosen


def never_quantised(model: PreTrainedModel) -> list[str]:
    """The modules to keep in 16 bits, or none if transformers' own choice will do.

    A tower is small, and some cast their input to their weights' dtype. And transformers cannot read a 4-bit layer
    back if its own name ends in "weight", as one of Qwen4's does.
    """
    modules = dict(model.named_modules())
    names = [*towers(model), *(name for name in modules if name.endswith("weight"))]
    return names and [
        *names,
        *(name for name in modules if modules[name] is model.get_output_embeddings()),
    ]


def with_4bit_experts(
    load: Callable[[], PreTrainedModel], config: PretrainedConfig, dtype: torch.dtype
) -> Any:
    """Calls `load`, and quantises each layer's experts as soon as they have been read."""
    if not any("expert" in name for name in config.get_text_config().to_dict()):
        return load()
    if is_mxfp4(config):
        with as_stored_in_mxfp4():
            model = load()
        for experts in experts_in(model).values():
            for name in projection_names(experts):
                stored = [
                    vars(experts)["_buffers"].pop(f"{name}_{part}") for part in ("blocks", "scales")
                ]
                packed_experts.install(
                    experts, name, packed_experts.from_mxfp4(stored[0], stored[1], dtype)
                )
        return model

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
            scales = scales.repeat(1, 1, packed_experts.BLOCK // MXFP4_BLOCK if mxfp4 else 1)
            packed_experts.install(experts, name, Stacked(codes, scales, values))


def cast_dequantised_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """Some releases of transformers unpack MXFP4 to bfloat16, whatever dtype was asked for."""
    for experts in experts_in(model).values():
        experts.to(dtype)


def warn_of_unquantised_experts(model: nn.Module, bits: Bits) -> None:
    left = [
        weight
        for name, module in model.named_modules()
        if name.endswith("experts") and not is_packed(module)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 3
    ]
    if left:
        logger.warning(
            "fastgrpo: the experts are not quantised, and take %.1f GiB. %s",
            sum(x.nbytes for x in left) / 2**30,
            "Load with load_in_4bit=True to quantise them too."
            if bits == 8
            else "That needs transformers 5, experts of the usual kind, "
            f"and widths that {packed_experts.BLOCK} divides.",
        )
