"""Compares quantities with Pint, so that 5 km equals 5,000 metres and does not equal 5 m."""

import functools
import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from fastgrpo.rewards.answers import numbers

_AMOUNT = rf"-?{numbers.NUMBER}(?:/[1-9]\d*|[eE][-+]?\d{{1,2}})?"
_WORD = r"(?:[^\W\d_]|[°²³])+(?:\^-?\d)?"
_QUANTITY = re.compile(rf"(?<![\w.^/])({_AMOUNT})( ?)({_WORD}(?:[/ ·]{_WORD}){{0,3}})")
_ONE_CHARACTER_UNITS = "msghLlKNJWVA°"  # Other single letters are taken for variables.
# Pint knows these as units, but after a number they are nearly always something else.
_ORDINARY_WORDS = {"a", "am", "pm", "as", "at", "are", "in", "pi", "e", "us", "percent"}
_ORDINARY_WORDS |= {"st", "nd", "rd", "th"}  # as in 1st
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
    if not found:
        return None
    number, space, name = found.groups()
    if not space and re.fullmatch(r"[abxyz][a-z]{1,2}", name):
        return None  # 2ab is a product.
    if name == "in":
        name = "inch"
    unit = _unit(name)
    if unit is None:
        return None
    return Quantity(number, unit)


def same(truth: Quantity, claim: str) -> bool | None:
    """None if the claim's last number has no unit. The question has then usually named one."""
    claim = claim.replace("\u2212", "-")
    *_, last = re.finditer(rf"^|(?<![\w.^/]){_AMOUNT}", claim)
    found = _QUANTITY.match(claim, last.start())
    if not found:
        return None
    unit = _leading_unit(found[3])
    if unit is None:
        return None
    if not unit.is_compatible_with(truth.unit) or numbers.hedges(re.sub(r"\^-?\d", "", claim)):
        return False
    if re.search(r"(?:\bnot|n't|\d ?[-+*x]) $", claim[: found.start()]):
        return False
    converted = _registry().Quantity(_float(found[1]), unit).to(truth.unit).magnitude
    wanted = _float(truth.number)
    if wanted == 0:
        return abs(converted) <= 1e-9
    return math.isclose(converted, wanted, rel_tol=1e-6)


def _leading_unit(text: str) -> Any:
    """The unit that is named by as many of the first words as possible, or None."""
    words = text.split(" ")
    for count in range(len(words), 0, -1):
        unit = _unit(" ".join(words[:count]))
        if unit is not None:
            return unit
    return None


def _float(number: str) -> float:
    return float(Fraction(number.replace(",", "")[:300]))


@functools.lru_cache(1024)
def _unit(text: str) -> Any:
    text = _SPELLINGS.get(text, text)
    if _ORDINARY_WORDS.intersection(text.split()):
        return None
    if len(text) == 1 and text not in _ONE_CHARACTER_UNITS:
        return None
    try:
        unit = _registry().parse_units(text)
    except Exception:  # noqa: BLE001  (Pint raises many kinds for text that is no unit.)
        return None
    if unit.dimensionless:
        return None
    return unit


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
