"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import copy
import functools
import inspect
import itertools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from fastgrpo.kernels.out_of_memory import is_out_of_memory
from fastgrpo.rewards import InBackground
from fastgrpo.text import printable
from fastgrpo.training.types import Trajectory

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
        self.names = _distinct([_name(function) for function in functions])
        self.functions = dict(zip(self.names, functions, strict=True))

    def in_background(self, *, all_async: bool) -> list[str]:
        """The names of the functions that get each group as soon as it has been sampled."""
        inner = {name: _without_partial(function) for name, function in self.functions.items()}
        return [name for name, f in inner.items() if isinstance(f, InBackground) or (all_async and _is_async(f))]


class RewardCall:
    """One reward function on one batch. An async function goes on running, and a plain one has finished at once."""

    def __init__(
        self, rewards: Rewards, name: str, trajectories: Sequence[Trajectory], helpers: Mapping[str, Any]
    ) -> None:
        self.name, self._trajectories = name, trajectories
        self._extra: dict[str, list[Any]] = defaultdict(list)
        self._again = functools.partial(RewardCall, rewards, name, helpers=helpers)
        self.future: Future[Any] = Future()
        helpers = {**helpers, "log_extra": functools.partial(_log_extra, self._extra)}
        try:
            result = rewards.functions[name](**_arguments(trajectories) | helpers)
        except Exception as error:  # noqa: BLE001  (The future hands it on.)
            self.future.set_exception(error)
            return
        if inspect.isawaitable(result):
            self.future = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        else:
            self.future.set_result(result)

    @property
    def ran_out_of_memory(self) -> bool:
        return self.future.done() and (error := self.future.exception()) is not None and is_out_of_memory(error)

    @functools.cached_property
    def rewards(self) -> Tensor:
        """One for each trajectory, in fp64, with NaN where the function gave None. It waits for the function."""
        if error := self.future.exception():
            message = f"Reward function {self.name!r} raised {type(error).__name__}: {error}. {self._advice(error)}"
            raise RewardError(printable(message)) from error
        return torch.tensor(_numbers(self.name, self.future.result(), len(self._trajectories)), dtype=torch.float64)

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
        example = f"{trajectories[0].text!r:.2000}, for the prompt {trajectories[0].prompt.content!r:.300}"
        if len(trajectories) > 1:
            return f"No one completion makes it fail again. One of them was {example}."
        return f"Make it return a number or None for the completion {example}."


def _log_extra(columns: dict[str, list[Any]], column: str, values: Sequence[Any]) -> None:
    columns[column].extend(values)


def _arguments(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    names = dict.fromkeys(name for each in trajectories for name in each.prompt.columns)
    return {name: [each.prompt.columns.get(name) for each in trajectories] for name in names} | {
        "prompts": [copy.deepcopy(each.prompt.content) for each in trajectories],
        "completions": [
            a.text if isinstance(a.prompt.content, str) else [{"role": "assistant", "content": a.text}]
            for a in trajectories
        ],
        "completion_ids": [list(each.completion_ids) for each in trajectories],
    }


def _numbers(name: str, result: Any, count: int) -> list[float]:
    advice = "Return one number, or None, for each completion."
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardError(f"Reward function {name!r} returned {result!r:.80} for {count} completions. {advice}")
    if len(values) != count:
        noun = "value" if len(values) == 1 else "values"
        raise RewardError(f"Reward function {name!r} returned {len(values)} {noun} for {count} completions. {advice}")
    for value in values:
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            raise RewardError(f"Reward function {name!r} returned {value!r:.80} as a reward. {advice}")
    return [math.nan if value is None else float(value) for value in values]


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A notebook's own loop is busy running the cell, and a client that is bound to a loop needs it to last."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fastgrpo-rewards", daemon=True).start()
    return loop


def _without_partial(function: RewardFunction) -> RewardFunction:
    return _without_partial(function.func) if isinstance(function, functools.partial) else function


def _is_async(function: RewardFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _name(function: RewardFunction) -> str:
    if isinstance(function, functools.partial | InBackground) and not hasattr(function, "__name__"):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        distinct.append(next(n for n in numbered if n not in names + distinct) if name in distinct else name)
    return distinct
