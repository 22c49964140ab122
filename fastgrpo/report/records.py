"""The records that the progress bar, the live plot and the report show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

# A trainer's log entries, each with its `step`.
History = Sequence[Mapping[str, Any]]
Points = Sequence[tuple[float, float]]


class Answer(TypedDict):
    text: str
    reward: float | None
    rewards: dict[str, float | None]  # by function


class Example(TypedDict):
    """A group's best and worst completions. Each line of samples.jsonl is one of these."""

    step: int
    prompt: str
    best: Answer
    worst: Answer


@dataclass(frozen=True)
class StepSummary:
    """The latest step, which may not be one that is logged."""

    reward: float
    length: float
    tokens_per_second: float
    example: Example


def points(history: History, name: str) -> list[tuple[float, float]]:
    found = ((entry["step"], entry.get(name)) for entry in history)
    return [(step, value) for step, value in found if isinstance(value, int | float) and math.isfinite(value)]


def or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
