"""Calls reward functions, plain and async, with the arguments that TRL gives them."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgrpo.training.types import Attempt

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

    def score(self, attempts: Sequence[Attempt], helpers: Mapping[str, Any]) -> Tensor:
        """[attempts, functions] in fp64, with NaN where a function gave None. Async functions run side by side."""
        arguments = _arguments(attempts) | dict(helpers)
        results = []
        for name, function in zip(self.names, self.functions, strict=True):
            results.append(_guarded(name, attempts, functools.partial(function, **arguments)))
        futures = {
            index: asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
            for index, result in enumerate(results)
            if inspect.isawaitable(result)
        }
        for index, future in futures.items():
            results[index] = _guarded(self.names[index], attempts, future.result)
        columns = [_numbers(name, result, len(attempts)) for name, result in zip(self.names, results, strict=True)]
        return torch.tensor(columns, dtype=torch.float64).T


def _arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    names = dict.fromkeys(name for attempt in attempts for name in attempt.prompt.columns)
    return {name: [attempt.prompt.columns.get(name) for attempt in attempts] for name in names} | {
        "prompts": [copy.deepcopy(attempt.prompt.content) for attempt in attempts],
        "completions": [
            a.text if isinstance(a.prompt.content, str) else [{"role": "assistant", "content": a.text}]
            for a in attempts
        ],
        "completion_ids": [list(attempt.completion_ids) for attempt in attempts],
    }


def _guarded(name: str, attempts: Sequence[Attempt], call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        advice = (
            "It is called with keywords, and must accept **kwargs. "
            f"The data's columns are {list(attempts[0].prompt.columns)}."
            if isinstance(error, TypeError) and "argument" in str(error)
            else f"The batch's first completion was {attempts[0].text!r:.300}."
        )
        raise RewardError(f"Reward function {name!r} raised {type(error).__name__}: {error}. {advice}") from error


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
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct
