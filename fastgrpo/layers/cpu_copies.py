"""Copies of fp32 linear layers that make decoding on a CPU quicker.

MKL rearranges a weight each time that it multiplies by it, and for a few rows that takes as long as
the arithmetic. It reads a narrow, contiguous panel of the transposed weight as it is, so `Panels`
keeps the weight in that form. `Bf16Weights` serves a CPU that multiplies in bf16.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastgrpo.kernels import onednn
from fastgrpo.kernels.epilogues_torch import Projected
from fastgrpo.layers.llama import Linear
from fastgrpo.layers.products import Budget
from fastgrpo.layers.projections import rank_of


class CpuCopy(ABC):
    """Multiplies one input by some linear layers, with their biases and adapters."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears
        self._outputs = [base.out_features for base, _ in linears]

    def __call__(self, x: Tensor) -> list[Projected]:
        outputs = self._product(x).split_with_sizes(self._outputs, 1)
        for output, (base, _) in zip(outputs, self._linears, strict=True):
            if base.bias is not None:
                output.add_(base.bias)
        return [Projected(output) for output in outputs]

    @property
    def copied(self) -> list[Tensor]:
        """The parameters that a call never reads."""
        parameters = []
        for base, adapter in self._linears:
            parameters.append(base.weight)
            if adapter:
                parameters += [adapter.a, adapter.b]
        return parameters

    def refresh(self) -> None:
        self._write(everything=False)

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def _product(self, x: Tensor) -> Tensor:
        """The outputs of all the layers side by side, without their biases."""

    @abstractmethod
    def _write(self, *, everything: bool) -> None:
        """Copies the weights that training can change, or with `everything` all of them."""


class Panels(CpuCopy):
    """The weights in panels of `width` outputs.

    The adapter is added in, which fp32 is precise enough for, so it costs nothing at each token.
    """

    def __init__(self, linears: Sequence[Linear], width: int) -> None:
        super().__init__(linears)
        self._width = width
        weight = linears[0].base.weight
        self._panels = weight.new_empty(sum(self._outputs) // width, weight.shape[1], width)
        self._write(everything=True)

    def _product(self, x: Tensor) -> Tensor:
        x = x.expand(len(self._panels), -1, -1)
        products = torch.bmm(x, self._panels)  # [panels, rows, width]
        return products.transpose(0, 1).flatten(1)

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def _write(self, *, everything: bool) -> None:
        parts = self._panels.split([outputs // self._width for outputs in self._outputs])
        for (base, adapter), panels in zip(self._linears, parts, strict=True):
            if everything or adapter or base.weight.requires_grad:
                panels.copy_(self._cut(base.weight))
            if adapter:
                a = adapter.a.T.float().expand(len(panels), -1, -1)
                b = self._cut(adapter.b.float())
                panels.baddbmm_(a, b, alpha=adapter.scale)

    def _cut(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, self._width)).mT


class Bf16Weights(CpuCopy):
    """Takes and gives fp32. Only the product with the base weights is in bf16.

    bf16 would round a small adapter away, so it is not added in. Its A matrices are the rows of one
    more product, and its B matrices the blocks of another.
    """

    def __init__(self, linears: Sequence[Linear]) -> None:
        super().__init__(linears)
        self._ranks = [rank_of(adapter) for _, adapter in linears]
        rank = sum(self._ranks)
        weight = linears[0].base.weight
        self._a = weight.new_empty(rank, weight.shape[1])
        self._b = weight.new_zeros(rank, sum(self._outputs))  # scaled
        self._write(everything=True)

    def _product(self, x: Tensor) -> Tensor:
        joined = onednn.linear(x.bfloat16(), self._weight).float()
        if len(self._a):
            low_rank = joined.new_empty(len(x), len(self._a))
            torch.mm(x.float(), self._a.T, out=low_rank)  # `out` keeps autocast away.
            joined.addmm_(low_rank, self._b)
        return joined

    @property
    def nbytes(self) -> int:
        return self._weight.numel() * self._weight.itemsize + self._a.nbytes + self._b.nbytes

    def _write(self, *, everything: bool) -> None:
        weights = [base.weight for base, _ in self._linears]
        if everything or any(weight.requires_grad for weight in weights):
            self._weight = onednn.packed(torch.cat([weight.bfloat16() for weight in weights]))
        for index, (_, adapter) in enumerate(self._linears):
            if adapter:
                self._a.split(self._ranks)[index].copy_(adapter.a)
                own_rows = self._b.split(self._ranks)[index]
                own_block = own_rows.split(self._outputs, 1)[index]
                own_block.copy_(adapter.b.T * adapter.scale)


def cpu_copies(groups: Sequence[Sequence[Linear]], budget: Budget) -> list[CpuCopy | None]:
    """A copy for each group of layers that suits one, as long as there is room."""
    copies = []
    room = budget.room
    for linears in groups:
        copy = _cpu_copy(linears, budget, room)
        copies.append(copy)
        if copy:
            room -= copy.nbytes
    return copies


def _cpu_copy(linears: Sequence[Linear], budget: Budget, room: int) -> CpuCopy | None:
    bases = [linear.base for linear in linears]
    size = sum(base.weight.numel() for base in bases) * budget.dtype.itemsize
    if size > room or not all(_is_plain_fp32(base) for base in bases):
        return None
    if budget.dtype == torch.bfloat16:
        return Bf16Weights(linears)
    width = 16 if max(budget.batch_sizes) <= 16 else 32  # the quickest with AVX2
    fills_panels = all(base.out_features % width == 0 for base in bases)
    if budget.dtype == torch.float32 and fills_panels and torch.backends.mkl.is_available():
        return Panels(linears, width)
    return None


def _is_plain_fp32(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear:
        return False
    return layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32
