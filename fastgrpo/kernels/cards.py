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
