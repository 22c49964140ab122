"""The records that the progress bar, the live plot and the report show."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict


class Said(TypedDict):
    role: str
    text: str


class _Details(TypedDict, total=False):
    messages: list[Said]  # the whole episode, if it had tools or an environment
    turns: int
    errors: list[str]
    notes: dict[str, Any]  # from `log_extra`


class Answer(_Details):
    text: str  # all that the model wrote
    reward: float | None
    rewards: dict[str, float | None]  # by function


class _Asked(TypedDict, total=False):
    answer: str  # the row's


class Completion(Answer, _Asked):
    """One completion of a held-out prompt. It is a line of a file in evaluations/."""

    row: int  # the prompt's place in the data
    prompt: str
    truncated: bool


class Miss(TypedDict):
    """A held-out prompt that the report shows."""

    trained: Completion  # its worst
    base: Completion | None  # its best


class Misses(TypedDict):
    """What the report shows of the latest evaluation."""

    step: int
    held_out: bool  # False if the prompts were trained on
    file: str  # that has every completion
    figures: str  # a table, if the history does not have them
    worst: list[Miss]
    regressions: list[Miss]  # that the base model got right, and the trained one wrong
    regression_count: int | None  # None if the base model was not scored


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
