"""Copies of linear layers that make decoding on a CPU quicker.

MKL rearranges a weight each time that it multiplies by it, and for a few rows that takes as long as the arithmetic. A
narrow, contiguous panel of the transposed weight is read as it is. The adapter is added into the copy, which fp32 is
precise enough for, so it costs nothing at each token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastgrpo.kernels.epilogues_torch import Projected
from fastgrpo.modeling.llama import Linear
from fastgrpo.modeling.products import Budget


class Panels:
    """Multiplies one input by some linear layers, with their biases and adapters. A panel has `width` outputs."""

    def __init__(self, linears: Sequence[Linear], width: int) -> None:
        self._linears, self._width, self._outputs = linears, width, [base.out_features for base, _ in linears]
        weight = linears[0].base.weight
        self._panels = weight.new_empty(sum(self._outputs) // width, weight.shape[1], width)
        self._write(everything=True)

    def __call__(self, x: Tensor) -> list[Projected]:
        products = torch.bmm(x.expand(len(self._panels), -1, -1), self._panels)  # [panels, rows, width]
        outputs = products.transpose(0, 1).flatten(1).split_with_sizes(self._outputs, 1)
        return [
            Projected(output if base.bias is None else output.add_(base.bias))
            for output, (base, _) in zip(outputs, self._linears, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    @property
    def copied(self) -> list[Tensor]:
        return [x for base, adapter in self._linears for x in (base.weight, *adapter[:2])]

    def refresh(self) -> None:
        self._write(everything=False)

    def _write(self, *, everything: bool) -> None:
        parts = self._panels.split([outputs // self._width for outputs in self._outputs])
        for (base, adapter), panels in zip(self._linears, parts, strict=True):
            if everything or adapter or base.weight.requires_grad:
                panels.copy_(self._cut(base.weight))
            if adapter:
                a, b, scale = adapter
                panels.baddbmm_(a.T.float().expand(len(panels), -1, -1), self._cut(b.float()), alpha=scale)

    def _cut(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, self._width)).mT


def in_panels(groups: Sequence[Sequence[Linear]], budget: Budget) -> list[Panels | None]:
    """`Panels` for each group of layers that suits them, as long as there is room."""
    made: list[Panels | None] = []
    room, width = budget.room, 16 if max(budget.batch_sizes) <= 16 else 32  # the quickest with AVX2
    for linears in groups:
        suits = budget.dtype == torch.float32 and all(_suits(base, width) for base, _ in linears)
        size = sum(base.weight.nbytes for base, _ in linears) if suits else 0
        made.append(Panels(linears, width) if 0 < size <= room else None)
        room -= size
    return made


def _suits(layer: nn.Module, width: int) -> bool:
    if type(layer) is not nn.Linear or not torch.backends.mkl.is_available():
        return False
    return layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32 and layer.out_features % width == 0
