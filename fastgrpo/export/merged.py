"""A merged model in transformers' format, written a shard at a time."""

import json
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import convert_file_size_to_int
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.export.change import ROWS, Change, as_dtype, require
from fastgrpo.export.verify import check_written
from fastgrpo.export.weights import MergedWeights, Weight
from fastgrpo.patches.architecture import overflows_in_fp16
from fastgrpo.patches.loading import dtype_keyword
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of, default_device, nf4_config

logger = logging.getLogger(__name__)

_NF4_ERROR = 0.2
_IN_PLACE_OF_4_BITS = "Save the adapter with save_lora, or export as merged_16bit."


def write(
    policy: Policy,
    folder: Path,
    bits: int,
    max_shard_size: int | str,
    dtype: torch.dtype | None,
    *,
    force: bool,
) -> None:
    model = policy.model
    weights = MergedWeights(policy)
    laid_out = partial(_laid_out, bits=bits)
    change = Change.of(map(laid_out, weights), has_adapter=weights.has_adapter)
    if bits == 4:
        dtype = dtype or _usual_dtypes(policy)[0]
        kept = change.kept_by(partial(_in_nf4, dtype=dtype))
        require(kept, "4 bits", _IN_PLACE_OF_4_BITS, force=force)
    else:
        dtype = dtype or _dtype_that_keeps(change, policy)
        kept = change.kept_by(as_dtype(dtype))
        require(kept, _name_of(dtype), "Leave dtype out, for one that keeps it.", force=force)

    def stored(weight: Weight) -> dict[str, Tensor]:
        value = weight.value
        if bits == 4 and weight.quantisable:
            return _quantised(weight.name, value.to(dtype).contiguous())
        if value.is_floating_point():
            value = value.to(dtype)
        return {weight.name: value}

    groups = map(stored, map(laid_out, weights))
    files = _write_shards(groups, folder, convert_file_size_to_int(max_shard_size))

    def read(sample: Weight) -> Tensor:
        return _read(folder / files[sample.name], sample.name, policy.device)

    check_written(change, read, _NF4_ERROR if bits == 4 else torch.finfo(dtype).eps)
    _write_configs(model, weights, folder, bits, dtype)
    note.write(model, folder, base_bits=4 if bits == 4 else None, base_subfolder="")


def check_merge_in_place(policy: Policy, *, force: bool) -> None:
    """`merge_and_unload` rounds the sum to whatever the base weights are stored in."""
    bits = bits_of(policy.model)
    dtype = policy.stored_dtype
    configs = policy.model.peft_config.values()
    is_lora = all(config.peft_type == "LORA" for config in configs)
    if not is_lora or (dtype == torch.float32 and not bits):
        return
    weights = (_laid_out(weight, bits or 16) for weight in MergedWeights(policy))
    change = Change.of(weights, has_adapter=True)
    roundings = {4: partial(_in_nf4, dtype=dtype), 8: partial(_in_int8, dtype=dtype)}
    kept = change.kept_by(roundings[bits] if bits else as_dtype(dtype))
    way_out = "Call save_pretrained_merged in place of merge_and_unload, and load that folder."
    require(kept, f"{bits} bits" if bits else _name_of(dtype), way_out, force=force)


def _laid_out(weight: Weight, bits: int) -> Weight:
    """bitsandbytes takes [outputs, inputs]."""
    if bits < 16 and weight.quantisable and weight.transposed:
        return weight.mapped(torch.t)
    return weight


def _usual_dtypes(policy: Policy) -> list[torch.dtype]:
    """fp16 has three more bits than bf16, for a model that fits its range."""
    if overflows_in_fp16(policy.model.config):
        return [torch.bfloat16]
    if policy.stored_dtype == torch.bfloat16:
        return [torch.bfloat16, torch.float16]
    return [torch.float16]


def _dtype_that_keeps(change: Change, policy: Policy) -> torch.dtype:
    usual = _usual_dtypes(policy)
    keeping = (dtype for dtype in usual if change.kept_by(as_dtype(dtype)).is_enough)
    dtype = next(keeping, torch.float32)
    if dtype != usual[0]:
        logger.warning(
            "fastgrpo: writing %s, since %s would keep only %.0f%% of what training changed. "
            "Load it in that type too.",
            _name_of(dtype),
            _name_of(usual[0]),
            100 * change.kept_by(as_dtype(usual[0])).share,
        )
    return dtype


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _in_nf4(weight: Weight, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    value = weight.value.to(dtype)
    if weight.quantisable:
        value = value.contiguous().to(default_device())
        value = dequantize_4bit(*quantize_4bit(value, blocksize=64, quant_type="nf4"))
    return value.float().cpu()


def _in_int8(weight: Weight, dtype: torch.dtype) -> Tensor:
    value = weight.value.to(dtype).float()
    if not weight.quantisable:
        return value
    step = value.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return (value / step).round() * step


def _write_configs(
    model: PreTrainedModel, weights: MergedWeights, folder: Path, bits: int, dtype: torch.dtype
) -> None:
    config = weights.config
    config.update(dtype_keyword(dtype) | {"architectures": [type(model).__name__]})
    if bits == 4:
        as_loaded = getattr(model.config, "quantization_config", None)
        skipped = set(getattr(as_loaded, "llm_int8_skip_modules", None) or ())
        skipped.update(weights.never_quantised)
        config.quantization_config = nf4_config(
            dtype, llm_int8_skip_modules=sorted(skipped) or None
        )
    config.save_pretrained(folder)


def _write_shards(groups: Iterable[dict[str, Tensor]], folder: Path, limit: int) -> dict[str, str]:
    """Returns each tensor's file. A group stays in one shard."""
    numbers: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    count = 0
    total = 0

    def flush() -> None:
        nonlocal count
        count += 1
        save_file(shard, folder / str(count), {"format": "pt"})
        numbers.update(dict.fromkeys(shard, count))
        shard.clear()

    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if shard and size + sum(tensor.nbytes for tensor in shard.values()) > limit:
            flush()
        for name, tensor in group.items():
            shard[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        total += size
    flush()

    def file_name(number: int) -> str:
        if count == 1:
            return "model.safetensors"
        return f"model-{number:05}-of-{count:05}.safetensors"

    for number in range(1, count + 1):
        (folder / str(number)).rename(folder / file_name(number))
    files = {name: file_name(number) for name, number in numbers.items()}
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return files


def _quantised(name: str, matrix: Tensor) -> dict[str, Tensor]:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(matrix, blocksize=64, compress_statistics=True, quant_type="nf4")
    tensors = {name: packed}
    for key, tensor in state.as_dict(packed=True).items():
        tensors[f"{name}.{key}"] = tensor
    return tensors


def _read(path: Path, name: str, device: torch.device) -> Tensor:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        state = {
            key.removeprefix(f"{name}."): file.get_tensor(key)
            for key in keys
            if key.startswith(f"{name}.")
        }
        if not state:
            return file.get_slice(name)[:ROWS]
        from bitsandbytes.functional import QuantState, dequantize_4bit

        packed = file.get_tensor(name).to(device)
        return dequantize_4bit(packed, QuantState.from_dict(state, device))
