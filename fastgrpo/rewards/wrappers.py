"""Wrappers that run any reward function in the background, with a time limit, or with retries."""

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from fastgrpo.rewards.results import WithFailures
from fastgrpo.util.alarms import can_set_alarm, run_here
from fastgrpo.util.background import Worker
from fastgrpo.util.reading_code import may_calculate
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

RewardFunction = Callable[..., Any]
_FIRST_PAUSE = 0.5  # seconds before a retry. The pause doubles each time.
_LONGEST_PAUSE = 30.0


def in_background(function: RewardFunction) -> RewardFunction:
    """Lets a slow reward function judge each group as soon as it ends, while others are sampled.

    The function then gets one group at a time, and several calls may run at once. A plain function
    runs in threads.
    """
    if not callable(function):
        raise TypeError(
            f"in_background got {function!r:.80}. "
            "Pass a reward function, as in in_background(judge)."
        )
    return InBackground(function)


def with_limits(
    function: RewardFunction,
    *,
    timeout: float | None = None,
    retries: int = 2,
    max_failures: int = 5,
) -> RewardFunction:
    """Calls a reward function again if it raises or takes more than `timeout` seconds.

    If the call and its `retries` all fail, its completions teach nothing. `max_failures` such
    calls in a row stop the run.
    """
    if not callable(function) or hasattr(function, "forward"):
        raise TypeError(
            f"with_limits got a {type(function).__name__}. "
            "Pass a function, as in with_limits(judge)."
        )
    if isinstance(function, InBackground):  # The limit must be on the thread that does the work.
        return InBackground(
            with_limits(function.func, timeout=timeout, retries=retries, max_failures=max_failures)
        )
    retrying = Retrying(name_of(function), timeout, retries, max_failures, may_calculate(function))
    if is_async(function):
        return AsyncLimited(function, retrying)
    return Limited(function, retrying)


class GaveUpError(RuntimeError):
    """A reward function cannot go on. The message follows the function's name."""


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise ValueError(f"timeout={timeout!r} is not valid. Give seconds above 0, or None.")


def pause_after(failed_attempts: int) -> float:
    return min(_FIRST_PAUSE * 2 ** (failed_attempts - 1), _LONGEST_PAUSE)


@dataclass(eq=False)
class Retrying:
    """Makes a reward function's calls, and counts how many in a row have failed."""

    name: str
    timeout: float | None
    retries: int
    max_failures: int
    calculates: bool = False  # If so, only a signal in the main thread may be able to stop it.
    _in_a_row: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        check_timeout(self.timeout)
        for name, least in (("retries", 0), ("max_failures", 1)):
            value = getattr(self, name)
            if not (isinstance(value, int) and value >= least):
                raise ValueError(
                    f"{name}={value!r} is not valid. Give a whole number of at least {least}."
                )

    def call(self, function: Callable[[], Any]) -> Any:
        """The result of the first attempt that works, or None."""
        for failed_attempts in range(self.retries + 1):
            if failed_attempts:
                time.sleep(pause_after(failed_attempts))
            future = self._attempt(function)
            error = future.exception()
            if error is None:
                self._in_a_row = 0
                return future.result()
            if isinstance(error, GaveUpError):
                raise error
        self._count_failure(printable(f"{type(error).__name__}: {error}"[:500]))
        return None

    def _attempt(self, function: Callable[[], Any]) -> Future[Any]:
        if self.timeout and not (self.calculates and can_set_alarm()):
            return Worker().submit(function, self.timeout)
        return run_here(function, self.timeout)

    def _count_failure(self, cause: str) -> None:
        self._in_a_row += 1
        if self._in_a_row >= self.max_failures:
            self._in_a_row = 0
            raise GaveUpError(
                f"failed {self.max_failures} times in a row, each time after {self.retries} "
                "retries. Mend the cause, or raise its timeout or max_failures. "
                f"The last failure was {cause}"
            )
        logger.warning(
            "fastgrpo: the reward function %r failed, so those completions are left out. %s",
            self.name,
            cause,
        )


@dataclass(frozen=True)
class Wrapper:
    func: RewardFunction


class InBackground(Wrapper):
    async def __call__(self, **arguments: Any) -> Any:
        return await in_thread(functools.partial(self.func, **arguments))


@dataclass(frozen=True)
class Limited(Wrapper):
    retrying: Retrying

    def __call__(self, **arguments: Any) -> Any:
        # This imports torch, which the other rewards do not need.
        from fastgrpo.util.copies import copied

        # The latest attempt's calls of the loggers. What a failed attempt has logged is dropped.
        logs: list[Callable[[], object]] = []

        def attempt() -> Any:
            """The result is put in a list, to tell a result of None from a failure."""
            nonlocal logs
            own_logs: list[Callable[[], object]] = []
            logs = own_logs
            own_arguments = copied(arguments)
            for name in ("log_extra", "log_metric"):
                if name in arguments:
                    own_arguments[name] = _deferred(arguments[name], own_logs)
            result = self.func(**own_arguments)
            if inspect.isawaitable(result):
                return _boxed(result)
            return [result]

        outcome = self.retrying.call(attempt)
        if outcome is None:
            return WithFailures([None] * len(arguments["completions"]))
        for log in logs:
            log()
        return outcome[0]


class AsyncLimited(Limited):
    async def __call__(self, **arguments: Any) -> Any:
        return await in_thread(functools.partial(super().__call__, **arguments))


async def in_thread(function: Callable[[], Any]) -> Any:
    """Unlike `asyncio.to_thread`, it never waits for a free thread or keeps Python from exiting."""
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


def innermost(function: Any) -> Any:
    return list(_layers(function))[-1]


def runs_in_background(function: RewardFunction) -> bool:
    return any(isinstance(layer, InBackground) for layer in _layers(function))


def ranks_groups(function: RewardFunction) -> bool:
    return any(getattr(layer, "ranks_groups", False) is True for layer in _layers(function))


def is_async(function: RewardFunction) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def name_of(function: RewardFunction) -> str:
    for layer in _layers(function):
        if hasattr(layer, "__name__"):
            return layer.__name__
    return type(innermost(function)).__name__


def is_ready_made(function: RewardFunction) -> bool:
    module = getattr(innermost(function), "__module__", "")
    return str(module).startswith("fastgrpo.rewards")


def options_of(function: RewardFunction) -> set[str]:
    """A ready-made reward function's options. A column that has such a name must not set them."""
    if not is_ready_made(function):
        return set()
    return set(getattr(innermost(function), "__kwdefaults__", None) or ())
