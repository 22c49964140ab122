"""A merged model in transformers' format, written a shard at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from accelerate.utils import convert_file_size_to_int
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.export.verify import ROWS, Verifier
from fastgrpo.export.weights import MergedWeights, Weight
from fastgrpo.patches.architecture import overflows_in_fp16
from fastgrpo.patches.loading import dtype_keyword
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import nf4_config

_NF4_ERROR = 0.2


def write(
    policy: Policy, folder: Path, bits: int, max_shard_size: int | str, dtype: torch.dtype | None
) -> None:
    model = policy.model
    weights = MergedWeights(policy)
    verifier = Verifier(has_adapter=hasattr(model, "peft_config"))
    dtype = dtype or _default_dtype(policy)

    def stored(weight: Weight) -> dict[str, Tensor]:
        value = weight.value
        before = weight.before
        quantise = bits == 4 and weight.quantisable
        if quantise and weight.transposed:
            value = value.T
            before = None if before is None else before.T
        verifier.record(weight.name, value, before)
        if quantise:
            return _quantised(weight.name, value.to(dtype).contiguous())
        if value.is_floating_point():
            value = value.to(dtype)
        return {weight.name: value}

    files = _write_shards(map(stored, weights), folder, convert_file_size_to_int(max_shard_size))

    def read(name: str) -> Tensor:
        return _read(folder / files[name], name, policy.device)

    if bits == 4:
        verifier.check(read, "4 bits", _NF4_ERROR)
    else:
        verifier.check(read, str(dtype), torch.finfo(dtype).eps)
    _write_configs(model, weights, folder, bits, dtype)
    note.write(model, folder, base_bits=4 if bits == 4 else None)


def _default_dtype(policy: Policy) -> torch.dtype:
    """fp16 if the model fits its range: three more bits keep more of the adapter's change."""
    if policy.stored_dtype == torch.bfloat16 or overflows_in_fp16(policy.model.config):
        return torch.bfloat16
    return torch.float16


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
    # `save_pretrained` refuses sampling settings without `do_sample`, which many checkpoints have.
    model.generation_config.to_json_file(folder / "generation_config.json")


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
