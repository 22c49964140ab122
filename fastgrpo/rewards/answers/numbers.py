"""Compares numbers and expressions.

math-verify does the mathematics, and this module notices hedges and denials.
"""

import logging
import re
import threading
from decimal import Decimal
from functools import partial
from typing import Any

from fastgrpo.rewards.answers import claims, words
from fastgrpo.util.forks import call_forked

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
# Seconds allowed for one expression. A model can write one that never finishes, such as 9^9^9^9.
_MATH_TIMEOUT = 5
_DIGITS = re.compile(r"\d+(?:(?:[.,]|\{,\}|,?\\[!,])\d+)*")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# A number with its sign, currency and scale.
AMOUNT = (
    rf"[-$€£¥]*{NUMBER}(?:/\d+|[eE][-+]?\d+)?(?: (?:{'|'.join(_SCALES)})\b)?"
    r"(?: ?%|°| (?:percent|dollars?|euros?|yen|USD|EUR|GBP|JPY)\b)?"
)
_LARGEST_EXPONENT = 30  # that is written out in digits
_LONGEST_EXPRESSION = 300  # characters beyond twice the true one's. The parser is slow.
_BASE = re.compile(r"(?<=\d)_\{?(\d+)\}?")  # as in 204_5
_DENIED = re.compile(rf"(?:\bnot|n't(?: be)?|\bnor|rather than|instead of) \$?(-?{NUMBER})")
_CURRENCIES = (r"\$(?=\d)|dollars?|USD", "€|euros?|EUR", "£|GBP", "¥|yen|JPY")
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SPELLED = [*_DIGIT_NAMES, "ten", "eleven", "twelve", *_TEENS]  # from 0 to 99
_SPELLED += [f"{tens} {ones}".removesuffix(" zero") for tens in _TENS for ones in _DIGIT_NAMES]
SPELLED = rf"(?i:\b(?:{'|'.join(reversed(_SPELLED))})\b)"
_SIGN_OF_MATHEMATICS = re.compile(
    r"\\[a-zA-Z]|[=^<>]|[\w)] ?[+*] ?[\w(]|\d ?/|/ ?\d|\d - | - \d"
    r"|(?:sqrt|sin|cos|tan|log|ln|exp)[( ][\dx(]"
)
_KNOWN_WORDS = r"(?:and|or|sqrt|(?:arc)?(?:sin|cos|tan)h?|log|ln|exp|infinity)"


def is_mathematics(truth: str) -> bool:
    """Whether all of it is. Letters alone are not, or "on" and "no" would be the same product."""
    plain = claims.without_markup(truth)
    outside_text = re.sub(
        r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}", "", truth
    )
    letters = re.sub(rf"\\[a-zA-Z]+|(?<![a-zA-Z]){_KNOWN_WORDS}\b", "#", outside_text)
    if re.search(r"[a-zA-Z]{4}|[a-zA-Z]{2} +[a-zA-Z]{2}|[^\W\x00-\u03ff]", letters):
        return False
    if _SIGN_OF_MATHEMATICS.search(plain) or re.fullmatch(rf"-?{NUMBER}[a-z]{{1,3}}", plain):
        return True
    return not re.search(r"[^\W\d_]{2}", re.sub(r"(?<=\d),? (?:and|or) ", ",", plain))


def same_as_word(truth: str, claim: str) -> bool:
    """Whether the claim has in digits what the truth spells out."""
    spelled = truth.casefold().replace("-", " ")
    return spelled in _SPELLED and same(str(_SPELLED.index(spelled)), claim)


def same(truth: str, claim: str) -> bool:
    truth = _with_both_signs(_in_decimals(truth))
    claim = _with_both_signs(_in_decimals(claim))
    if _compact(truth) == _compact(claim):
        return True
    if _BASE.findall(claim) not in ([], _BASE.findall(truth)):
        return False
    truth = _BASE.sub("", truth)
    claim = _BASE.sub("", claim)
    if truth.isdecimal() and len(truth) < 3 and not re.search(r"\d", claim):
        return _spells(_SPELLED[int(truth)], claim)
    wanted = _currencies(truth)
    given = _currencies(claim)
    if wanted and given and not wanted & given:
        return False
    scaled = _scaled(truth)
    if _value(scaled) in map(_value, _DENIED.findall(claim)):
        return False
    claim = _without_reasons(_DENIED.sub("", claim).strip())
    # A true answer with several parts, such as "x = 1 or x = 2", looks like a hedge itself.
    has_parts = re.search(r"\bor\b|\band\b|, |[;(\[]|\\\{|\\begin", truth) or hedges(truth)
    if not has_parts and hedges(claim):
        return False
    if has_parts:
        truth = _as_a_list(truth)
        scaled = _as_a_list(scaled)
        claim = _as_a_list(claim)
    forms = {_scaled(claim)}
    if scaled == truth:  # The question may have asked for millions, so "5 million" also equals 5.
        forms.add(claim)
    return any(_equal(scaled, form) for form in forms)


