"""What a reward function may return besides a list of numbers: failures, and named parts."""

import math
from collections.abc import Mapping
from typing import Any


class WithFailures(list[Any]):
    """Rewards in which None means that judging failed, and not that the function does not apply.

    Such a completion teaches nothing, whatever the other reward functions give it.
    """


def named_parts(result: Any) -> dict[str, Any] | None:
    """A list for each part, from a dict of lists or a list of dicts. None for plain rewards."""
    if isinstance(result, Mapping):
        return {str(name): values for name, values in result.items()}
    if not isinstance(result, list | tuple) or not any(isinstance(x, Mapping) for x in result):
        return None
    # A plain value among them, such as a 0 for an answer that cannot be read, is a part too.
    rows = [each if isinstance(each, Mapping) else {"other": each} for each in result]
    names = dict.fromkeys(name for row in rows for name, x in row.items() if x is not None)
    return {str(name): [row.get(name) for row in rows] for name in names}


def sum_of(values: list[float]) -> float:
    """NaN is left out, unless there is nothing else."""
    given = [value for value in values if not math.isnan(value)]
    return math.fsum(given) if given else math.nan


def mean_of(values: list[float]) -> float:
    return sum_of(values) / max(sum(not math.isnan(value) for value in values), 1)
