"""Computes sampled tokens' log-probs and entropies from hidden states, one tile at a time.

With a frozen head, the derivative of a token's log-prob is one hidden-sized vector. The forward
pass builds it tile by tile, so forward and backward together multiply by the head twice and
recompute nothing.

The target token is left out of the running softmax and added last. The textbook gradient
`W[y] - softmax @ W` cancels when the model is confident, and half precision then loses all of it.
`(1 - p) * (W[y] - mean of the rest)` does not.
"""

from typing import Any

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


def fused_logprob(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target, and the entropy of its distribution, as two fp32 tensors [N].

    `hidden` is [N, H], `weight` [V, H] and `targets` [N]. The logits are `hidden @ weight.T`, then
    `bias`, `logit_scale`, `softcap` and `temperature`, in that order. The entropy carries no
    gradient.
    """
    check_head(hidden, weight, bias)
    _check_targets(targets, hidden)
    _check_token_ids(targets, len(weight))
    transform = Transform(logit_scale, softcap, temperature)
    dtype = product_dtype(hidden, weight)
    with without_autocast(hidden):
        code = choose_backend(backend, hidden.device, dtype, transform)
        trains = needs_gradient(weight, bias)
        tiles = code.LOGPROB_TILES
        tiling = plan_tiles([weight], dtype, transform, code, tiles=tiles, trains=trains)
        return _FusedLogprob.apply(hidden, weight, bias, targets, tiling, needs_gradient(hidden))


class _RunningSoftmax:
    """The softmax over the tiles seen so far, for a block of rows, without each row's target."""

    def __init__(self, hidden: Tensor, targets: Tensor, tiling: Tiling, backward: bool) -> None:
        self.hidden = hidden
        self.targets = targets.long()
        self.tiling = tiling
        self.log_mass = torch.full(targets.shape, FLOOR, dtype=torch.float64, device=hidden.device)
        self.entropy = torch.zeros_like(self.log_mass)
        # The target's logit, and the soft cap's slope there.
        self.target = self.log_mass.new_zeros(len(targets), 2)
        # The softmax's mean of the head's rows, times ROW_SUM.
        self.mean_weight: Tensor | None = None
        if backward:
            self.mean_weight = hidden.new_zeros(hidden.shape, dtype=torch.float32)

    def add_tile(self, weight: Tensor, bias: Tensor | None, columns: slice) -> None:
        tiling = self.tiling
        backward_dtype = None if self.mean_weight is None else tiling.dtype
        summary, tiles = tiling.backend.logprob_tile(
            tiling.logits(self.hidden, weight, bias, columns),
            self.targets - columns.start,
            tiling.transform,
            backward_dtype,
        )
        summary = summary.double()
        self.target += summary[:, 2:]
        _, log_share = self.join(summary[:, 0], summary[:, 1])
        if self.mean_weight is not None:
            tile_mean = tiling.project(tiles[0], weight, columns)
            self.mean_weight.lerp_(tile_mean, log_share.exp().float()[:, None])

    def join(self, log_mass: Tensor, entropy: Tensor | float) -> tuple[Tensor, Tensor]:
        """Merge in more of the vocabulary. Returns the logs of the old and new parts' shares."""
        old, new = log_shares(self.log_mass, log_mass)
        self.entropy = old.exp() * (self.entropy - old) + new.exp() * (entropy - new)
        self.log_mass = torch.logaddexp(self.log_mass, log_mass)
        return old, new


class _FusedLogprob(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        tiling: Tiling,
        backward: bool,
    ) -> tuple[Tensor, Tensor]:
        logprob = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(logprob)
        jacobian = hidden.new_empty(hidden.shape, dtype=torch.float32) if backward else None
        # A trainable head's backward pass needs each row's normaliser, and its derivative by the
        # target's raw logit.
        row_stats = None
        if any(ctx.needs_input_grad[1:3]):
            row_stats = logprob.new_empty(len(hidden), 2, dtype=torch.float64)

        for rows in tiling.rows(hidden):
            softmax = _RunningSoftmax(hidden[rows], targets[rows], tiling, backward)
            for columns in tiling.columns(weight):
                softmax.add_tile(weight, bias, columns)
            target_logit, target_slope = softmax.target.unbind(1)
            log_rest, logprob[rows] = softmax.join(target_logit, 0.0)
            entropy[rows] = softmax.entropy

            scale = log_rest.exp() * tiling.transform.gain
            if jacobian is not None and softmax.mean_weight is not None:
                own = weight[softmax.targets] * target_slope.float()[:, None]
                own.sub_(softmax.mean_weight, alpha=1 / ROW_SUM)
                jacobian[rows] = own.mul_(scale.float()[:, None])
            if row_stats is not None:
                row_stats[rows] = torch.stack([softmax.log_mass, scale * target_slope], dim=1)

        ctx.tiling = tiling
        ctx.save_for_backward(hidden, weight, bias, targets, jacobian, row_stats)
        ctx.mark_non_differentiable(entropy)
        return logprob, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, jacobian, row_stats = ctx.saved_tensors
        tiling: Tiling = ctx.tiling

        def add_tile(total: HeadGradient, rows: slice, columns: slice) -> None:
            log_mass, target_grad = row_stats[rows].unbind(1)
            local_targets = targets[rows].long() - columns.start
            summary, (probs,) = tiling.backend.logprob_tile(
                tiling.logits(hidden[rows], weight, bias, columns),
                local_targets,
                tiling.transform,
                tiling.dtype,
            )
            share = (summary[:, 0] - log_mass).exp()
            factors = upstream[rows] * share * (-tiling.transform.gain / ROW_SUM)
            total.add_tile(probs, factors, hidden[rows])
            total.add_columns(local_targets, upstream[rows] * target_grad, hidden[rows])

        gradients = head_gradients(tiling, upstream, jacobian, hidden, weight, bias, add_tile)
        return *gradients, None, None, None


def _check_targets(targets: Tensor, hidden: Tensor) -> None:
    if targets.shape != hidden.shape[:1] or targets.device != hidden.device:
        raise ValueError(
            f"Expected targets [{len(hidden)}] on {hidden.device}, one for each row of hidden, "
            f"got {list(targets.shape)} on {targets.device}."
        )
    if targets.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"targets is {targets.dtype}. Pass token ids as int64 or int32.")


def _check_token_ids(targets: Tensor, vocabulary: int) -> None:
    if len(targets) == 0:
        return
    low, high = torch.stack(targets.aminmax()).tolist()
    if low < 0 or high >= vocabulary:
        wrong = low if low < 0 else high
        raise ValueError(
            f"targets holds {wrong}, which is not a token id from 0 to {vocabulary - 1}. "
            "Leave out the rows that should be ignored."
        )
