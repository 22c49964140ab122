"""The records that the progress bar, the live plot and the report show."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict


class Said(TypedDict):
    role: str
    text: str


class _Details(TypedDict, total=False):
    messages: list[Said]  # the whole episode, if it had tools or an environment
    errors: list[str]
    notes: dict[str, Any]  # from `log_extra`


class Answer(_Details):
    text: str  # all that the model wrote
    reward: float | None
    rewards: dict[str, float | None]  # by function


class _StepDetails(TypedDict, total=False):
    images: list[str]  # small copies of the prompt's, as data URIs
    errors: dict[str, int]  # the commonest in all of the step's episodes, with their counts


class Example(_StepDetails):
    """A group's best and worst completions. It is a line of samples.jsonl."""

    step: int
    prompt: str
    best: Answer
    worst: Answer


class Noted(TypedDict):
    """What rewards gave to `log_extra` about one completion. It is a line of notes.jsonl."""

    step: int
    prompt: str
    completion: str
    reward: float | None
    notes: dict[str, Any]


@dataclass(frozen=True)
class StepSummary:
    """The latest step, which may not be one that is logged."""

    reward: float
    length: float
    tokens_per_second: float
    example: Example


def or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