def _spells(spelled: str, claim: str) -> bool:
    is_count = re.fullmatch(
        rf"(?:there (?:is|are) )?{spelled} [a-z]{{3,}}s\.?", claim, re.IGNORECASE
    )
    return bool(is_count) or words.same(spelled, claim)


def _without_reasons(claim: str) -> str:
    """The numbers in a reason are not the answer, as in "5 is the largest of 1, 5 and 3"."""
    subject = re.fullmatch(rf"(-?{NUMBER}) is the [a-z ]+(?:[\d ,:]|and|or)*\.?", claim)
    if subject:
        return subject[1]
    return re.sub(
        rf"((?:\bis|equals|=) -?{NUMBER}),? (?:which is the|because)\b[^=\n]*$", r"\1", claim
    )


def hedges(claim: str, amount: str = rf"[-$€£]*{NUMBER}%?") -> bool:
    """Whether the last number is one of several on offer, as in "4 or 5" or "It is 4. It is 5"."""
    said = claims.sentences(claims.without_markup(claim))
    with_amounts = [sentence for sentence in said if re.search(amount, sentence)]
    if not with_amounts:
        return False
    last = with_amounts[-1]
    *others, final = re.finditer(amount, last)
    if others:
        return _are_alternatives(last, others[-1], final)
    if len(with_amounts) == 1:
        return False

    previous = with_amounts[-2]
    if re.search(f"{claims.ALTERNATIVE}|{claims.GUESS}", last, re.IGNORECASE):
        return final[0] != re.findall(amount, previous)[-1]
    if previous.strip(".") == last.strip("."):
        return False
    # Two sentences that differ only in their numbers offer both.
    return re.sub(amount, "#", previous).strip(".") == re.sub(amount, "#", last).strip(".")


def _are_alternatives(sentence: str, first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether a sentence offers both of its last two amounts."""
    if first[0] == second[0]:
        return False
    between = sentence[first.end() : second.start()]
    if re.search(rf"\bor\b\W*(?:\w+ ){{0,3}}\W*$|{claims.GUESS}|{claims.ALTERNATIVE}", between):
        return True
    if between == " and " and sentence[: first.start()].endswith("between "):
        return True
    is_listed = re.fullmatch(r"\s*(?:[,;]|,? and|)\s*", between)
    goes_on = re.search(r"\w+\W+\w|^/|^\\", sentence[second.end() :])
    return bool(is_listed and between and not goes_on)


def _equal(truth: str, guess: str) -> bool:
    value = _value(truth)
    if value is not None and value == _value(guess):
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
    from math_verify import verify

    truth = truth.strip().rstrip(".")
    guess = guess.strip().rstrip(".")
    if re.fullmatch(AMOUNT, truth) and not re.fullmatch(r"[-\d.,/%]+", truth):
        gold = _parsed(truth, timeout, as_latex=False)
    else:
        gold = _parsed_whole(truth, timeout)

    wants_formula = bool(gold) and not getattr(gold[0], "is_Number", False)
    has_words = re.search(r"[a-zA-Z]{2} +[a-zA-Z]{2}", guess)
    as_latex = _is_expression(guess) or (wants_formula and not has_words)
    is_short = len(guess) < _LONGEST_EXPRESSION + 2 * len(truth)
    found = _parsed(guess, timeout, as_latex=bool(as_latex and is_short))
    if not found:
        found = _parsed(guess, timeout, as_latex=False)

    wants_integer = gold and getattr(gold[0], "is_Integer", False)
    if wants_integer and found and not _is_worked_out(str(found[-1])):  # the text that was parsed
        return False
    # Six decimals are compared, counted from the first that is not 0.
    exponent = (_value(truth) or Decimal(1)).adjusted()
    zeros = max(-exponent - 1, 0)
    is_equal = verify(gold, found, float_rounding=6 + zeros, timeout_seconds=timeout)
    return is_equal and not _differ_in_size(gold[0], found[0])


def _differ_in_size(truth: Any, guess: Any) -> bool:
    """math-verify takes any difference under 1e-15 for 0, and rounds 1e-7 to 0 beside a decimal."""
    import sympy

    if not (isinstance(truth, sympy.Basic) and isinstance(guess, sympy.Basic)):
        return False
    if isinstance(truth, sympy.Eq):
        return _differ_in_size(truth.rhs, guess)
    if isinstance(guess, sympy.Eq):
        return _differ_in_size(truth, guess.rhs)
    if isinstance(truth, sympy.Tuple | sympy.Interval | sympy.FiniteSet):
        given = [part for part in guess.args if isinstance(part, sympy.Expr)]
        return bool(given) and any(all(_differ_in_size(a, b) for b in given) for a in truth.args)
    is_percentage = truth.has(sympy.UnevaluatedExpr) or guess.has(sympy.UnevaluatedExpr)
    if is_percentage or not (truth.is_number and guess.is_number):
        return False
    is_rounded = truth.has(sympy.Float) or guess.has(sympy.Float)
    size = abs(truth.evalf(60))
    gap = abs(truth.evalf(60) - guess.evalf(60))
    if not (gap.is_Number and gap.is_finite and size > 0):
        return False
    return bool(gap > size * (1e-3 if is_rounded else 1e-50))


def _parsed_whole(truth: str, timeout: int | None) -> Any:
    """Where it cannot read an expression, math-verify would otherwise take a number from it."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify.parser").setLevel(logging.ERROR)
    latex = re.sub(r"(?<!\\)\$|\\[()\[\]]", "", truth.replace("\\\\", "\\\\ ")).replace("\n", " ")
    return parse(f"${latex}$", [LatexExtractionConfig()], "first_match", "first_match", timeout)


