"""Chooses the reward for data that names none, or says why it cannot."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from fastgrpo.cli.names import reward_names
from fastgrpo.data.chats import all_text
from fastgrpo.data.columns import Row
from fastgrpo.rewards import answers
from fastgrpo.rewards.answers import amounts, claims, code, numbers, structures
from fastgrpo.settings.catalog import Job
from fastgrpo.util.text import quoted

_MOST_ROWS = 500  # that are looked at, from all over the data
_FEWEST_ROWS = 3  # from which it is no chance that answers are in their prompts
_MOST_WORDS = 20  # that a model can be expected to give word for word
_OWN_REWARD = "--reward FILE.py:FUNCTION"
_INSISTING = "To compare with them all the same, give --reward answer_match."


def with_reward(job: Job, rows: Sequence[Row]) -> Job:
    """For a job that names no reward. It gets the one that suits the answers of its data."""
    if job.teacher and job.data and not (job.makes_problems or reward_names(job)):
        return _beside_a_teacher(job, rows)
    if job.data is None or reward_names(job) != ["answer_match"]:
        return job
    return replace(job, reward=[_reward_for(rows)])


def _beside_a_teacher(job: Job, rows: Sequence[Row]) -> Job:
    """A teacher needs no reward, so it teaches alone if none suits the data."""
    if not any(map(_truth, rows)):
        return job
    try:
        return replace(job, reward=[_reward_for(rows)])
    except ValueError:
        return job


def _reward_for(rows: Sequence[Row]) -> str:
    sample = [row for row in rows[:: max(len(rows) // _MOST_ROWS, 1)] if _truth(row)]

    def mostly(is_so: Callable[[Row], bool]) -> bool:
        return sum(map(is_so, sample)) > len(sample) / 2

    def refuse(is_so: Callable[[Row], bool], what: str, advice: str) -> ValueError:
        example = _truth(next(filter(is_so, sample)))
        return ValueError(
            f"The answers {what}, as {quoted(example):.80} does. {advice} {_INSISTING}"
        )

    if mostly(_is_json):
        return "json_match"
    if mostly(_is_sql):
        advice = f"Many queries are right, so judge one by running it, with {_OWN_REWARD}."
        raise refuse(_is_sql, "look like SQL", advice)
    if mostly(_is_code):
        advice = "Many programs are right, so add a column of tests and give --reward unit_tests."
        raise refuse(_is_code, "look like code", advice)
    if mostly(_is_free_text):
        advice = f"Put the final answer after ####, or judge with llm_judge or {_OWN_REWARD}."
        raise refuse(_is_free_text, "read as free text", advice)

    # In "Use 3, 5 and 7 to make 22" the answer has a fixed place. In "3 or 22?" it has none.
    for word, count in Counter(map(_word_before_answer, sample)).most_common(1):
        if word and count >= max(_FEWEST_ROWS, 0.9 * len(sample)):
            raise ValueError(
                f"Each answer stands in its own prompt, after {quoted(word):.40}, so a model would "
                f"be paid for copying it. Check its working with {_OWN_REWARD}. {_INSISTING}"
            )
    return "answer_match"


def _truth(row: Row) -> str:
    return next(iter(answers.accepted(row.get("answer"))), "")


def _is_json(row: Row) -> bool:
    return structures.has_fields(structures.in_cell(row["answer"]))


def _is_sql(row: Row) -> bool:
    return code.is_sql(_truth(row))


def _is_code(row: Row) -> bool:
    return code.is_code(_truth(row))


def _is_free_text(row: Row) -> bool:
    truth = _truth(row)
    if len(truth.split()) <= _MOST_WORDS or numbers.is_mathematics(truth):
        return False
    return amounts.parts(claims.without_markup(truth)) is None


def _word_before_answer(row: Row) -> str | None:
    """The word of the prompt that the answer follows, if it is a number and no other follows it."""
    question = all_text(row["prompt"])
    following = defaultdict(set)
    for word, number in re.findall(rf"\b([^\W\d]+)\W{{1,4}}?(-?{numbers.NUMBER})", question):
        following[word].add(number)
    return next((word for word, found in following.items() if found == {_truth(row)}), None)
