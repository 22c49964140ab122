"""The score of a model that ignores the question. A trained model has learned the task only if it beats that."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from fastgrpo.data.columns import Row
from fastgrpo.rewards import answer_match, reasoning_gym_score
from fastgrpo.util.text import quoted

_CANDIDATES, _MOST_ROWS = 10, 500


def best_constant_answer(
    reward: Callable[..., Any], rows: Sequence[Row]
) -> tuple[str, float] | None:
    """Tries the commonest answers of `rows`, each on all of them. None unless the reward only compares answers."""
    rows = list(rows[:_MOST_ROWS])
    answers = Counter(str(row["answer"]) for row in rows if row.get("answer") is not None)
    if reward not in (answer_match, reasoning_gym_score) or not answers:
        return None
    columns = {
        name: [row.get(name) for row in rows] for name in ("answer", "metadata", "reasoning_gym")
    }

    def score(text: str) -> float:
        values = reward(
            completions=[text] * len(rows), prompts=[row["prompt"] for row in rows], **columns
        )
        return fmean([value for value in values if value is not None] or [0.0])

    return max(
        ((text, score(text)) for text, _ in answers.most_common(_CANDIDATES)),
        key=lambda pair: pair[1],
    )


def describe(rewards: Sequence[Callable[..., Any]], rows: Sequence[Row]) -> str | None:
    if not rewards or (found := best_constant_answer(rewards[0], rows)) is None:
        return None
    return f"For comparison, always answering {quoted(found[0]):.60} gets {found[1]:.3f} from {rewards[0].__name__}."
