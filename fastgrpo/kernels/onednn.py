"""bf16 products on a CPU, with the weight kept in oneDNN's own layout.

`torch.mm` rearranges the weight at each call, which for eight rows takes as long as the product.
These are the operators with which `torch.compile` avoids that.
"""

import torch
from torch import Tensor


def can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def packed(weight: Tensor) -> Tensor:
    """A bf16 weight, [outputs, inputs], in the form that is quickest for `linear` on this CPU."""
    if can_pack():
        return torch.ops.mkldnn._reorder_linear_weight(weight)
    return weight


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight from `packed`."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T
