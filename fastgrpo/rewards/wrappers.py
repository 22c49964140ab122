"""Wrappers that change how any reward function is run: in the background, with a time limit, or again if it fails."""

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from fastgrpo.util.background import Worker, run_into
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

RewardFunction = Callable[..., Any]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry. The pause doubles each time.


def in_background(function: RewardFunction) -> RewardFunction:
    """Lets a slow reward function judge each group as soon as it ends, while the other groups are still sampled.

    The function then gets one group at a time, and several calls may run at once. A plain function runs in threads.
    """
    if not callable(function):
        raise TypeError(
            f"in_background got {function!r:.80}. Pass a reward function, as in in_background(judge)."
        )
    return InBackground(function)


def with_limits(
    function: RewardFunction,
    *,
    timeout: float | None = None,
    retries: int = 2,
    max_failures: int = 5,
) -> RewardFunction:
    """Calls a reward function again, up to `retries` times, if it raises or takes more than `timeout` seconds.

    If every attempt fails, the call's completions get None. `max_failures` such calls in a row stop the run.
    """
    if not callable(function) or hasattr(function, "forward"):
        raise TypeError(
            f"with_limits got a {type(function).__name__}. Pass a function, as in with_limits(judge)."
        )
    if isinstance(function, InBackground):  # The limit must be on the thread that does the work.
        return InBackground(
            with_limits(function.func, timeout=timeout, retries=retries, max_failures=max_failures)
        )
    policy = Retrying(name_of(function), timeout, retries, max_failures)
    return (AsyncLimited if is_async(function) else Limited)(function, policy)


class GaveUpError(RuntimeError):
    """A reward function cannot go on. The message follows the function's name."""


@dataclass(eq=False)
class Retrying:
    name: str
    timeout: float | None
    retries: int
    max_failures: int
    _in_a_row: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9
        ):
            raise ValueError(
                f"timeout={self.timeout!r} is not valid. Give seconds above 0, or None."
            )
        for name, least in (("retries", 0), ("max_failures", 1)):
            if not (isinstance(value := getattr(self, name), int) and value >= least):
                raise ValueError(
                    f"{name}={value!r} is not valid. Give a whole number of at least {least}."
                )

    def call(self, function: Callable[[], Any]) -> Any:
        """The result of the first attempt that works, or None."""
        for number in range(self.retries + 1):
            future = (
                Worker().submit(function, self.timeout)
                if self.timeout
                else run_into(Future(), function)
            )
            if (error := future.exception()) is None:
                self._in_a_row = 0
                return future.result()
            if isinstance(error, GaveUpError):
                raise error
            if number < self.retries:
                time.sleep(
                    min(
                        max(_FIRST_PAUSE * 2**number, getattr(error, "wait_seconds", 0)),
                        _LONGEST_PAUSE,
                    )
                )
        self._in_a_row += 1
        cause = printable(f"{type(error).__name__}: {error}"[:500])
        if self._in_a_row >= self.max_failures:
            self._in_a_row = 0
            raise GaveUpError(
                f"failed {self.max_failures} times in a row, each time after {self.retries} retries. Mend the cause, "
                f"or raise its timeout or max_failures. The last failure was {cause}"
            )
        logger.warning(
            "fastgrpo: the reward function %r failed, so it gives None this time. %s",
            self.name,
            cause,
        )
        return None


@dataclass(frozen=True)
class Wrapper:
    func: RewardFunction


class InBackground(Wrapper):
    async def __call__(self, **arguments: Any) -> Any:
        return await in_thread(functools.partial(self.func, **arguments))


@dataclass(frozen=True)
class Limited(Wrapper):
    policy: Retrying

    def __call__(self, **arguments: Any) -> Any:
        from fastgrpo.util.copies import (
            copied,  # It imports torch, which the other rewards do not need.
        )

        logs: list[
            Callable[[], object]
        ] = []  # of the latest attempt. What a failed one has logged is dropped.

        def attempt() -> Any:
            nonlocal logs
            logs = own = list[Callable[[], object]]()
            loggers = {
                name: _deferred(arguments[name], own)
                for name in ("log_extra", "log_metric")
                if name in arguments
            }
            result = self.func(**copied(arguments) | loggers)
            return _boxed(result) if inspect.isawaitable(result) else [result]

        if (outcome := self.policy.call(attempt)) is None:
            return [None] * len(arguments["completions"])
        for log in logs:
            log()
        return outcome[0]


class AsyncLimited(Limited):
    async def __call__(self, **arguments: Any) -> Any:
        return await in_thread(functools.partial(super().__call__, **arguments))


async def in_thread(function: Callable[[], Any]) -> Any:
    """Unlike `asyncio.to_thread`, it never waits for a free thread, and Python can exit while it hangs."""
    return await asyncio.wrap_future(Worker().submit(function))


async def _boxed(result: Any) -> list[Any]:
    return [await result]


def _deferred(
    function: Callable[..., object], calls: list[Callable[[], object]]
) -> Callable[..., None]:
    return lambda *args, **kwargs: calls.append(functools.partial(function, *args, **kwargs))


def _layers(function: Any) -> Iterator[Any]:
    """The function, and those that it wraps."""
    yield function
    if isinstance(function, functools.partial | Wrapper):
        yield from _layers(function.func)


def runs_in_background(function: RewardFunction) -> bool:
    return any(isinstance(layer, InBackground) for layer in _layers(function))


def ranks_groups(function: RewardFunction) -> bool:
    return any(getattr(layer, "ranks_groups", False) is True for layer in _layers(function))


def is_async(function: RewardFunction) -> bool:
    function = next(
        layer for layer in _layers(function) if not isinstance(layer, functools.partial)
    )
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def name_of(function: RewardFunction) -> str:
    *_, innermost = layers = list(_layers(function))
    return next(
        (layer.__name__ for layer in layers if hasattr(layer, "__name__")), type(innermost).__name__
    )


def is_ready_made(function: RewardFunction) -> bool:
    *_, innermost = _layers(function)
    return str(getattr(innermost, "__module__", "")).startswith("fastgrpo.rewards")


def options_of(function: RewardFunction) -> set[str]:
    """The options of a ready-made reward function. A column of the data that has such a name must not set them."""
    *_, innermost = _layers(function)
    return (
        set(getattr(innermost, "__kwdefaults__", None) or ()) if is_ready_made(function) else set()
    )
