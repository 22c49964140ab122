"""The experts' product for a few rows, in torch. `experts_triton` must give the same results."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.layers_torch import FourBit, dequantise


class Stacked(NamedTuple):
    """One matrix for each expert.

    In 4 bits, a weight is its code's entry in `values` times its block's scale. Each byte then
    holds two codes, the first in the high half.
    """

    weight: Tensor  # [experts, outputs, inputs], or in 4 bits [experts, outputs, inputs / 2]
    scales: Any = None  # [experts, outputs, blocks]
    values: Any = None

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, width = self.weight.shape
        inputs = width if self.scales is None else 2 * width
        return experts, outputs, inputs

    @property
    def block(self) -> int:
        return self.shape[2] // self.scales.shape[2]

    def four_bit(self, expert: int) -> FourBit:
        packed = self.weight[expert].flatten()
        return FourBit(packed, self.values, self.block, self.scales[expert].flatten())


def sorted_product(x: Tensor, matrices: Stacked, starts: Tensor) -> Tensor:
    """Multiplies rows `starts[e]` to `starts[e + 1]` of `x` by expert `e`'s transposed matrix."""

    def matrix(expert: int) -> Tensor:
        if matrices.scales is None:
            return matrices.weight[expert].float()
        out = x.new_empty(matrices.shape[1:], dtype=torch.float32)
        dequantise(matrices.four_bit(expert), out.view(-1))
        return out

    products = []
    for expert, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start < end:
            products.append(x[start:end].float() @ matrix(expert).T)
    return torch.cat(products).to(x.dtype)
