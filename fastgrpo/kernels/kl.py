"""Computes the exact KL divergence over the whole vocabulary from two models' hidden states.

With d the policy's logit minus the reference's, KL = log E[exp(E[d] - d)], and its derivative by
the hidden state is the covariance of d with the head's rows. Both are merged tile by tile, as
Welford's method merges a variance.

Early in training the two models are nearly equal, so subtracting their rounded logits would leave
mostly noise. d is therefore computed from the difference of the hidden states, and no later sum
cancels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastgrpo.kernels.backends import Backend, choose_backend
from fastgrpo.kernels.tiling import (
    HeadGradient,
    Tiling,
    check_head,
    head_gradients,
    log_shares,
    plan_tiles,
)
from fastgrpo.kernels.torch_settings import needs_gradient, product_dtype, without_autocast
from fastgrpo.kernels.transform import FLOOR, ROW_SUM, Transform


def chunked_kl(
    hidden: Tensor,
    ref_hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    backend: Backend = "auto",
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
) -> Tensor:
    """KL(policy || reference) for each row, as an fp32 tensor [N]. The reference has no gradient.

    Shapes and keywords are those of `fused_logprob`. `ref_weight` and `ref_bias` each default to
    the policy's.
    """
    weights = [weight] if ref_weight is None else [weight, ref_weight]
    check_head(hidden, weight, bias)
    check_head(ref_hidden, weights[-1], ref_bias, "ref_")
    _check_same_tokens(hidden, weight, ref_hidden, weights[-1])
    transform = Transform(logit_scale, softcap, temperature)
    dtype = product_dtype(hidden, weight)
    reference = (ref_hidden.detach(), _detached(ref_weight), _detached(ref_bias))
    with without_autocast(hidden):
        code = choose_backend(backend, hidden.device, dtype, transform)
        trains = needs_gradient(weight, bias)
        tiling = plan_tiles(weights, dtype, transform, code, tiles=code.KL_TILES, trains=trains)
        return _ChunkedKL.apply(hidden, weight, bias, *reference, tiling, needs_gradient(hidden))


def _check_same_tokens(
    hidden: Tensor, weight: Tensor, ref_hidden: Tensor, ref_weight: Tensor
) -> None:
    same_sizes = len(ref_hidden) == len(hidden) and len(ref_weight) == len(weight)
    if not same_sizes or ref_hidden.device != hidden.device:
        raise ValueError(
            f"The policy has {len(hidden)} rows and {len(weight)} token ids on {hidden.device}, "
            f"and the reference {len(ref_hidden)} and {len(ref_weight)} on {ref_hidden.device}. "
            "Pass the same tokens and vocabulary for both."
        )


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


class _Tile(NamedTuple):
    """Four fp64 statistics for each row, and the backward tiles of `tiles_torch.kl_tile`."""

    log_mass: Tensor
    mean_gap: Tensor
    kl: Tensor
    spread: Tensor
    backward: list[Tensor]


class _Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ref_hidden: Tensor
    ref_weight: Tensor | None
    ref_bias: Tensor | None

    def tile(self, tiling: Tiling, rows: slice, columns: slice, backward: bool) -> _Tile:
        hidden = self.hidden[rows]
        ref_hidden = self.ref_hidden[rows]
        logits = tiling.logits(hidden, self.weight, None, columns)
        if self.ref_weight is None:
            gaps = tiling.logits(hidden.float() - ref_hidden, self.weight, None, columns)
        else:
            gaps = tiling.logits(ref_hidden, self.ref_weight, None, columns).neg_().add_(logits)
        if self.bias is not None:
            logits += self.bias[columns]
        if self.ref_bias is not None:
            bias = 0.0 if self.bias is None else self.bias[columns]
            gaps += bias - self.ref_bias[columns].float()

        dtype = tiling.dtype if backward else None
        summary, tiles = tiling.backend.kl_tile(logits, gaps, tiling.transform, dtype)
        log_mass, pivot, offset, large, small, spread = summary.double().unbind(1)
        mean_gap = pivot + offset
        kl = torch.where(large < 1, small.log1p(), large)
        return _Tile(log_mass, mean_gap, kl, spread, tiles)


class _RunningKL:
    """The divergence over the tiles seen so far, for a block of rows."""

    def __init__(self, hidden: Tensor) -> None:
        self.log_mass = torch.full((len(hidden),), FLOOR, dtype=torch.float64, device=hidden.device)
        self.mean_gap = torch.zeros_like(self.log_mass)
        self.kl = torch.zeros_like(self.log_mass)
        self.mean_weight = hidden.new_zeros(hidden.shape, dtype=torch.float32)  # times ROW_SUM
        self.covariance = torch.zeros_like(self.mean_weight)  # times ROW_SUM

    def add_tile(self, tile: _Tile, tiling: Tiling, weight: Tensor, columns: slice) -> None:
        log_old, log_new = log_shares(self.log_mass, tile.log_mass)
        old = log_old.exp()
        new = log_new.exp()
        delta = tile.mean_gap - self.mean_gap
        self.kl = torch.logaddexp(log_old + self.kl + new * delta, log_new + tile.kl - old * delta)
        self.mean_gap += new * delta
        self.log_mass = torch.logaddexp(self.log_mass, tile.log_mass)
        if tile.backward:
            probs, centred = tile.backward
            factors = torch.stack([old, new, new * tile.spread, old * new * delta])
            keep, gain, within, between = factors.float()[..., None]
            self.covariance.mul_(keep).addcmul_(tiling.project(centred, weight, columns), within)
            shift = tiling.project(probs, weight, columns).sub_(self.mean_weight)
            self.covariance.addcmul_(shift, between)
            self.mean_weight.addcmul_(shift, gain)


class _ChunkedKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, tiling, backward = arguments
        operands = _Operands(*tensors)
        hidden = operands.hidden
        weight = operands.weight
        kl = hidden.new_empty(len(hidden), dtype=torch.float32)
        jacobian = hidden.new_empty(hidden.shape, dtype=torch.float32) if backward else None
        # A trainable head's backward pass needs each row's normaliser and mean gap.
        row_stats = None
        if any(ctx.needs_input_grad[1:3]):
            row_stats = kl.new_empty(len(hidden), 2, dtype=torch.float64)

        for rows in tiling.rows(hidden):
            running = _RunningKL(hidden[rows])
            for columns in tiling.columns(weight):
                tile = operands.tile(tiling, rows, columns, backward)
                running.add_tile(tile, tiling, weight, columns)
                del tile  # Free it before the next one is made.
            kl[rows] = running.kl.clamp(min=0.0)
            if jacobian is not None:
                jacobian[rows] = running.covariance.mul_(tiling.transform.gain / ROW_SUM)
            if row_stats is not None:
                row_stats[rows] = torch.stack([running.log_mass, running.mean_gap], dim=1)

        ctx.tiling = tiling
        ctx.save_for_backward(*operands, jacobian, row_stats)
        return kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, jacobian, row_stats = ctx.saved_tensors
        operands = _Operands(*tensors)
        hidden, weight, bias = operands[:3]
        tiling: Tiling = ctx.tiling

        def add_tile(total: HeadGradient, rows: slice, columns: slice) -> None:
            log_mass, mean_gap = row_stats[rows].unbind(1)
            tile = operands.tile(tiling, rows, columns, backward=True)
            probs, centred = tile.backward
            factors = upstream[rows] * (tile.log_mass - log_mass).exp()
            factors = factors * (tiling.transform.gain / ROW_SUM)
            total.add_tile(centred, factors * tile.spread, hidden[rows])
            total.add_tile(probs, factors * (tile.mean_gap - mean_gap), hidden[rows])

        gradients = head_gradients(tiling, upstream, jacobian, hidden, weight, bias, add_tile)
        return *gradients, None, None, None, None, None
