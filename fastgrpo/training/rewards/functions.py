"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import copy
import functools
import inspect
import itertools
import math
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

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
        self.functions = functions
        self.weights = torch.tensor([1.0] * len(functions) if weights is None else weights, dtype=torch.float64)
        self.names = _distinct([_name(function) for function in functions])

    def score(self, trajectories: Sequence[Trajectory], helpers: Mapping[str, Any]) -> Tensor:
        """[trajectories, functions] in fp64, with NaN where a function gave None. Async functions run side by side."""
        futures = [_started(function, trajectories, helpers) for function in self.functions]
        columns = []
        for name, function, future in zip(self.names, self.functions, futures, strict=True):
            if error := future.exception():
                advice = _advice(function, trajectories, helpers, error)
                message = f"Reward function {name!r} raised {type(error).__name__}: {error}. {advice}"
                raise RewardError(printable(message)) from error
            columns.append(_numbers(name, future.result(), len(trajectories)))
        return torch.tensor(columns, dtype=torch.float64).T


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


def _started(function: RewardFunction, trajectories: Sequence[Trajectory], helpers: Mapping[str, Any]) -> Future[Any]:
    """Calls a reward function. An async one goes on running, and a plain one has finished when this returns."""
    future: Future[Any] = Future()
    try:
        result = function(**_arguments(trajectories) | dict(helpers))
    except Exception as error:  # noqa: BLE001  (The future hands it on.)
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
    future.set_result(result)
    return future


def _advice(
    function: RewardFunction, trajectories: Sequence[Trajectory], helpers: Mapping[str, Any], error: BaseException
) -> str:
    """Finds the completion at fault, by calling the function again on halves of the batch."""
    if isinstance(error, TypeError) and re.search(r"unexpected keyword argument|missing \d+ required", str(error)):
        columns = list(trajectories[0].prompt.columns)
        return f"It is called with keywords, and must accept **kwargs. The data's columns are {columns}."

    def fails(part: Sequence[Trajectory]) -> bool:
        again = _started(function, part, helpers).exception()
        return type(again) is type(error) and str(again) == str(error)

    while (middle := len(trajectories) // 2) and (
        half := next(filter(fails, (trajectories[:middle], trajectories[middle:])), None)
    ):
        trajectories = half
    example = f"{trajectories[0].text!r:.2000}, for the prompt {trajectories[0].prompt.content!r:.300}"
    if len(trajectories) > 1:
        return f"No one completion makes it fail again. One of them was {example}."
    return f"Make it return a number or None for the completion {example}."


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


def _name(function: RewardFunction) -> str:
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        distinct.append(next(n for n in numbered if n not in names + distinct) if name in distinct else name)
    return distinct
