"""The experts' product for a few unsorted rows, in torch. `experts_triton` must give the same results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.layers_torch import FourBit, dequantise


class Stacked(NamedTuple):
    """One matrix for each expert. In 4 bits, a weight is its code's entry in `values` times its block's scale."""

    weight: Tensor  # [experts, outputs, inputs] or, in 4 bits, two codes in each byte with the first in the high half
    scales: Any = None  # [experts, outputs, blocks]
    values: Any = None

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, width = self.weight.shape
        return experts, outputs, width if self.scales is None else 2 * width

    @property
    def block(self) -> int:
        return self.shape[2] // self.scales.shape[2]

    def four_bit(self, expert: int) -> FourBit:
        return FourBit(self.weight[expert].flatten(), self.values, self.block, self.scales[expert].flatten())


def indexed_product(x: Tensor, matrices: Stacked, experts: Tensor) -> Tensor:
    """Each row of `x` [rows, inputs] times the transposed matrix of its entry in `experts` [rows]."""

    def matrix(expert: int) -> Tensor:
        if matrices.scales is None:
            return matrices.weight[expert].float()
        out = x.new_empty(matrices.shape[1:], dtype=torch.float32)
        dequantise(matrices.four_bit(expert), out.view(-1))
        return out

    products = [matrix(expert) @ row.float() for row, expert in zip(x, experts.tolist(), strict=True)]
    return torch.stack(products).to(x.dtype)
