"""Compiles our kernels for one GPU architecture, and prints each variant's instructions, registers and spills.

    python -m tests.kernels.compile_kernels 75 --only sums_kernel

The real launchers choose the variants, at real models' sizes, with each launch turned into a compilation.
Run it as a script, without the interpreter: a failure in Triton's compiler can abort the process.
"""

import argparse
import dataclasses
import itertools
import json
from unittest import mock

import torch

from fastgrpo.kernels import (
    cards,
    decode_triton,
    embedding_triton,
    epilogues_triton,
    experts_triton,
    layers_triton,
    sampling_triton,
    tiles_triton,
)
from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.epilogues_torch import Norm, Projected
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.sampling_torch import Filters
from fastgrpo.kernels.transform import TILE_WIDTH, Transform
from tests.kernels import cubin

MODULES = (
    tiles_triton,
    layers_triton,
    decode_triton,
    epilogues_triton,
    experts_triton,
    sampling_triton,
)
SPLIT_KERNELS = ("sums_kernel", "dots_kernel")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def head():
    dtypes = (torch.float16, torch.bfloat16, torch.float32, None)
    for dtype, softcap, width in itertools.product(dtypes, (None, 30.0), (TILE_WIDTH, 1001)):
        logits, transform = empty(2, width), Transform(softcap=softcap)
        tiles_triton.logprob_tile(logits, empty(2, dtype=torch.int64), transform, dtype)
        tiles_triton.kl_tile(logits, logits, transform, dtype)


def layers(dtype, width, heads, key_heads, size, flag):
    x, weight, angles = (
        empty(33, width, dtype=dtype),
        empty(width, dtype=dtype),
        empty(8, size, dtype=dtype),
    )
    query, key = empty(8, heads, size, dtype=dtype), empty(8, key_heads, size, dtype=dtype)
    layers_triton.rms_norm(x, weight, 1e-6, 0.0)
    layers_triton.rms_norm_backward(x, x, weight, 1e-6, 0.0)
    layers_triton.rope(query, key, angles, angles, flag)
    layers_triton.glu(x, x, flag)
    layers_triton.glu_backward_(x, x, x, x, x, flag)
    codes, numbers = empty(2048, dtype=torch.uint8), empty(256)
    nested = (codes, 256, numbers, numbers, numbers) if dtype != torch.float32 else (numbers,)
    layers_triton.dequantise(FourBit(codes, numbers, 64, *nested), x)
    layers_triton.dequantise(
        FourBit(codes, numbers, 64, *nested), empty(8, width + 16, dtype=dtype)[:, :width]
    )
    options = AttentionOptions(0.1, softcap=50.0 if flag else None)
    contexts = Contexts(empty(1024, dtype=torch.int32), empty(4, 8, dtype=torch.int64), 1024)
    decode_triton.decode_attention(query, key, key, key, key, contexts, options)


def epilogues(dtype, width, inner, heads, key_heads, size, rank, flag):
    def projected(outputs):
        return Projected(
            empty(8, outputs, dtype=dtype),
            empty(8, rank, dtype=dtype),
            empty(rank, outputs, dtype=dtype),
        )

    norm, angles = Norm(empty(width, dtype=dtype), 1e-6, 0.0), empty(8, size, dtype=dtype)
    epilogues_triton.add_and_norm(empty(8, width, dtype=dtype), projected(width), norm)
    epilogues_triton.gated(projected(inner), projected(inner), flag)
    inputs = (projected(count * size) for count in (heads, key_heads, key_heads))
    epilogues_triton.rotated(*inputs, angles, angles, (norm, norm) if flag else None)


