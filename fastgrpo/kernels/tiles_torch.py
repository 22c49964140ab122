"""The row-wise work on one tile of logits, in torch. `tiles_triton` must give the same results.

Each function summarises the softmax over the tile's columns alone. It takes fp32 tiles, which it
may overwrite. Given a `dtype`, it also returns the tiles that the backward pass multiplies by the
head's weight, in that dtype.
"""

import torch
from torch import Tensor

from fastgrpo.kernels.transform import FLOOR, ROW_SUM, SERIES_LIMIT, Transform

# How many fp32 tiles each function holds at its peak, inputs included.
LOGPROB_TILES = 5
KL_TILES = 9


def logprob_tile(
    logits: Tensor, targets: Tensor, transform: Transform, dtype: torch.dtype | None
) -> tuple[Tensor, list[Tensor]]:
    """Summarise each row's softmax without its target token, which may lie outside this tile.

    Returns [rows, 4]: the logsumexp, the entropy, and the target's logit and soft-cap slope (0 if
    it is outside). The backward tile is `ROW_SUM * p * slope`.
    """
    z, slope = _transformed(logits, transform)
    column = targets.clamp(0, z.shape[1] - 1)[:, None]
    is_here = column == targets[:, None]
    picked = z.gather(1, column)
    target_logit = picked.where(is_here, 0.0)
    target_slope = _target_slope(slope, column, is_here)
    z.scatter_(1, column, picked.masked_fill(is_here, FLOOR))

    peak = z.amax(1, keepdim=True)
    e = z.sub_(peak).exp()
    mass = e.sum(1, keepdim=True)
    entropy = mass.log() - z.mul_(e).sum(1, keepdim=True) / mass
    summary = torch.cat([peak + mass.log(), entropy, target_logit, target_slope], dim=1)
    if dtype is None:
        return summary, []
    return summary, [_backward_tile(e, mass, slope, dtype)]


def kl_tile(
    logits: Tensor, gaps: Tensor, transform: Transform, dtype: torch.dtype | None
) -> tuple[Tensor, list[Tensor]]:
    """Summarise each row's divergence from a reference whose raw logits are `logits - gaps`.

    With d the gap after the transform, and c = d - E[d], the KL is log E[exp(-c)]. Returns
    [rows, 6]: the logsumexp; E[d] in two parts, the likeliest token's d and the rest; the KL,
    accurate when it is large; exp(KL) - 1, accurate when it is small; and E|c|. The backward tiles
    are `ROW_SUM * slope` times p and p c / E|c|.
    """
    gaps.mul_(transform.inner)
    if transform.softcap is not None:
        # tanh(a) - tanh(b) = tanh(a - b) * (1 - tanh(a) * tanh(b)), which does not cancel.
        inner = logits * transform.inner
        product = (inner - gaps).tanh_().mul_(inner.tanh_())
        gaps.tanh_().mul_(product.neg_().add_(1.0)).mul_(transform.outer)
        del inner, product
    z, slope = _transformed(logits, transform)

    peak, likeliest = z.max(1, keepdim=True)
    log_mass = z.sub_(peak).logsumexp(1, keepdim=True)
    p = z.sub_(log_mass).exp()
    pivot = gaps.gather(1, likeliest)
    offset = (p * gaps.sub_(pivot)).sum(1, keepdim=True)
    c = gaps.sub_(offset)
    pc = p * c

    tilted = z.sub_(c)
    large = tilted.logsumexp(1, keepdim=True)
    # The Taylor series of p * (exp(-c) - 1 + c), by Horner's rule.
    series = (c / 720).sub_(1 / 120)
    series.mul_(c).add_(1 / 24)
    series.mul_(c).sub_(1 / 6)
    series.mul_(c).add_(1 / 2)
    series.mul_(c).mul_(pc)
    direct = tilted.clamp_(max=1.0).exp_().sub_(p).add_(pc)
    small = torch.where(c.abs_() < SERIES_LIMIT, series, direct, out=series).sum(1, keepdim=True)
    spread = c.mul_(p).sum(1, keepdim=True).clamp_(min=1e-30)

    summary = torch.cat([peak + log_mass, pivot, offset, large, small, spread], dim=1)
    if dtype is None:
        return summary, []
    return summary, [_backward_tile(p, 1.0, slope, dtype), _backward_tile(pc, spread, slope, dtype)]


def _transformed(logits: Tensor, transform: Transform) -> tuple[Tensor, Tensor | None]:
    z = logits.mul_(transform.inner)
    if transform.softcap is None:
        return z.clamp_(min=FLOOR), None
    slope = z.tanh_().square().neg_().add_(1.0)
    return z.mul_(transform.outer), slope


def _target_slope(slope: Tensor | None, column: Tensor, is_here: Tensor) -> Tensor:
    if slope is None:  # Without a soft cap, the slope is 1 everywhere.
        return is_here.float()
    return slope.gather(1, column).where(is_here, 0.0)


def _backward_tile(
    values: Tensor, total: Tensor | float, slope: Tensor | None, dtype: torch.dtype
) -> Tensor:
    values.mul_(ROW_SUM / total)
    if slope is not None:
        values.mul_(slope)
    return values.to(dtype)
