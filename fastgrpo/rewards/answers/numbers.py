"""Compares numbers and expressions. math-verify does the mathematics, and this module notices hedges and denials."""

import logging
import re
import threading
from decimal import Decimal
from functools import partial
from typing import Any

from fastgrpo.rewards.answers import claims, words
from fastgrpo.util.background import call_forked

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
# Seconds allowed for one expression. A model can write one that never finishes, such as 9^9^9^9.
_MATH_TIMEOUT = 5
_DIGITS = re.compile(r"\d+(?:(?:[.,]|\{,\}|,?\\[!,])\d+)*")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_DENIED = re.compile(rf"(?:\bnot|n't(?: be)?|\bnor|rather than|instead of) \$?(-?{NUMBER})")
_CURRENCIES = (r"\$(?=\d)|dollars?|USD", "€|euros?|EUR", "£|GBP", "¥|yen|JPY")
_ONES = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SPELLED = (
    *_ONES,
    *(f"{tens} {ones}".removesuffix(" zero") for tens in _TENS for ones in _ONES[:10]),
)


def is_mathematics(truth: str) -> bool:
    """As mathematics, "on" and "no" would be the same product. So letters count only beside a sign of it."""
    plain = claims.without_markup(truth)
    has_signs = re.search(
        r"\\[a-zA-Z]|[=^<>]|[\w)] ?[+*] ?[\w(]|\d ?/|/ ?\d|\d - | - \d|(?:sqrt|sin|cos|tan|log|ln|exp)[( ][\dx(]",
        plain,
    )
    is_amount = re.fullmatch(
        rf"[-$€£¥]*{NUMBER}(?:[eE][-+]?\d+|[a-z]{{1,3}}| [a-z ]+| [A-Z]{{3}})\.?", plain
    )
    is_sentence = (
        re.search(r"\d", plain)
        and len(re.findall(r"\b[a-z]{2,}\b", plain)) > 1
        and len(plain.split()) > 3
    )
    return bool(has_signs or is_amount or is_sentence)


def same_as_word(truth: str, claim: str) -> bool:
    """Whether the claim has in digits what the truth spells out."""
    spelled = truth.casefold().replace("-", " ")
    return spelled in _SPELLED and same(str(_SPELLED.index(spelled)), claim)


def same(truth: str, claim: str) -> bool:
    truth, claim = _in_decimals(truth), _in_decimals(claim)
    if truth.isdecimal() and len(truth) < 3 and not re.search(r"\d", claim):
        return _spells(_SPELLED[int(truth)], claim)
    wanted, given = _currencies(truth), _currencies(claim)
    if wanted and given and not wanted & given:
        return False
    scaled = _scaled(truth)
    if _value(scaled) in map(_value, _DENIED.findall(claim)):
        return False
    claim = _without_reasons(_DENIED.sub("", claim).strip())
    has_parts = re.search(r"\bor\b|\band\b|, |[;(\[]|\\\{|\\begin", truth) or hedges(
        truth
    )  # as "x = 1 or x = 2" has
    if not has_parts and hedges(claim):
        return False
    # If the truth is a bare 5, the question may have asked for millions, so "5 million" is also read as 5.
    forms = {_scaled(claim), claim} if scaled == truth else {_scaled(claim)}
    return any(_equal(scaled, form) for form in forms)


def _spells(spelled: str, claim: str) -> bool:
    is_count = re.fullmatch(
        rf"(?:there (?:is|are) )?{spelled} [a-z]{{3,}}s\.?", claim, re.IGNORECASE
    )
    return bool(is_count) or words.same(spelled, claim)


def _without_reasons(claim: str) -> str:
    """The numbers in a reason are not the answer, as in "5 is the largest of 1, 5 and 3"."""
    if subject := re.fullmatch(rf"(-?{NUMBER}) is the [a-z ]+(?:[\d ,:]|and|or)*\.?", claim):
        return subject[1]
    return re.sub(
        rf"((?:\bis|equals|=) -?{NUMBER}),? (?:which is the|because)\b[^=\n]*$", r"\1", claim
    )


