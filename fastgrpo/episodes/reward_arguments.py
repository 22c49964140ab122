"""What a reward function is called with, and what it may return. Each call gets values that it is free to change."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from fastgrpo.episodes.types import Trajectory
from fastgrpo.util.copies import copied
from fastgrpo.util.text import quoted

_LARGEST = 1e300  # Sums of larger rewards would overflow.


def arguments_for(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    names = dict.fromkeys(name for each in trajectories for name in each.prompt.columns)
    arguments = {
        name: [copied(each.prompt.columns.get(name)) for each in trajectories] for name in names
    } | {
        "prompts": [copy.deepcopy(each.prompt.content) for each in trajectories],
        "completions": [
            a.text if isinstance(a.prompt.content, str) else copied(a.messages)
            for a in trajectories
        ],
        "completion_ids": [list(each.completion_ids) for each in trajectories],
    }
    if any(each.open_thought for each in trajectories):
        arguments["open_thoughts"] = [each.open_thought for each in trajectories]
    interactions = [each.interaction for each in trajectories if each.interaction]
    if any(each.environment is not None for each in interactions):
        arguments["environments"] = [each.environment for each in interactions]
        arguments["environment_rewards"] = [each.reward for each in interactions]
    return arguments


def as_numbers(result: Any, count: int) -> list[float]:
    """NaN stands for None. The message of a ValueError says what the function returned."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise ValueError(f"{quoted(result):.80} for {count} completions")
    if len(values) != count:
        raise ValueError(
            f"{len(values)} {'value' if len(values) == 1 else 'values'} for {count} completions"
        )
    return list(map(_number, values))


def _number(given: Any) -> float:
    value = given.tolist() if hasattr(given, "tolist") else given
    if (
        isinstance(value, list | tuple) and len(value) == 1
    ):  # A reward model's logits have the shape [N, 1].
        return _number(value[0])
    if value is None:
        return math.nan
    try:
        if hasattr(value, "__float__") and not abs(number := float(value)) > _LARGEST:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{quoted(given):.80} as a reward")