def experts(dtype, count, outputs, inputs, block):
    starts = empty(count + 1, dtype=torch.int64)
    codes, scales = (
        empty(count, outputs, inputs // 2, dtype=torch.uint8),
        empty(count, outputs, inputs // block),
    )
    for x in (
        empty(count // 2, inputs, dtype=dtype),
        empty(32 * count, inputs, dtype=dtype),
    ):  # each size of tile
        experts_triton.sorted_product(x, Stacked(codes, scales.to(dtype), empty(16)), starts)
    experts_triton.sorted_product(x, Stacked(empty(count, outputs, inputs, dtype=dtype)), starts)
    experts_triton.sorted_product(x, Stacked(empty(count, 16, inputs)), starts)  # an adapter's A


def sinks():
    query, key = empty(8, 64, 64, dtype=torch.bfloat16), empty(8, 8, 64, dtype=torch.bfloat16)
    contexts = Contexts(empty(1024, dtype=torch.int32), empty(4, 8, dtype=torch.int64), 1024)
    options = AttentionOptions(0.1, window=128, sinks=empty(64, dtype=torch.bfloat16))
    decode_triton.decode_attention(query, key, key, key, key, contexts, options)


def sampler():
    logits, uniforms = empty(8, 151936, dtype=torch.float16), empty(8, dtype=torch.float64)
    sampling_triton.sample(logits, Filters(), uniforms, None)
    sampling_triton.sample(logits, Filters(temperature=0), uniforms, None)
    sampling_triton.sample(logits, Filters(0.8, 20, 0.9, 0.05, 1.2), uniforms, logits.bool())


def compile_all(capability, only, *, disassemble):
    """Attention's first launch is always disassembled, since the tests look at its loops."""
    variants = {}

    def compile_launch(kernel, _grid, _output, *args, **options):
        name = kernel.__name__
        if only in (None, name):
            usage = cubin.usage(
                kernel,
                args,
                capability,
                disassemble=disassemble or name in SPLIT_KERNELS,
                **options,
            )
            variants[name, str(options), str([getattr(x, "dtype", x) for x in args])] = usage

    for module in (*MODULES, embedding_triton):
        module.launch = compile_launch
    with mock.patch.object(cards, "ASSUMED_CARD", cards.Card(divmod(capability, 10), 40)):
        head()
        layers(torch.float16, 1536, 12, 2, 128, False)  # Qwen2.5-1.5B
        layers(torch.bfloat16, 8192, 32, 8, 64, False)
        layers(torch.float32, 256, 8, 4, 256, True)  # Gemma's heads
        epilogues(torch.float16, 1536, 8960, 12, 2, 128, 16, False)
        epilogues(torch.bfloat16, 8192, 28672, 64, 8, 128, 4, True)
        experts(torch.float16, 128, 1536, 2048, 64)  # Qwen3-30B-A3B
        experts(torch.bfloat16, 32, 5760, 2880, 32)  # gpt-oss-20b
        sinks()
        embedding_triton.rows_of(
            empty(201088, 2880, dtype=torch.bfloat16), empty(1, 8, dtype=torch.int64)
        )
        sampler()
    return list(variants.values())


def instructions_a_token(usage):
    """Of `sums_kernel`: warp instructions for each token and key head. A round of its loop takes two tokens a row."""
    programs = -(-usage.constants["GROUP"] // usage.constants["HEADS"])
    return (
        max(sum(loop.values()) for loop in usage.loops)
        * usage.warps
        * programs
        / (2 * usage.constants["ROWS"])
    )


def describe(usage):
    lines = [
        f"{usage.kernel} {usage.constants}",
        f"  {usage.warps} warps, {usage.registers} registers, {usage.spilled_bytes} bytes spilled, "
        f"{usage.shared_bytes} bytes shared"
        + f", {usage.instructions} instructions"
        * bool(usage.instructions),
    ]
    for loop in usage.loops:
        commonest = ", ".join(f"{count} {opcode}" for opcode, count in list(loop.items())[:6])
        lines.append(f"  a loop of {sum(loop.values())}: {commonest}")
    if usage.kernel == "sums_kernel" and usage.loops:
        lines.append(
            f"  {instructions_a_token(usage):.0f} warp instructions for each token and key head"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capability", type=int, help="75 for a T4")
    parser.add_argument("--only", metavar="KERNEL")
    parser.add_argument("--json", action="store_true")
    asked = parser.parse_args()
    usages = compile_all(asked.capability, asked.only, disassemble=not asked.json)
    print(
        json.dumps(list(map(dataclasses.asdict, usages)))
        if asked.json
        else "\n".join(map(describe, usages))
    )
