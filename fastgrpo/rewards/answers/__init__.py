"""`answer_match`.

The true answer's form decides how to compare: as JSON, code, a date, a quantity, a count,
mathematics or words. All of it is compared, and never just a number that it holds.
"""

import datetime
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from fastgrpo.data.chats import all_text, from_cell
from fastgrpo.rewards.answers import (
    amounts,
    claims,
    code,
    dates,
    numbers,
    quantities,
    structures,
    words,
)
from fastgrpo.rewards.texts import last_replies

_LONGEST = 4000  # Only this many characters at the end of a claim are searched.


def answer_match(
    completions: Sequence[Any], answer: Sequence[Any], **keywords: Any
) -> list[float | None]:
    """1 if the completion's final answer equals the `answer` column, else 0.

    The column holds a number, an expression, words, a choice's letter, a date, a quantity, JSON
    or a list of accepted answers. Where it is empty, the reward is None. 1/2 equals 0.5, and "The
    capital is Paris." equals "Paris". A thought does not count, and an answer that hedges, such as
    "4 or 5", gets 0. An integer must be worked out: `59 + 63` does not match 122, or a model would
    learn to repeat the question.
    """
    prompts = keywords.get("prompts") or [""] * len(completions)
    replies = last_replies(completions, keywords)
    rewards: list[float | None] = []
    for reply, cell, prompt in zip(replies, answer, prompts, strict=True):
        structure = structures.in_cell(cell)
        truths = accepted(cell)
        if structures.has_fields(structure):
            rewards.append(float(structures.equal(structure, structures.in_reply(reply))))
        elif truths and structure and _is_verbatim(str(cell), reply.answer):
            rewards.append(1.0)  # The whole list may be the answer.
        elif truths:
            rewards.append(float(_is_right(truths, reply.answer, all_text(prompt))))
        else:
            rewards.append(None)
    return rewards


def _is_right(truths: Sequence[str], text: str, question: str) -> bool:
    def is_accepted(claim: str) -> bool:
        return any(_same(truth, claim, question) for truth in truths)

    def matches(claim: str) -> bool:
        """Two or three forms of one answer, as in "1/2 or 0.5", are no hedge."""
        claim = claim[-_LONGEST:]
        if is_accepted(claim):
            return True
        forms = re.split(r"\bor\b", claim, maxsplit=3)
        return 1 < len(forms) < 4 and all(map(is_accepted, forms))

    if any(_is_verbatim(truth, text) for truth in truths):
        return True
    return any(all(map(matches, reading)) for reading in claims.readings(text))


def _is_verbatim(truth: str, claim: str) -> bool:
    """Any answer matches itself, bare or marked, though no rule may be able to read it."""
    if code.is_code(truth):
        return code.same(truth, claims.unwrapped(claim))
    return claims.unwrapped(truth).split() == claims.unwrapped(claim).split()


def _same(truth: str, claim: str, question: str) -> bool:
    if _is_verbatim(truth, claim):
        return True
    if code.is_code(truth):
        return False
    plain_truth = claims.without_markup(truth)
    plain_claim = claims.without_markup(claim)
    if words.is_choice(plain_truth):
        return words.same_choice(plain_truth, plain_claim)
    if dates.is_date(plain_truth):
        return dates.same(plain_truth, plain_claim)
    quantity = quantities.parts(plain_truth)
    if quantity:
        verdict = quantities.same(quantity, plain_claim)
        if verdict is not None:
            return verdict
        return numbers.same(quantity.number, claim) or numbers.same(truth, claim)
    amount = amounts.parts(plain_truth)
    if amount and not words.is_label(plain_truth):
        return amounts.same(amount, claim)
    if numbers.is_mathematics(truth) and not words.is_label(plain_truth):
        return numbers.same(truth, claim)
    if words.are_words(plain_truth):
        is_same = words.same(plain_truth, plain_claim, question)
        return is_same or numbers.same_as_word(plain_truth, claim)
    return False


def accepted(cell: Any) -> list[str]:
    """The answers in one cell of the data. A worked solution counts by its final answer."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        # A CSV holds a list as text. It must be a list of strings, since [1, 2] is an interval.
        listed = from_cell(cell)
        if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            cell = listed
    if isinstance(cell, list | tuple | set):
        return [truth for each in cell for truth in accepted(each)]
    if is_empty(cell):
        return []
    if isinstance(cell, float) and math.isfinite(cell):
        cell = f"{Decimal(repr(cell)).normalize():f}"  # Python would write 0.00001 as 1e-05.
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        cell = cell.date()
    return [claims.final_answer(str(cell))]


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")  # pandas' NA and NaT
