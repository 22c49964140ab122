"""`reasoning_gym_score`: judges the rows of a reasoning-gym task by that task's own scorer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastgrpo.data import reasoning_gym as tasks
from fastgrpo.rewards.answers import claims
from fastgrpo.rewards.texts import answers_of
from fastgrpo.util.forks import call_forked

_SECONDS = 5


def reasoning_gym_score(
    completions: Sequence[Any],
    reasoning_gym: Sequence[str],
    answer: Sequence[Any],
    metadata: Sequence[Any],
    **keywords: Any,
) -> list[float]:
    """The task's score, from 0 to 1.

    It is for the text in the last `<answer>` tags or box, or else for the whole answer.
    """
    prompts = keywords.get("prompts") or [""] * len(completions)
    texts = answers_of(completions, keywords)
    scorers = []
    for text, source, prompt, truth, data in zip(
        texts, reasoning_gym, prompts, answer, metadata, strict=True
    ):
        question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        entry = {"question": question, "answer": truth, "metadata": data}
        scorers.append(partial(tasks.task(source).score_answer, _bare(text), entry))

    # Some scorers evaluate the model's text, which may fail or never finish. If one does, each is
    # run alone, and that answer gets 0.
    scores = _forked(lambda: [float(score()) for score in scorers])
    if scores:
        return scores
    return [float(_forked(score) or 0) for score in scorers]


def _bare(text: str) -> str:
    """Mazes and grids are drawn with #, so `####` marks no answer here."""
    return claims.final_answer(text.replace("#", "\0")).replace("\0", "#")


def _forked(function: Callable[[], Any]) -> Any:
    try:
        return call_forked(function, _SECONDS)
    except (TimeoutError, RuntimeError):
        return None
