"""Copies of linear layers in fp32 that make decoding on a CPU quicker: `Panels`, or `Bf16Weights` to multiply in bf16.

MKL rearranges a weight each time that it multiplies by it, and for a few rows that takes as long as the arithmetic. A
narrow, contiguous panel of the transposed weight is read as it is. The adapter is added into the copy, which fp32 is
precise enough for, so it costs nothing at each token.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastgrpo.kernels.epilogues_torch import Projected
from fastgrpo.layers.llama import Linear
from fastgrpo.layers.products import Budget


class CpuCopy(ABC):
    """Multiplies one input by some linear layers, with their biases and adapters."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears
        self._outputs = [base.out_features for base, _ in linears]

    def __call__(self, x: Tensor) -> list[Projected]:
        outputs = self._product(x).split_with_sizes(self._outputs, 1)
        return [
            Projected(output if base.bias is None else output.add_(base.bias))
            for output, (base, _) in zip(outputs, self._linears, strict=True)
        ]

    @property
    def copied(self) -> list[Tensor]:
        return [x for base, adapter in self._linears for x in (base.weight, *adapter[:2])]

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
    """A panel has `width` outputs."""

    def __init__(self, linears: Sequence[Linear], width: int) -> None:
        super().__init__(linears)
        self._width = width
        weight = linears[0].base.weight
        self._panels = weight.new_empty(sum(self._outputs) // width, weight.shape[1], width)
        self._write(everything=True)

    def _product(self, x: Tensor) -> Tensor:
        products = torch.bmm(
            x.expand(len(self._panels), -1, -1), self._panels
        )  # [panels, rows, width]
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
                a, b, scale = adapter
                panels.baddbmm_(
                    a.T.float().expand(len(panels), -1, -1), self._cut(b.float()), alpha=scale
                )

    def _cut(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, self._width)).mT


class Bf16Weights(CpuCopy):
    """Takes and gives fp32. Only the products are in bf16.

    bf16 would round a small adapter away, so it is not added in. Its A matrices are further rows of the weight, and
    its B matrices the blocks of one more product.
    """

    def __init__(self, linears: Sequence[Linear]) -> None:
        super().__init__(linears)
        self._ranks = [len(adapter[0]) if adapter else 0 for _, adapter in linears]
        weight = linears[0].base.weight
        self._weight = weight.new_empty(
            sum(self._outputs) + sum(self._ranks), weight.shape[1], dtype=torch.bfloat16
        )
        self._b = weight.new_zeros(sum(self._ranks), sum(self._outputs))  # scaled
        self._write(everything=True)

    def _product(self, x: Tensor) -> Tensor:
        products = (x.bfloat16() @ self._weight.T).float()
        joined, low = products.split_with_sizes([self._b.shape[1], len(self._b)], 1)
        if len(self._b):
            joined.addmm_(low, self._b)
        return joined

    @property
    def nbytes(self) -> int:
        return self._weight.nbytes + self._b.nbytes

    def _write(self, *, everything: bool) -> None:
        count = len(self._linears)
        parts = self._weight.split([*self._outputs, *self._ranks])
        for index, (base, adapter) in enumerate(self._linears):
            if everything or base.weight.requires_grad:
                parts[index].copy_(base.weight)
            if adapter:
                a, b, scale = adapter
                parts[count + index].copy_(a)
                self._b.split(self._ranks)[index].split(self._outputs, 1)[index].copy_(b.T * scale)


def cpu_copies(groups: Sequence[Sequence[Linear]], budget: Budget) -> list[CpuCopy | None]:
    """A copy for each group of layers that suits one, as long as there is room."""
    made: list[CpuCopy | None] = []
    room = budget.room
    width = 16 if max(budget.batch_sizes) <= 16 else 32  # the quickest with AVX2
    for linears in groups:
        copy: CpuCopy | None = None
        size = sum(base.weight.numel() for base, _ in linears) * budget.dtype.itemsize
        if size <= room and all(_is_plain_fp32(base) for base, _ in linears):
            fills_panels = all(base.out_features % width == 0 for base, _ in linears)
            if budget.dtype == torch.bfloat16:
                copy = Bf16Weights(linears)
            elif (
                budget.dtype == torch.float32 and fills_panels and torch.backends.mkl.is_available()
            ):
                copy = Panels(linears, width)
        made.append(copy)
        room -= copy.nbytes if copy else 0
    return made


def _is_plain_fp32(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and layer.weight.device.type == "cpu"
        and layer.weight.dtype == torch.float32
    )
