"""Tells the kernels which GPU they run on."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

    def multiplies_on_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether to use `tl.dot`. It has tensor cores from sm_80, and they round fp32 to TF32."""
        return self.capability >= (8, 0) and dtype != torch.float32

    @property
    def rates(self) -> "Rates":
        """A card that is not listed counts as an RTX 4090."""
        return RATES.get(self.capability, RATES[8, 9])


class Rates(NamedTuple):
    """What a GPU sustains in a second."""

    bytes: float
    flops: float  # of matrix products in half precision
    plain_flops: float  # without tensor cores


def _assumed(bandwidth: float, flops: float, plain_flops: float) -> Rates:
    """The shares of NVIDIA's data sheet that we assume where we know no measurement."""
    return Rates(0.85 * bandwidth, 0.7 * flops, 0.7 * plain_flops)


# By capability. Under its 70 W cap, a T4 sustains about 24 TFLOP/s where its data sheet has 65.
RATES = {
    (7, 0): _assumed(900e9, 125e12, 15.7e12),  # V100 SXM
    (7, 5): Rates(240e9, 24e12, 3e12),
    (8, 0): _assumed(1555e9, 312e12, 19.5e12),  # A100
    (8, 9): _assumed(1008e9, 165e12, 82.6e12),  # RTX 4090
    (9, 0): _assumed(3350e9, 989e12, 67e12),  # H100 SXM
}
T4 = Card((7, 5), 40)
# What a device that is no GPU counts as, such as the CPU under Triton's interpreter.
ASSUMED_CARD = T4


def card_of(device: torch.device) -> Card:
    return _real_card(device) if device.type == "cuda" else ASSUMED_CARD


@functools.cache
def _real_card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)