def hedges(claim: str, amount: str = rf"[-$€£]*{NUMBER}%?") -> bool:
    """Whether the text's last number is one of several that it offers, as in "4 or 5" and "It is 4. It is 5."."""
    said = claims.sentences(claims.without_markup(claim))
    if not (
        places := [index for index, sentence in enumerate(said) if re.search(amount, sentence)]
    ):
        return False
    last, earlier = said[places[-1]], [said[index] for index in places[:-1]]
    *others, final = re.finditer(amount, last)
    if others:
        between, tail = last[others[-1].end() : final.start()], last[final.end() :]
        is_offered = re.search(
            rf"\bor\b\W*(?:\w+ ){{0,3}}\W*$|{claims.GUESS}|{claims.ALTERNATIVE}", between
        )
        is_listed = re.fullmatch(r"\s*(?:[,;]|,? and|)\s*", between) and not re.search(
            r"\w+\W+\w|^/|^\\", tail
        )
        is_one_number = (between == " " and re.fullmatch(r"\d{3}", final[0])) or between == ""
        is_range = between == " and " and last[: others[-1].start()].endswith("between ")
        return (
            bool(is_offered or is_range or (is_listed and not is_one_number))
            and others[-1][0] != final[0]
        )
    if earlier and re.search(f"{claims.ALTERNATIVE}|{claims.GUESS}", last, re.IGNORECASE):
        return final[0] != re.findall(amount, earlier[-1])[-1]
    frames = [re.sub(amount, "#", each).strip(".") for each in (*earlier[-1:], last)]
    return bool(earlier) and frames[0] == frames[1] and earlier[-1].strip(".") != last.strip(".")


def _equal(truth: str, guess: str) -> bool:
    if (value := _value(truth)) is not None and value == _value(guess):
        return True
    # math-verify's own time limit uses a signal, which only the main thread may set.
    if threading.current_thread() is threading.main_thread():
        return _verified(truth, guess, _MATH_TIMEOUT)
    if not re.search(r"[\^!]|\*\*|\\[a-z]", guess):
        return _verified(truth, guess, None)
    _verified(truth, "x^2", None)  # A copy of the process need not load the parser again.
    try:
        return call_forked(partial(_verified, truth, guess, None), _MATH_TIMEOUT)
    except (TimeoutError, RuntimeError):
        return False


def _verified(truth: str, guess: str, timeout: int | None) -> bool:
    from math_verify import parse, verify

    logging.getLogger("math_verify.parser").setLevel(
        logging.ERROR
    )  # Its warnings would print the model's text raw.

    def parsed(text: str, *, bare: bool) -> Any:
        """math-verify finds LaTeX only between delimiters."""
        return parse(
            f"${text}$" if bare and not re.search(r"(?<!\\)\$", text) else text,
            parsing_timeout=timeout,
        )

    def is_expression(text: str) -> bool:
        return not re.search(
            r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|\n", re.sub(r"\\(?:text\w*|begin|end)\{[^}]*\}", "", text)
        )

    truth, guess = truth.strip().rstrip("."), guess.strip().rstrip(".")
    is_prose = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{4,}(?![(}])|€|£|¥|[A-Z]{3}", truth)
    gold = parsed(truth, bare=not is_prose) or parsed(truth, bare=bool(is_prose))
    is_formula = (
        gold
        and not getattr(gold[0], "is_Number", False)
        and not re.search(r"[a-zA-Z]{2} +[a-zA-Z]{2}", guess)
    )
    found = parsed(guess, bare=bool(is_expression(guess) or is_formula)) or parsed(
        guess, bare=False
    )
    if gold and found and getattr(gold[0], "is_Integer", False):
        result = str(found[-1]).rpartition("=")[2]  # the text that was parsed
        if len(_DIGITS.findall(result.replace("^2", "") if "\\text" in result else result)) > 1:
            return False
    # Six decimals are compared, counted from the first that is not 0.
    zeros = max(-(_value(truth) or Decimal(1)).adjusted() - 1, 0)
    return bool(verify(gold, found, float_rounding=6 + zeros, timeout_seconds=timeout))


def _value(text: str) -> Decimal | None:
    found = re.fullmatch(rf"\s*(-?{NUMBER})\.?\s*", text)
    return Decimal(found[1].replace(",", "")) if found else None


def _in_decimals(text: str) -> str:
    """math-verify would read the e of 1e-5 as Euler's number."""
    text = re.sub(r"\*\*(?=\S)([^*\n]+)\*\*(?!\w)", r"\1", text.replace("\u2212", "-"))  # bold type
    return re.sub(
        r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b", lambda found: f"{Decimal(found[0]):f}", text
    )


def _scaled(text: str) -> str:
    def expanded(found: re.Match[str]) -> str:
        return f"{Decimal(found[1].replace(',', '')).scaleb(_SCALES[found[2]]):f}"

    return re.sub(rf"({NUMBER}) ({'|'.join(_SCALES)})\b", expanded, text)


def _currencies(text: str) -> set[str]:
    return {
        each for each in _CURRENCIES if re.search(rf"(?<![a-zA-Z])(?:{each})(?![a-zA-Z])", text)
    }
