"""Helps argparse with numbers: types for positive ones, and negative ones with an exponent."""

import argparse
import math
import re
from collections.abc import Iterable
from decimal import Decimal


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} must be above 0")
    return float(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} must be a whole number, at least 1")
    return int(text)


def without_exponents(argv: Iterable[str]) -> list[str]:
    """argparse takes -1e-3 for a flag, and -0.001 for a number."""
    words = []
    for word in argv:
        if re.fullmatch(r"-\d*\.?\d+[eE][-+]?\d{1,3}", word):
            word = f"{Decimal(word):f}"
        words.append(word)
    return words
