"""Tiny inputs for the self-checks. Each function runs `code`, a Triton or a torch module, and returns every output."""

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
    transform, results = Transform(logit_scale=1.5, softcap=softcap, temperature=0.7), []
    logits, gaps = _source(device, torch.float32)(2, 3, TILE_WIDTH - 16)
    targets = torch.tensor([-1, 5, TILE_WIDTH], device=device)
    for function, second in ((code.logprob_tile, targets), (code.kl_tile, gaps / 4)):
        for backward in (dtype, None):
            summary, backward_tiles = function(logits * 2, second.clone(), transform, backward)
            results += [summary, *backward_tiles]
    return results


capped_tiles = partial(tiles, softcap=8.0)


def layers(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    draw, results = _source(device, dtype), []
    x, upstream, weight = draw(16, 96), draw(16, 96), draw(96)
    results += [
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
    results += [draw(48 * 64), draw(24, 128 + 8)]
    code.dequantise(FourBit(codes, wide(16), 64, wide(48)), results[-2])
    code.dequantise(
        FourBit(codes, wide(16), 64, codes[:48], 16, wide(3), wide(256), wide(1)[0]),
        results[-1][:, :128],
    )
    return results


def decode(
    code: ModuleType, device: torch.device, dtype: torch.dtype, sinks: bool = False
) -> list[Tensor]:
    """The first two rows share a prompt, and the third has its own. The fourth is a drafted token of the third."""
    draw, results = _source(device, dtype), []
    rows = torch.tensor(
        [[0, 0, 40, 40], [40, 40, 3, 3], [50, 60, 70, 70], [47, 40, 9, 10]], device=device
    )
    table = torch.tensor([entry * 7 % 80 for entry in range(80)], dtype=torch.int32, device=device)
    plain, capped = AttentionOptions(0.2), AttentionOptions(0.2, window=12, softcap=2.0)
    for count, options in (
        (3, plain),
        (4, capped),
        *[(3, AttentionOptions(0.25, sinks=draw(6) + 3))] * sinks,
    ):
        (keys, values), contexts = (
            draw(2, 80, 2, 64),
            Contexts(table, rows[:, :count], 48, has_drafts=count == 4),
        )
        query, key, value = draw(count, 6, 64), draw(count, 2, 64), draw(count, 2, 64)
        results += [
            code.decode_attention(query, key, value, keys, values, contexts, options),
            keys,
            values,
        ]
    return results


decode_with_sinks = partial(decode, sinks=True)


def epilogues(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    draw = _source(device, dtype)

    def projected(width: int) -> Projected:
        return Projected(draw(2, width + 16)[:, 16:], draw(2, 8)[:, 4:], draw(4, width) / 2)

    norm = Norm(draw(32), 1e-6, 1.0)
    return [
        *code.add_and_norm(draw(2, 32), projected(32), norm),
        code.gated(projected(96), Projected(draw(2, 96)), False),
        *code.rotated(
            projected(64), projected(32), projected(32), draw(2, 32), draw(2, 32), (norm, norm)
        ),
    ]


def experts(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """With 4-bit matrices, and with transposed ones in fp32, as an adapter's are."""
    draw, wide = _source(device, dtype), _source(device, torch.float32)
    codes = (wide(3, 72, 64) * 999).long().to(torch.uint8)
    kinds = Stacked(codes, draw(3, 72, 2) / 8, wide(16)), Stacked(wide(3, 128, 12).mT / 8)
    starts = torch.tensor(
        [0, 1, 1, 35], device=device
    )  # One expert has no rows, and one more than a tile of them.
    return [code.sorted_product(draw(35, 128), each, starts) for each in kinds]


def embedding(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    table = _source(torch.device("cpu"), dtype)(5, 1100)
    table = table.pin_memory() if device.type == "cuda" else table
    # Fetching the result waits for the kernel, so the table is not freed under it.
    return [code.rows_of(table, torch.tensor([[4, 0, 4]], device=device)).cpu()]


def sampling(code: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The vocabulary spans two chunks, and the two rows draw their tokens from different chunks."""
    (logits, marks), results = _source(device, dtype)(2, 2, 6000), []
    uniforms = torch.tensor([0.3, 0.9], dtype=torch.float64, device=device)
    for filters, seen in ((Filters(), None), (Filters(0.7, 40, 0.8, 0.01, 1.3), marks > 0)):
        tokens, logprobs = code.sample(logits * 3, filters, uniforms, seen)
        results += [tokens.float(), logprobs]
    return results


def _source(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(device, dtype)
