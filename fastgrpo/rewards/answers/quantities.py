"""Compares quantities, so that 5 km equals 5,000 metres and does not equal 5 m. Pint knows the units."""

import functools
import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from fastgrpo.rewards.answers import numbers

_AMOUNT = rf"-?{numbers.NUMBER}(?:/[1-9]\d*|[eE][-+]?\d{{1,2}})?"
_WORD = r"(?:[^\W\d_]|[°²³])+(?:\^-?\d)?"
_QUANTITY = re.compile(rf"(?<![\w.^/])({_AMOUNT})( ?)({_WORD}(?:[/ ·]{_WORD}){{0,3}})")
_SINGLE_LETTERS = (
    "m",
    "s",
    "g",
    "h",
    "L",
    "l",
    "K",
    "N",
    "J",
    "W",
    "V",
    "A",
)  # Others are taken for variables.
# Pint knows these as units, but after a number they are nearly always something else.
_ORDINARY_WORDS = {
    "a",
    "am",
    "pm",
    "as",
    "at",
    "are",
    "in",
    "pi",
    "e",
    "us",
    "nd",
    "rd",
    "th",
    "st",
    "percent",
}
_SPELLINGS = {
    "degrees Celsius": "degC",
    "degrees Fahrenheit": "degF",
    "degrees C": "degC",
    "degrees F": "degF",
}


class Quantity(NamedTuple):
    number: str
    unit: Any


def parts(truth: str) -> Quantity | None:
    """None unless the text is one number and a unit."""
    found = _QUANTITY.fullmatch(truth.rstrip("."))
    if not found or (
        not found[2] and re.fullmatch(r"[a-z]{2,3}", found[3]) and found[3][0] in "abxyz"
    ):
        return None  # 2ab is a product.
    unit = _unit("inch" if found[3] == "in" else found[3])
    return None if unit is None else Quantity(found[1], unit)


def same(truth: Quantity, claim: str) -> bool | None:
    """None if the claim's last number has no unit. The question has then usually named one."""
    claim = claim.replace("\u2212", "-")
    *_, last = re.finditer(rf"^|(?<![\w.^/]){_AMOUNT}", claim)
    if not (found := _QUANTITY.match(claim, last.start())):
        return None
    words = found[3].split(" ")
    units = (_unit(" ".join(words[:count])) for count in range(len(words), 0, -1))
    if (unit := next((each for each in units if each is not None), None)) is None:
        return None
    if not unit.is_compatible_with(truth.unit) or numbers.hedges(re.sub(r"\^-?\d", "", claim)):
        return False
    if re.search(r"(?:\bnot|n't|\d ?[-+*x]) $", claim[: found.start()]):
        return False
    converted = _registry().Quantity(_float(found[1]), unit).to(truth.unit).magnitude
    return math.isclose(
        converted, _float(truth.number), rel_tol=1e-6, abs_tol=1e-9 * (not _float(truth.number))
    )


def _float(number: str) -> float:
    return float(Fraction(number.replace(",", "")[:300]))


@functools.lru_cache(1024)
def _unit(text: str) -> Any:
    text = _SPELLINGS.get(text, text)
    if _ORDINARY_WORDS.intersection(text.split()) or (
        len(text) == 1 and text not in (*_SINGLE_LETTERS, "°")
    ):
        return None
    try:
        unit = _registry().parse_units(text)
    except Exception:  # noqa: BLE001  (Pint raises many kinds for text that is no unit.)
        return None
    return None if unit.dimensionless else unit


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
