"""What the kernels need to know about a GPU. On the `meta` device, a described card stands in for a real one."""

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
    """A device that is no GPU is taken for the described card, which is a T4 unless `standing_for` names another."""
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
