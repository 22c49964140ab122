"""Keeps a reward function of TRL's trainer from changing the data, or other functions' inputs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from fastgrpo.episodes.reward_calls import process_restored
from fastgrpo.rewards.wrappers import is_async, name_of
from fastgrpo.util.copies import copied


def with_own_arguments(function: Any) -> Any:
    if isinstance(function, nn.Module) or not callable(function):
        return function

    def plain(*args: Any, **arguments: Any) -> Any:
        with process_restored():
            return function(*args, **copied(arguments))

    async def awaited(*args: Any, **arguments: Any) -> Any:
        return await function(*args, **copied(arguments))

    call: Callable[..., Any] = awaited if is_async(function) else plain
    wrapper = wraps(function, updated=())(call)
    wrapper.__name__ = name_of(function)
    return wrapper
