"""Gives a reward function of TRL's trainer its own inputs, and TRL plain rewards in return."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import groupby
from typing import Any

from torch import nn

from fastgrpo.episodes.reward_arguments import rewards_and_parts
from fastgrpo.episodes.reward_calls import notice_if_slow, process_restored
from fastgrpo.rewards.results import WithFailures, mean_of, named_parts
from fastgrpo.rewards.wrappers import is_async, name_of
from fastgrpo.util.copies import copied


def with_own_arguments(function: Any) -> Any:
    if isinstance(function, nn.Module) or not callable(function):
        return function

    def plain(*args: Any, **arguments: Any) -> Any:
        with process_restored(), _named_if_slow(wrapper.__name__):
            return _for_trl(function(*args, **copied(arguments)), wrapper.__name__, arguments)

    async def awaited(*args: Any, **arguments: Any) -> Any:
        with _named_if_slow(wrapper.__name__):
            result = await function(*args, **copied(arguments))
        return _for_trl(result, wrapper.__name__, arguments)

    call: Callable[..., Any] = awaited if is_async(function) else plain
    wrapper = wraps(function, updated=())(call)
    wrapper.__name__ = name_of(function)
    return wrapper


@contextmanager
def _named_if_slow(name: str) -> Iterator[None]:
    notice = notice_if_slow(name)
    try:
        yield
    finally:
        notice.cancel()


def _for_trl(result: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    if not (isinstance(result, WithFailures) or named_parts(result)):
        return result
    rewards, parts = rewards_and_parts(result, len(arguments["prompts"]))
    if "log_metric" in arguments:
        for part, values in parts.items():
            arguments["log_metric"](f"rewards/{name}/{part}/mean", mean_of(values))
    if isinstance(result, WithFailures):
        rewards = _without_failures(rewards, arguments["prompts"])
    return [None if math.isnan(reward) else reward for reward in rewards]


def _without_failures(rewards: list[float], prompts: Sequence[Any]) -> list[float]:
    """TRL would sum a failure as 0. With its group's mean, it is neither a gain nor a loss."""
    filled = []
    for _, group in groupby(zip(prompts, rewards, strict=True), key=lambda pair: repr(pair[0])):
        own = [reward for _, reward in group]
        filled += [mean_of(own) if math.isnan(reward) else reward for reward in own]
    return filled
