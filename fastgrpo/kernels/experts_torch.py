"""The experts' product for a few rows, in torch. `experts_triton` must give the same results."""

import itertools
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
        return FourBit(
            self.weight[expert].flatten(), self.values, self.block, self.scales[expert].flatten()
        )


def sorted_product(x: Tensor, matrices: Stacked, starts: Tensor) -> Tensor:
    """`x` is [rows, inputs]. Rows `starts[e]` to `starts[e + 1]` are multiplied by expert `e`'s transposed matrix."""

    def matrix(expert: int) -> Tensor:
        if matrices.scales is None:
            return matrices.weight[expert].float()
        out = x.new_empty(matrices.shape[1:], dtype=torch.float32)
        dequantise(matrices.four_bit(expert), out.view(-1))
        return out

    spans = itertools.pairwise(starts.tolist())
    products = [
        x[start:end].float() @ matrix(expert).T
        for expert, (start, end) in enumerate(spans)
        if start < end
    ]
    return torch.cat(products).to(x.dtype)
