"""The score of a model that ignores the question. A model that has learned the task beats it."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from fastgrpo.data.columns import Row
from fastgrpo.rewards import answer_match, reasoning_gym_score
from fastgrpo.util.text import quoted

_CANDIDATES = 10
_MOST_ROWS = 500


def best_constant_answer(
    reward: Callable[..., Any], rows: Sequence[Row]
) -> tuple[str, float] | None:
    """Tries the commonest answers on all rows. None unless the reward only compares answers."""
    rows = list(rows[:_MOST_ROWS])
    answers = Counter(str(row["answer"]) for row in rows if row.get("answer") is not None)
    if reward not in (answer_match, reasoning_gym_score) or not answers:
        return None
    columns = {"prompts": [row["prompt"] for row in rows]}
    for name in ("answer", "metadata", "reasoning_gym"):
        columns[name] = [row.get(name) for row in rows]

    scores = {}
    for text, _ in answers.most_common(_CANDIDATES):
        values = reward(completions=[text] * len(rows), **columns)
        judged = [value for value in values if value is not None]
        scores[text] = fmean(judged) if judged else 0.0
    best = max(scores, key=scores.__getitem__)
    return best, scores[best]


def describe(rewards: Sequence[Callable[..., Any]], rows: Sequence[Row]) -> str | None:
    found = best_constant_answer(rewards[0], rows) if rewards else None
    if found is None:
        return None
    answer, score = found
    name = rewards[0].__name__
    return f"For comparison, always answering {quoted(answer):.60} gets {score:.3f} from {name}."
