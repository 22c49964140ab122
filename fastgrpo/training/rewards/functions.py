"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import functools
import inspect
import itertools
import os
import re
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgrpo.kernels.out_of_memory import is_out_of_memory
from fastgrpo.rewards import InBackground
from fastgrpo.text import as_cause, printable, quoted
from fastgrpo.training.checkpoint.signals import Terminated
from fastgrpo.training.rewards.arguments import arguments_for, as_numbers, copied
from fastgrpo.training.types import Logged, Trajectory

RewardFunction = Callable[..., Any]


class RewardError(RuntimeError):
    """A reward function raised, or returned something other than rewards."""


class Rewards:
    def __init__(self, functions: Sequence[RewardFunction], weights: Sequence[float] | None) -> None:
        if not functions or not all(map(callable, functions)):
            raise TypeError(
                f"reward_funcs is {functions!r:.80}. Pass one or more functions, reward models or model names."
            )
        if weights is not None and len(weights) != len(functions):
            raise ValueError(
                f"reward_weights has {len(weights)} values for {len(functions)} reward functions. Give one each."
            )
        self.weights = torch.tensor([1.0] * len(functions) if weights is None else weights, dtype=torch.float64)
        self.names = _distinct([name_of(function) for function in functions])
        self.functions = dict(zip(self.names, functions, strict=True))

    def in_background(self, *, all_async: bool) -> list[str]:
        """The names of the functions that get each group as soon as it has been sampled."""
        inner = {name: _without_partial(function) for name, function in self.functions.items()}
        return [name for name, f in inner.items() if isinstance(f, InBackground) or (all_async and is_async(f))]


class RewardCall:
    """One reward function on one batch. An async function goes on running, and a plain one has finished at once."""

    def __init__(
        self,
        rewards: Rewards,
        name: str,
        trajectories: Sequence[Trajectory],
        helpers: Mapping[str, Any],
        log: Callable[[Logged], object] = lambda _: None,
    ) -> None:
        self.name, self._trajectories, self._log = name, trajectories, log
        self._extra: dict[str, list[Any]] = defaultdict(list)
        self._again = functools.partial(RewardCall, rewards, name, helpers=helpers)
        self.future: Future[Any] = Future()
        own = {"log_extra": self._log_extra, "log_metric": self._log_metric}
        call = functools.partial(rewards.functions[name], **arguments_for(trajectories) | dict(helpers) | own)
        try:
            with _failing_like_a_function(), process_restored():
                result = call()
        except Exception as error:  # noqa: BLE001  (The future hands it on.)
            self.future.set_exception(error)
            return
        if inspect.isawaitable(result):
            self.future = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        else:
            self.future.set_result(copied(result))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._extra[column].extend(map(copied, values))

    def _log_metric(self, name: str, value: float) -> None:
        self._log(Logged(self.name, str(name), float(value)))

    @property
    def ran_out_of_memory(self) -> bool:
        return self.future.done() and (error := self.future.exception()) is not None and is_out_of_memory(error)

    @functools.cached_property
    def rewards(self) -> Tensor:
        """One for each trajectory, in fp64, with NaN where the function gave None. It waits for the function."""
        if error := self.future.exception():
            message = f"Reward function {self.name!r} raised {type(error).__name__}: {error}. {self._advice(error)}"
            raise RewardError(printable(message)) from as_cause(error)
        try:
            return torch.tensor(as_numbers(self.future.result(), len(self._trajectories)), dtype=torch.float64)
        except ValueError as what:
            advice = "Return one number, or None, for each completion."
            raise RewardError(f"Reward function {self.name!r} returned {what}. {advice}") from None

    @functools.cached_property
    def notes(self) -> list[dict[str, Any]]:
        """For each trajectory, what the function gave to `log_extra`. Read it after `rewards`."""
        columns = self._extra.items()
        return [{name: x[i] for name, x in columns if i < len(x)} for i in range(len(self._trajectories))]

    def _advice(self, error: BaseException) -> str:
        """Finds the completion at fault, by calling the function again on halves of the batch."""
        trajectories = self._trajectories
        if isinstance(error, TypeError) and re.search(r"unexpected keyword argument|missing \d+ required", str(error)):
            columns = list(trajectories[0].prompt.columns)
            return f"It is called with keywords, and must accept **kwargs. The data's columns are {columns}."

        def fails(part: Sequence[Trajectory]) -> bool:
            again = self._again(part).future.exception()
            return type(again) is type(error) and str(again) == str(error)

        while (middle := len(trajectories) // 2) and (
            half := next(filter(fails, (trajectories[:middle], trajectories[middle:])), None)
        ):
            trajectories = half
        example = f"{quoted(trajectories[0].text):.2000}, for the prompt {quoted(trajectories[0].prompt.content):.300}"
        if len(trajectories) > 1:
            return f"No one completion makes it fail again. One of them was {example}."
        return f"Make it return a number or None for the completion {example}."


@contextmanager
def process_restored() -> Iterator[None]:
    """A reward that runs code may turn gradients off, or leave the folder in which `output_dir` is looked for."""
    folder = Path.cwd()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        os.chdir(folder)


@contextmanager
def _failing_like_a_function() -> Iterator[None]:
    """A reward that runs a model's code may meet `exit()`, which would end the run, or the loop of async rewards."""
    try:
        yield
    except Terminated:
        raise
    except (SystemExit, asyncio.CancelledError) as error:
        raise RuntimeError(f"it was ended by {error!r}") from error


async def _awaited(result: Awaitable[Any]) -> Any:
    with _failing_like_a_function():
        return copied(await result)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A notebook's own loop is busy running the cell, and a client that is bound to a loop needs it to last."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fastgrpo-rewards", daemon=True).start()
    return loop


def _without_partial(function: RewardFunction) -> RewardFunction:
    return _without_partial(function.func) if isinstance(function, functools.partial) else function


def is_async(function: RewardFunction) -> bool:
    function = _without_partial(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def name_of(function: RewardFunction) -> str:
    if isinstance(function, functools.partial | InBackground) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        distinct.append(next(n for n in numbered if n not in names + distinct) if name in distinct else name)
    return distinct
