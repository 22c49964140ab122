"""`answer_match`. The true answer's form decides how to compare: as a date, a quantity, words or mathematics."""

import datetime
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from fastgrpo.data.chats import from_cell
from fastgrpo.rewards.answers import claims, dates, numbers, quantities, words
from fastgrpo.rewards.texts import answers_of, text_of

_LONGEST = 4000  # characters at the end of an answer that are searched, if it marks no final answer


def answer_match(
    completions: Sequence[Any], answer: Sequence[Any], **keywords: Any
) -> list[float | None]:
    """1 if the completion's final answer equals the `answer` column, else 0. None where that column is empty.

    The column holds a number, an expression, words, the letter of a choice, a date, a quantity, or a list of accepted
    answers. 1/2 equals 0.5, and "The capital is Paris." equals "Paris". A thought does not count, and an answer that
    hedges, such as "4 or 5", gets 0. An integer must be worked out: `59 + 63` does not match 122, or a model would
    learn to repeat the question.
    """
    prompts = keywords.get("prompts") or [""] * len(completions)
    return [
        float(_is_right(truths, text, _question(prompt))) if (truths := _accepted(cell)) else None
        for text, cell, prompt in zip(
            answers_of(completions, keywords), answer, prompts, strict=True
        )
    ]


def _is_right(truths: Sequence[str], text: str, question: str) -> bool:
    def matches(claim: str) -> bool:
        """Two forms of one answer, as in "1/2 or 0.5", are no hedge."""
        claim = claim[-_LONGEST:]
        if any(_same(truth, claim, question) for truth in truths):
            return True
        forms = re.split(r"\bor\b", claim, maxsplit=3)
        return 1 < len(forms) < 4 and all(
            any(_same(truth, form, question) for truth in truths) for form in forms
        )

    is_exact = any(truth.casefold().rstrip(".") == text.casefold().rstrip(".") for truth in truths)
    return is_exact or any(all(map(matches, reading)) for reading in claims.readings(text))


def _same(truth: str, claim: str, question: str) -> bool:
    if truth.casefold().rstrip(".") == claim.strip().casefold().rstrip(
        "."
    ) and not quantities.parts(truth):
        return True
    plain_truth, plain = claims.without_markup(truth), claims.without_markup(claim)
    if words.is_choice(plain_truth):
        return words.same_choice(plain_truth, plain)
    if dates.is_date(plain_truth):
        return dates.same(plain_truth, plain)
    if quantity := quantities.parts(plain_truth):
        verdict = quantities.same(quantity, plain)
        return (
            verdict
            if verdict is not None
            else numbers.same(quantity.number, claim) or numbers.same(truth, claim)
        )
    if words.are_words(plain_truth) and not numbers.is_mathematics(truth):
        return words.same(plain_truth, plain, question) or numbers.same_as_word(plain_truth, claim)
    return numbers.same(truth, claim)


def _accepted(cell: Any) -> list[str]:
    """The answers in one cell of the data, as text. A worked solution counts by its final answer."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and cell.lstrip().startswith(
        "["
    ):  # A CSV holds a list as text. [1, 2] is an interval.
        listed = from_cell(cell)
        cell = (
            listed
            if isinstance(listed, list) and all(isinstance(each, str) for each in listed)
            else cell
        )
    if isinstance(cell, list | tuple | set):
        return [truth for each in cell for truth in _accepted(each)]
    if (
        cell is None
        or (isinstance(cell, float) and math.isnan(cell))
        or type(cell).__name__ in ("NAType", "NaTType")
    ):
        return []
    if isinstance(cell, float) and math.isfinite(cell):
        cell = f"{Decimal(repr(cell)).normalize():f}"  # Python would write 0.00001 as 1e-05.
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return [truth] if (truth := claims.final_answer(str(cell))) else []


def _question(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else " ".join(map(text_of, prompt))
