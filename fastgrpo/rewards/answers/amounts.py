"""Compares counts of things, so that "5 apples" equals 5 and does not equal "5 oranges"."""

import re
from typing import NamedTuple

from fastgrpo.rewards.answers import claims, numbers

_LABEL = r"(?: [A-Za-z][A-Za-z'-]*){0,4}"
_LEAD = r"(?:there (?:is|are|was|were)|it is|the (?:final )?(?:answer|result|total|sum) is):? "
_CONCLUSION = r"(?:so|therefore|thus|hence)\b(?:[^\d]*|.*=) "
# Words after a number that do not say what is counted.
_ASIDE = re.compile(
    r"\b(?:in|at|on|for|to|as|is|are|was|were|and|or|but|so|because|since|which|that|after|left"
    r"|remain\w*|altogether|overall|total|of them)\b.*",
    re.IGNORECASE,
)


class Amount(NamedTuple):
    number: str  # with its currency or scale, as in "$3 million"
    label: str  # the words after it


def parts(truth: str) -> Amount | None:
    """None unless the text says no more than an amount, or is worked out and concludes with one."""
    said = claims.sentences(truth) or [""]
    lead = f"(?:{_LEAD})?" if len(said) == 1 else f"(?:{_LEAD}|{_CONCLUSION})"
    last = re.sub(
        r"(?<=\d) \(([a-z]{3,}[a-z ]*)\)$", r" \1", " ".join(said[-1].split())
    )  # 4 (apples)
    found = re.fullmatch(rf"(?i:{lead})({numbers.AMOUNT})({_LABEL})\.?", last)
    return Amount(*found.groups()) if found else None


def same(truth: Amount, claim: str) -> bool:
    if not numbers.same(truth.number, claim):
        return False
    plain = re.sub(" +", " ", claims.without_markup(claim))
    given = list(re.finditer(rf"(?:{numbers.AMOUNT}|{numbers.SPELLED})({_LABEL})", plain))
    if not truth.label or not given:
        return True
    return _agree(_things(truth.label), _things(given[-1][1]))


def _things(label: str) -> list[str]:
    """The words that say what is counted, each in the singular."""
    counted = _ASIDE.sub("", label).casefold().split()
    return [re.sub(r"(?:ies|es|[sey])$", "", word) for word in counted]


def _agree(wanted: list[str], given: list[str]) -> bool:
    """A claim may leave the last words out, since the question has usually named them."""
    return given == wanted[: len(given)] or given[-len(wanted) :] == wanted
