"""The row-wise work on one tile of logits, in Triton. `tiles_torch` documents the results.

One program reads one row once, and writes its summary and its backward tiles. It has no loop, and
no `tl.dot`, which cannot use a T4's or V100's tensor cores. Offsets are within a tile, so they fit
in 32 bits whatever the tensors' size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels import transform as shared
from fastgrpo.kernels.launching import launch
from fastgrpo.kernels.transform import TILE_WIDTH, Transform

LOGPROB_TILES = 2
KL_TILES = 4
NUM_WARPS = 16

FLOOR = tl.constexpr(shared.FLOOR)
ROW_SUM = tl.constexpr(shared.ROW_SUM)
SERIES_LIMIT = tl.constexpr(shared.SERIES_LIMIT)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # libdevice's tanh does not run in the interpreter, and the exponential form cancels near 0.
    e = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - e) / (1.0 + e)
    s = tl.minimum(x * x, 1.0)
    near = x * (1.0 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(tl.abs(x) < SERIES_LIMIT, near, tl.where(x < 0.0, -far, far))


@triton.jit
def logprob_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    CAPPED: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = row * width + columns

    z = tl.load(logits_ptr + offsets, mask=inside, other=0.0) * inner
    slope = 1.0
    if CAPPED:
        z = _tanh(z)
        slope = 1.0 - z * z
        z *= outer
    z = tl.where(z < FLOOR, FLOOR, z)

    is_target = inside & (columns == tl.load(targets_ptr + row))
    tl.store(summary_ptr + row * 4 + 2, tl.sum(tl.where(is_target, z, 0.0)))
    tl.store(summary_ptr + row * 4 + 3, tl.sum(tl.where(is_target, slope, 0.0)))
    z = tl.where(is_target | (columns >= width), FLOOR, z)

    peak = tl.max(z)
    z -= peak
    e = tl.exp(z)
    mass = tl.sum(e)
    tl.store(summary_ptr + row * 4, peak + tl.log(mass))
    tl.store(summary_ptr + row * 4 + 1, tl.log(mass) - tl.sum(e * z) / mass)
    if BACKWARD:
        tl.store(probs_ptr + offsets, e * (ROW_SUM / mass) * slope, mask=inside)


@triton.jit
def kl_kernel(
    logits_ptr: tl.tensor,
    gaps_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    centred_ptr: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    CAPPED: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = row * width + columns

    z = tl.load(logits_ptr + offsets, mask=inside, other=0.0) * inner
    d = tl.load(gaps_ptr + offsets, mask=inside, other=0.0) * inner
    slope = 1.0
    if CAPPED:
        reference = _tanh(z - d)
        z = _tanh(z)
        d = _tanh(d) * (1.0 - z * reference) * outer
        slope = 1.0 - z * z
        z *= outer
    z = tl.where((columns >= width) | (z < FLOOR), FLOOR, z)

    peak = tl.max(z)
    pivot = tl.max(tl.where(z == peak, d, FLOOR))
    z -= peak
    e = tl.exp(z)
    mass = tl.sum(e)
    p = e * (1.0 / mass)
    offset = tl.sum(p * (d - pivot))
    c = d - pivot - offset

    tilted = z - tl.log(mass) - c
    tilted_peak = tl.max(tilted)
    tilted = tl.exp(tilted - tilted_peak)
    series = p * c * c * (1 / 2 + c * (-1 / 6 + c * (1 / 24 + c * (-1 / 120 + c * (1 / 720)))))
    direct = tilted * tl.exp(tl.minimum(tilted_peak, 1.0)) - p + p * c
    spread = tl.maximum(tl.sum(p * tl.abs(c)), 1e-30)

    tl.store(summary_ptr + row * 6, peak + tl.log(mass))
    tl.store(summary_ptr + row * 6 + 1, pivot)
    tl.store(summary_ptr + row * 6 + 2, offset)
    tl.store(summary_ptr + row * 6 + 3, tilted_peak + tl.log(tl.sum(tilted)))
    tl.store(summary_ptr + row * 6 + 4, tl.sum(tl.where(tl.abs(c) < SERIES_LIMIT, series, direct)))
    tl.store(summary_ptr + row * 6 + 5, spread)
    if BACKWARD:
        tl.store(probs_ptr + offsets, p * ROW_SUM * slope, mask=inside)
        tl.store(centred_ptr + offsets, p * c * (ROW_SUM / spread) * slope, mask=inside)


def logprob_tile(
    logits: Tensor, targets: Tensor, transform: Transform, dtype: torch.dtype | None
) -> tuple[Tensor, list[Tensor]]:
    return _launch(
        logprob_kernel, logits, targets, transform, dtype, statistics=4, backward_tiles=1
    )


def kl_tile(
    logits: Tensor, gaps: Tensor, transform: Transform, dtype: torch.dtype | None
) -> tuple[Tensor, list[Tensor]]:
    return _launch(kl_kernel, logits, gaps, transform, dtype, statistics=6, backward_tiles=2)


def _launch(
    kernel: triton.JITFunction,
    logits: Tensor,
    second: Tensor,
    transform: Transform,
    dtype: torch.dtype | None,
    *,
    statistics: int,
    backward_tiles: int,
) -> tuple[Tensor, list[Tensor]]:
    rows, width = logits.shape
    summary = logits.new_empty(rows, statistics)
    if dtype is None:
        tiles = []
        pointers = [logits] * backward_tiles  # Nothing is written through these.
    else:
        tiles = [torch.empty_like(logits, dtype=dtype) for _ in range(backward_tiles)]
        pointers = tiles
    launch(
        kernel,
        (rows,),
        summary,
        logits,
        second,
        summary,
        *pointers,
        width,
        transform.inner,
        transform.outer,
        CAPPED=transform.softcap is not None,
        BACKWARD=dtype is not None,
        BLOCK=TILE_WIDTH,
        num_warps=NUM_WARPS,
    )
    return summary, tiles
