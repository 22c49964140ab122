"""Cuts the head's [tokens, vocabulary] product into tiles that fit in fixed scratch memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgrpo.kernels import cpu
from fastgrpo.kernels.matmul import matmul, widens_operands
from fastgrpo.kernels.torch_settings import without_autocast
from fastgrpo.kernels.transform import TILE_WIDTH, Transform

# The documented limit is 128 MiB. The difference is left for the allocator's rounding.
SCRATCH_BYTES = 120 * 2**20
_WEIGHT_TILE_BYTES = 48 * 2**20
# A tile of this width stays in the CPU's cache through the many passes that torch makes over it.
_CPU_TILE_WIDTH = 1024
_HIDDEN_SIZED_BUFFERS = 7
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Tiling:
    """The plan for one call: the tile's shape, the dtype of its products, and the module to use."""

    height: int
    width: int
    dtype: torch.dtype
    transform: Transform
    backend: ModuleType

    def rows(self, hidden: Tensor) -> Iterator[slice]:
        return _slices(len(hidden), self.height)

    def columns(self, weight: Tensor) -> Iterator[slice]:
        return _slices(len(weight), self.width)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: slice) -> Tensor:
        """One tile of raw logits, in fp32."""
        logits = matmul(hidden.to(self.dtype), weight[columns].to(self.dtype).T)
        return logits if bias is None else logits.add_(bias[columns])

    def project(self, tile: Tensor, weight: Tensor, columns: slice) -> Tensor:
        """A backward tile times its part of the weight: [rows, hidden size], in fp32."""
        part = weight[columns].to(self.dtype)
        if tile.device.type == "cpu" and self.dtype == torch.bfloat16 and cpu.is_bf16_faster():
            return torch.mm(tile, part).float()  # Unlike a logit, this may be rounded.
        return matmul(tile, part)


def plan_tiles(
    weights: list[Tensor],
    dtype: torch.dtype,
    transform: Transform,
    backend: ModuleType,
    *,
    tiles: int,
    trains: bool,
) -> Tiling:
    """Choose the largest tile that fits if `tiles` fp32 tiles exist at once.

    `trains` says whether the head trains.
    """
    device = weights[0].device
    needs_cast = any(weight.dtype != dtype or not weight.is_contiguous() for weight in weights)
    vector_bytes = 4 * max(1, *(weight.shape[1] for weight in weights))
    column_bytes = 0
    if needs_cast or widens_operands(device, dtype):
        column_bytes += 2 * vector_bytes  # for copies of the weight's tile
    if trains:
        column_bytes += 2 * vector_bytes  # for its gradient

    widest = min(TILE_WIDTH, _CPU_TILE_WIDTH) if device.type == "cpu" else TILE_WIDTH
    width = min(widest, _aligned(_WEIGHT_TILE_BYTES // max(column_bytes, 1)), len(weights[0]))
    row_bytes = 4 * width * tiles + vector_bytes * _HIDDEN_SIZED_BUFFERS + 512
    height = _aligned((SCRATCH_BYTES - width * column_bytes) // row_bytes)
    return Tiling(height, width, dtype, transform, backend)


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    are_matrices = hidden.ndim == 2 and weight.ndim == 2
    if not are_matrices or hidden.shape[1] != weight.shape[1] or len(weight) == 0:
        raise ValueError(
            f"Expected {prefix}hidden [tokens, H] and {prefix}weight [vocabulary, H], got "
            f"{list(hidden.shape)} and {list(weight.shape)}. Flatten a batch with "
            f"{prefix}hidden.flatten(0, -2)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"Expected {prefix}bias [{len(weight)}], one for each token id, got {list(bias.shape)}."
        )
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{prefix}{name} is {tensor.dtype}. Convert it to float32, float16 or bfloat16."
            )
        if tensor.device != hidden.device:
            raise ValueError(
                f"{prefix}{name} is on {tensor.device}. Move it to {hidden.device}, where "
                f"{prefix}hidden is."
            )


def log_shares(log_mass_a: Tensor, log_mass_b: Tensor) -> tuple[Tensor, Tensor]:
    """From the logsumexps of two parts of a softmax, the log of each part's share of the total."""
    gap = log_mass_a - log_mass_b
    return F.logsigmoid(gap), F.logsigmoid(-gap)


class HeadGradient:
    """The gradient of one tile of the head's weight and bias, summed in fp32."""

    def __init__(self, weight_tile: Tensor) -> None:
        self.weight = torch.zeros(weight_tile.shape, dtype=torch.float32, device=weight_tile.device)
        self.bias = self.weight.new_zeros(len(weight_tile))

    def add_tile(self, tile: Tensor, factors: Tensor, hidden: Tensor) -> None:
        """Add the effect of a gradient of `factors[:, None] * tile` on the logits."""
        peak = factors.abs().amax().clamp(min=1e-30)
        unit = (factors / peak).float()[:, None]  # At most 1, so that it survives half precision.
        product = partial(matmul, tile.T, may_round=False)
        self.weight.addcmul_(product((unit * hidden).to(tile.dtype)), peak.float())
        self.bias.addcmul_(product(unit.to(tile.dtype))[:, 0], peak.float())

    def add_columns(self, columns: Tensor, factors: Tensor, hidden: Tensor) -> None:
        """Add the effect of a gradient of `factors` on each row's column, if it is in the tile."""
        inside = columns.clamp(0, len(self.bias) - 1)
        factors = factors.float().where(inside == columns, 0.0)
        self.weight.index_add_(0, inside, factors[:, None] * hidden)
        self.bias.index_add_(0, inside, factors)


def head_gradients(
    tiling: Tiling,
    upstream: Tensor,
    jacobian: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    add_tile: Callable[[HeadGradient, slice, slice], None],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `hidden`, `weight` and `bias`.

    If the head trains, `add_tile` recomputes each tile's part.
    """
    hidden_gradient = None
    if jacobian is not None:
        hidden_gradient = torch.empty_like(jacobian, dtype=hidden.dtype)
        # The product is taken in fp32, so that the gradient cannot underflow early.
        torch.mul(jacobian, upstream[:, None], out=hidden_gradient)
    weight_gradient = torch.empty_like(weight) if weight.requires_grad else None
    bias_gradient = None
    if bias is not None and bias.requires_grad:
        bias_gradient = torch.empty_like(bias)
    if weight_gradient is None and bias_gradient is None:
        return hidden_gradient, None, None
    with without_autocast(hidden):
        for columns in tiling.columns(weight):
            total = HeadGradient(weight[columns])
            for rows in tiling.rows(hidden):
                add_tile(total, rows, columns)
            if weight_gradient is not None:
                weight_gradient[columns] = total.weight
            if bias_gradient is not None:
                bias_gradient[columns] = total.bias
    return hidden_gradient, weight_gradient, bias_gradient


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _aligned(size: int) -> int:
    """Tensor cores and vector loads want multiples of 64."""
    if size < 64:
        return max(size, 1)
    return size - size % 64
