"""A merged model in transformers' format, written a shard at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from accelerate.utils import convert_file_size_to_int
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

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
    model, weights = policy.model, MergedWeights(policy)
    config, verifier = weights.config, Verifier(hasattr(model, "peft_config"))
    # Prefer fp16 if the model fits its range: three more mantissa bits keep more of the adapter's change.
    needs_range = policy.stored_dtype == torch.bfloat16 or overflows_in_fp16(config)
    dtype = dtype or (torch.bfloat16 if needs_range else torch.float16)

    def stored(weight: Weight) -> dict[str, Tensor]:
        value, before = weight.value, weight.before
        quantise = bits == 4 and weight.quantisable
        if quantise and weight.transposed:
            value, before = value.T, None if before is None else before.T
        verifier.record(weight.name, value, before)
        if quantise:
            return _quantised(weight.name, value.to(dtype).contiguous())
        return {weight.name: value.to(dtype) if value.is_floating_point() else value}

    files = _write_shards(map(stored, weights), folder, convert_file_size_to_int(max_shard_size))
    form, tolerance = ("4 bits", _NF4_ERROR) if bits == 4 else (str(dtype), torch.finfo(dtype).eps)
    verifier.check(lambda name: _read(folder / files[name], name, policy.device), form, tolerance)

    config.update(dtype_keyword(dtype) | {"architectures": [type(model).__name__]})
    if bits == 4:
        skipped = getattr(
            getattr(model.config, "quantization_config", None), "llm_int8_skip_modules", None
        )
        skipped = sorted({*(skipped or ()), *weights.never_quantised}) or None
        config.quantization_config = nf4_config(dtype, llm_int8_skip_modules=skipped)
    config.save_pretrained(folder)
    # `save_pretrained` refuses a config with sampling settings and no `do_sample`, which many checkpoints have.
    model.generation_config.to_json_file(folder / "generation_config.json")
    note.write(model, folder, base_bits=4 if bits == 4 else None)


def _write_shards(groups: Iterable[dict[str, Tensor]], folder: Path, limit: int) -> dict[str, str]:
    """Returns each tensor's file. A group stays in one shard."""
    numbers: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    count = total = 0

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
        shard.update(
            {
                name: t.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for name, t in group.items()
            }
        )
        total += size
    flush()

    def file_name(number: int) -> str:
        return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"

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
    return {name: packed} | {
        f"{name}.{key}": tensor for key, tensor in state.as_dict(packed=True).items()
    }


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

        return dequantize_4bit(
            file.get_tensor(name).to(device), QuantState.from_dict(state, device)
        )