def _parsed(text: str, timeout: int | None, *, as_latex: bool) -> Any:
    from math_verify import parse

    # Its warnings would print the model's text raw.
    logging.getLogger("math_verify.parser").setLevel(logging.ERROR)
    if as_latex and not re.search(r"(?<!\\)\$", text):
        text = f"${text}$"  # math-verify finds LaTeX only between delimiters.
    return parse(text, parsing_timeout=timeout)


def _is_expression(text: str) -> bool:
    """Whether the text is one line, with no words outside LaTeX's commands."""
    text = re.sub(r"\\(?:text\w*|begin|end)\{[^}]*\}", "", text)
    return not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|\n", text)


def _is_worked_out(expression: str) -> bool:
    """Whether its result is a single number, and not a sum such as 59 + 63."""
    result = expression.rpartition("=")[2]
    if "\\text" in result:
        result = result.replace("^2", "")  # It squares a unit.
    return len(_DIGITS.findall(result)) <= 1


def _value(text: str) -> Decimal | None:
    found = re.fullmatch(rf"\s*(-?{NUMBER})\.?\s*", text)
    if not found:
        return None
    return Decimal(found[1].replace(",", ""))


def _in_decimals(text: str) -> str:
    """math-verify would read the e of 1e-5 as Euler's number, and 1 000 as two numbers."""

    def written_out(found: re.Match[str]) -> str:
        if abs(int(found[2])) > _LARGEST_EXPONENT:
            return rf"({found[1]} \times 10^{{{int(found[2])}}})"
        return f"{Decimal(found[0]):f}"

    text = text.replace("\u2212", "-")
    text = re.sub(r"\*\*(?=\S)([^*\n]+)\*\*(?!\w)", r"\1", text)  # bold type
    text = re.sub(
        r"(?<![\w.,])(?<!\d )\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3})+(?!\d| \d)",
        lambda found: "".join(found[0].split()),
        text,
    )
    return re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})\b", written_out, text)


def _with_both_signs(text: str) -> str:
    """`1 \\pm 2` becomes `1 + 2, 1 - 2`."""
    parts = re.split(r"\\pm(?![a-z])|±|\+/-", text.strip("$ "))
    if len(parts) != 2 or not _is_expression(text) or "," in text:
        return text
    before, after = parts
    plus = "" if re.search(r"(?:^|[={(])\s*$", before) else "+"
    return f"{before}{plus}{after}, {before}-{after}"


def _as_a_list(text: str) -> str:
    """For example, "6 and 8" becomes "6, 8", and a sentence stays as it is."""
    listed = re.sub(r",?(?: +(?:and|or) +| *\\text\{ *(?:and|or) *\} *)", ", ", text)
    return listed if _is_expression(listed) else text


def _compact(text: str) -> str:
    """Without the spaces and delimiters that mean nothing in LaTeX."""
    text = re.sub(r"\\(?:left|right)(?![a-z])", "", claims.unwrapped(text))
    return re.sub(r"(?<![\d,\s])\s+|\s+(?![\d\s])", "", text)


def _scaled(text: str) -> str:
    def expanded(found: re.Match[str]) -> str:
        number = Decimal(found[1].replace(",", ""))
        return f"{number.scaleb(_SCALES[found[2]]):f}"

    return re.sub(rf"({NUMBER}) ({'|'.join(_SCALES)})\b", expanded, text)


def _currencies(text: str) -> set[str]:
    return {
        each for each in _CURRENCIES if re.search(rf"(?<![a-zA-Z])(?:{each})(?![a-zA-Z])", text)
    }
