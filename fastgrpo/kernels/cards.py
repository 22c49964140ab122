"""Tells the kernels which GPU they run on. On the `meta` device, where work is only counted, the GPU is simulated."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int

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
    """The shares of NVIDIA's data sheet that we assume for a card of which we know no measurement."""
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
_simulated: ContextVar[Card] = ContextVar("fastgrpo_card", default=T4)


def card_of(device: torch.device) -> Card:
    """The properties of a CUDA device. Any other device counts as a T4, unless `standing_for` names another GPU."""
    return _real_card(device) if device.type == "cuda" else _simulated.get()


@contextmanager
def standing_for(card: Card) -> Iterator[None]:
    token = _simulated.set(card)
    try:
        yield
    finally:
        _simulated.reset(token)


@functools.cache
def _real_card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)
