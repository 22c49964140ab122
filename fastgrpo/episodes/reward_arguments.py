"""What a reward function is called with, and what it may return.

Each call gets values that it is free to change.
"""

import copy
import functools
import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fastgrpo.episodes.types import Trajectory
from fastgrpo.rewards.results import named_parts, sum_of
from fastgrpo.rewards.wrappers import RewardFunction, Wrapper
from fastgrpo.util.copies import copied
from fastgrpo.util.replies import Reply
from fastgrpo.util.text import quoted

_LARGEST = 1e300  # Sums of larger rewards would overflow.


def arguments_for(function: RewardFunction, trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    arguments = _columns(trajectories)
    arguments["prompts"] = [copy.deepcopy(each.prompt.content) for each in trajectories]
    arguments["completions"] = [_completion(each) for each in trajectories]
    arguments["completion_ids"] = [list(each.completion_ids) for each in trajectories]
    # A column of the data that has this name keeps it.
    if "replies" not in arguments and _takes_replies(function):
        arguments["replies"] = [_replies(each) for each in trajectories]

    open_thoughts = [_open_thought(each) for each in trajectories]
    if any(open_thoughts):
        arguments["open_thoughts"] = open_thoughts
    interactions = [each.interaction for each in trajectories if each.interaction]
    if any(each.environment is not None for each in interactions):
        arguments["environments"] = [each.environment for each in interactions]
        arguments["environment_rewards"] = [each.reward for each in interactions]
    if any(each.calls is not None for each in interactions):
        arguments["agent_rewards"] = [each.reward for each in interactions]
    return arguments


def _columns(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """Every column that any of the rows has. The other rows get None for it."""
    rows = [each.prompt.columns for each in trajectories]
    columns: dict[str, Any] = {}
    for row in rows:
        for name in row:
            if name not in columns:
                columns[name] = [copied(each.get(name)) for each in rows]
    return columns


def _completion(trajectory: Trajectory) -> Any:
    if isinstance(trajectory.prompt.content, str):
        return trajectory.text
    return copied(trajectory.messages)


def _replies(trajectory: Trajectory) -> list[Reply]:
    return [reply._replace(message=copied(reply.message)) for reply in trajectory.replies]


def _open_thought(trajectory: Trajectory) -> str | None:
    if not trajectory.replies:
        return None
    return trajectory.replies[-1].opened


def _takes_replies(function: RewardFunction) -> bool:
    """False if the function would refuse the keyword, or has a value of its own for that name."""
    while isinstance(function, functools.partial | Wrapper):
        if "replies" in getattr(function, "keywords", ()):
            return False
        function = function.func
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some compiled functions have no signature.
        return False
    if "replies" in parameters:
        default = parameters["replies"].default
        return default is inspect.Parameter.empty or default is None
    return any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def rewards_and_parts(result: Any, count: int) -> tuple[list[float], dict[str, list[float]]]:
    """The reward of each completion, which is the sum of any named parts, and those parts."""
    named = named_parts(result)
    if not named:
        return _as_numbers(result, count), {}
    parts = {name: _as_numbers(values, count) for name, values in named.items()}
    return [sum_of(list(values)) for values in zip(*parts.values(), strict=True)], parts


def _as_numbers(result: Any, count: int) -> list[float]:
    """NaN stands for None. The message of a ValueError says what the function returned."""
    values = _without_arrays(result)
    if not isinstance(values, list | tuple):
        raise ValueError(f"{quoted(result):.80} for {count} completions")
    if len(values) != count:
        noun = "value" if len(values) == 1 else "values"
        raise ValueError(f"{len(values)} {noun} for {count} completions")
    return [_number(value) for value in values]


def _number(given: Any) -> float:
    value = _without_arrays(given)
    if isinstance(value, list | tuple) and len(value) == 1:
        return _number(value[0])  # A reward model's logits have the shape [N, 1].
    if value is None:
        return math.nan
    with suppress(TypeError, ValueError, OverflowError):
        if hasattr(value, "__float__"):
            number = float(value)
            if math.isnan(number) or abs(number) <= _LARGEST:
                return number
    raise ValueError(f"{quoted(given):.80} as a reward")


def _without_arrays(value: Any) -> Any:
    """An array or a tensor as Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
