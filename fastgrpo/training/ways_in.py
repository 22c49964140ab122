"""For a model that is almost never right: which of hints, a warm start and a teacher fits the data."""

import shlex
from collections.abc import Sequence

from fastgrpo.episodes.conversation import prompt_text
from fastgrpo.episodes.demonstrations import is_filled
from fastgrpo.episodes.types import Prompt
from fastgrpo.util.text import quoted

_NAMES = ("solution", "worked_solution", "reasoning", "rationale", "explanation", "completion")
_FEWEST_WORDS = 12  # of a text that has working in it, and not only an answer
_MOST_ROWS = 0.5


def way_in(prompts: Sequence[Prompt]) -> str:
    column = _column_of_solutions(prompts)
    if column:
        return (
            f"The column {quoted(column):.80} seems to hold worked solutions, so use hints: add "
            f"--hint-column {shlex.quote(column)}, or hint_column= in GRPOConfig."
        )
    teacher = "--teacher MODEL, or teacher= in GRPOTrainer, with a larger model of this family"
    if _share(prompts, "answer") > _MOST_ROWS:
        return (
            "The data has answers and no working. If the answers need none, use a warm start on "
            "them: add --warm-start-data with the same data, or call warm_start. If they need "
            f"reasoning, use a teacher: add {teacher}."
        )
    return f"The data has no answers to learn from, so use a teacher: add {teacher}."


def _column_of_solutions(prompts: Sequence[Prompt]) -> str | None:
    """By its name, or else by its text. The row's own answer comes last."""
    columns = [name for name in prompts[0].columns if isinstance(name, str)]
    for name in columns:
        if name.strip().casefold() in _NAMES and _share(prompts, name) > _MOST_ROWS:
            return name
    for name in sorted(columns, key=lambda name: name == "answer"):
        if sum(_has_working(prompt, name) for prompt in prompts) > _MOST_ROWS * len(prompts):
            return name
    return None


def _has_working(prompt: Prompt, column: str) -> bool:
    """A long text that the model does not see, and that ends with the answer."""
    text = prompt.columns.get(column)
    if not isinstance(text, str) or len(text.split()) < _FEWEST_WORDS:
        return False
    answer = str(prompt.columns.get("answer", "")).strip()
    ending = text[-len(answer) - 40 :]
    return bool(answer) and answer in ending and text not in prompt_text(prompt)


def _share(prompts: Sequence[Prompt], column: str) -> float:
    """Of the rows that have something under `column`."""
    return sum(is_filled(prompt.columns.get(column)) for prompt in prompts) / len(prompts)
