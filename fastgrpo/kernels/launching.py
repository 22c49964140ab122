"""Launches a Triton kernel. On the `meta` device it reports the launch's cost to the benchmark's counter instead."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Cost(NamedTuple):
    # Lists a tensor once for each time that it is read or written. If empty, each tensor argument counts once.
    moved: Sequence[Tensor] = ()
    flops: int = 0  # of matrix products alone
    on_tensor_cores: bool = False


_DEFAULTS = {
    "enable_fp_fusion": True
}  # Triton 3.9 warns that it will stop fusing products and sums unless asked.
_listener: ContextVar[Callable[[Cost], None]] = ContextVar(
    "fastgrpo_launches", default=lambda cost: None
)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    output: Tensor,
    *args: object,
    cost: Cost | None = None,
    **options: object,
) -> None:
    """Run `kernel` on the device of `output`, a tensor that it writes. `cost` is used only on the `meta` device."""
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
