"""Tiny inputs for the self-checks. Each function runs `code` and returns every output."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.epilogues_torch import Norm, Projected
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.sampling_torch import Filters
from fastgrpo.kernels.transform import TILE_WIDTH, Transform


def tiles(
    code: ModuleType, device: torch.device, dtype: torch.dtype, softcap: float | None = None
) -> list[Tensor]:
    transform = Transform(logit_scale=1.5, softcap=softcap, temperature=0.7)
    results = []
    logits, gaps = _source(device, torch.float32)(2, 3, TILE_WIDTH - 16)
    targets = torch.tensor([-1, 5, TILE_WIDTH], device=device)
    for function, second in ((code.logprob_tile, targets), (code.kl_tile, gaps / 4)):
        for backward in (dtype, None):
            summary, backward_tiles = function(logits * 2, second.clone(), transform, backward)
            results += [summary, *backward_tiles]
    return results


capped_tiles = partial(tiles, softcap=8.0)


def layers(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    draw = _source(device, dtype)
    x = draw(16, 96)
    upstream = draw(16, 96)
    weight = draw(96)
    results = [
        code.rms_norm(x, weight, 1e-6, 1.0),
        code.rms_norm_backward(upstream, x, weight, 1e-6, 0.0),
    ]
    for flag in (False, True):
        results += code.rope(draw(3, 12, 64), draw(3, 2, 64), draw(3, 64), draw(3, 64), flag)
        upstream, gate, up = draw(3, 16, 96)
        results += [code.glu(gate, up, flag), upstream, gate, up]
        code.glu_backward_(upstream, gate, up, gate, up, flag)
    wide = _source(device, torch.float32)
    codes = (wide(48 * 32) * 999).long().to(torch.uint8)
    flat = draw(48 * 64)
    with_gaps = draw(24, 128 + 8)
    plain = FourBit(codes, values=wide(16), block=64, scales=wide(48))
    nested = FourBit(
        codes,
        values=wide(16),
        block=64,
        scales=codes[:48],
        outer_block=16,
        outer_scales=wide(3),
        scale_values=wide(256),
        scale_offset=wide(1)[0],
    )
    code.dequantise(plain, flat)
    code.dequantise(nested, with_gaps[:, :128])
    return [*results, flat, with_gaps]


def decode(
    code: ModuleType, device: torch.device, dtype: torch.dtype, sinks: bool = False
) -> list[Tensor]:
    """The first two rows share a prompt, and the third has its own."""
    draw = _source(device, dtype)
    rows = torch.tensor([[0, 0, 40], [40, 40, 3], [50, 60, 70], [47, 40, 9]], device=device)
    table = torch.tensor([entry * 7 % 80 for entry in range(80)], dtype=torch.int32, device=device)
    cases = [AttentionOptions(0.2), AttentionOptions(0.2, window=12, softcap=2.0)]
    if sinks:
        cases.append(AttentionOptions(0.25, sinks=draw(6) + 3))

    results = []
    for options in cases:
        keys, values = draw(2, 80, 2, 64)
        contexts = Contexts(table, rows, longest=48)
        query = draw(3, 6, 64)
        key = draw(3, 2, 64)
        value = draw(3, 2, 64)
        out = code.decode_attention(query, key, value, keys, values, contexts, options)
        results += [out, keys, values]
    return results


decode_with_sinks = partial(decode, sinks=True)


def epilogues(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    draw = _source(device, dtype)

    def projected(width: int) -> Projected:
        return Projected(draw(2, width + 16)[:, 16:], draw(2, 8)[:, 4:], draw(4, width) / 2)

    norm = Norm(draw(32), 1e-6, 1.0)
    added = code.add_and_norm(draw(2, 32), projected(32), norm)
    gated = code.gated(projected(96), Projected(draw(2, 96)), False)
    heads = [projected(64), projected(32), projected(32)]
    rotated = code.rotated(*heads, draw(2, 32), draw(2, 32), (norm, norm))
    return [*added, gated, *rotated]


def experts(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """With 4-bit matrices, and with transposed ones in fp32, as an adapter's are."""
    draw = _source(device, dtype)
    wide = _source(device, torch.float32)
    codes = (wide(3, 72, 64) * 999).long().to(torch.uint8)
    packed = Stacked(codes, scales=draw(3, 72, 2) / 8, values=wide(16))
    transposed = Stacked(wide(3, 128, 12).mT / 8)
    # One expert has no rows, and one has more than a tile of them.
    starts = torch.tensor([0, 1, 1, 35], device=device)
    return [code.sorted_product(draw(35, 128), each, starts) for each in (packed, transposed)]


def embedding(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    table = _source(torch.device("cpu"), dtype)(5, 1100)
    if device.type == "cuda":
        table = table.pin_memory()
    # Fetching the result waits for the kernel, so the table is not freed under it.
    return [code.rows_of(table, torch.tensor([[4, 0, 4]], device=device)).cpu()]


def sampling(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The vocabulary spans two chunks, and the two rows draw their tokens from different chunks."""
    logits, marks = _source(device, dtype)(2, 2, 6000)
    uniforms = torch.tensor([0.3, 0.9], dtype=torch.float64, device=device)
    every_filter = Filters(temperature=0.7, top_k=40, top_p=0.8, min_p=0.01, repetition_penalty=1.3)
    results = []
    for filters, seen in ((Filters(), None), (every_filter, marks > 0)):
        tokens, logprobs = code.sample(logits * 3, filters, uniforms, seen)
        results += [tokens.float(), logprobs]
    return results


def _source(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(device, dtype)
