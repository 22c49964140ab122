"""Launches a Triton kernel, or on the `meta` device tells whoever is counting what the launch would cost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Cost(NamedTuple):
    # A tensor stands here once for each time that it is read or written. By default each argument does, once.
    moved: Sequence[Tensor] = ()
    flops: int = 0  # of matrix products alone
    on_tensor_cores: bool = False


_DEFAULTS = {"enable_fp_fusion": True}  # Triton 3.9 warns that it will stop fusing products and sums unless asked.
_listener: ContextVar[Callable[[Cost], None]] = ContextVar("fastgrpo_launches", default=lambda cost: None)


def launch(
    kernel: Any, grid: tuple[int, ...], output: Tensor, *args: object, cost: Cost | None = None, **options: object
) -> None:
    """`output` is a tensor that the kernel writes. `cost` is used only for counting."""
    if output.is_meta:
        cost, arguments = cost or Cost(), {id(x): x for x in args if isinstance(x, Tensor)}
        _listener.get()(cost._replace(moved=cost.moved or list(arguments.values())))
    elif all(grid):
        with torch.cuda.device_of(output):
            kernel[grid](*args, **_DEFAULTS | options)


@contextmanager
def launches_told_to(listener: Callable[[Cost], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
