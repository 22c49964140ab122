"""The types whose values are copied between a test and the code, and how each is taken apart.

A copy is built from its parts by the receiver, so it has none of the sender's behaviour.
"""

from __future__ import annotations

import datetime
import importlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Set
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple


class Form(NamedTuple):
    parts: Callable[[Any], Any]
    build: Callable[[list[Any]], Any]


def _as_text(parse: Callable[[str], Any], write: Callable[[Any], str] = str) -> Form:
    return Form(lambda value: [write(value)], lambda parts: parse(*parts))


def _by_fields(kind: type, *fields: str) -> Form:
    return Form(lambda value: [getattr(value, name) for name in fields], lambda parts: kind(*parts))


def _items(mapping: Any) -> Any:
    return mapping.items()


FORMS: dict[type, Form] = {
    int: _as_text(lambda text: int(text, 16), hex),  # JSON refuses one of over 4,300 digits.
    complex: _by_fields(complex, "real", "imag"),
    bytes: _as_text(bytes.fromhex, bytes.hex),
    bytearray: _as_text(bytearray.fromhex, bytearray.hex),
    list: Form(iter, list),
    tuple: Form(iter, tuple),
    set: Form(iter, set),
    frozenset: Form(iter, frozenset),
    deque: Form(lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    Counter: Form(_items, lambda items: Counter(dict(items))),
    OrderedDict: Form(_items, OrderedDict),
    defaultdict: Form(
        lambda value: [value.default_factory, dict(value)], lambda parts: defaultdict(*parts)
    ),
    dict: Form(_items, dict),
    range: _by_fields(range, "start", "stop", "step"),
    slice: _by_fields(slice, "start", "stop", "step"),
    Decimal: _as_text(Decimal),
    Fraction: _by_fields(Fraction, "numerator", "denominator"),
    datetime.datetime: _as_text(datetime.datetime.fromisoformat),
    datetime.date: _as_text(datetime.date.fromisoformat),
    datetime.time: _as_text(datetime.time.fromisoformat),
    datetime.timedelta: _by_fields(datetime.timedelta, "days", "seconds", "microseconds"),
}
BY_NAME = {kind.__name__: form for kind, form in FORMS.items()}


def _build_array(parts: list[Any]) -> Any:
    values, dtype, shape = parts
    array = importlib.import_module("numpy").array(values, dtype).reshape(shape)
    return array if shape else array[()]


BY_NAME["ndarray"] = Form(
    lambda value: [value.tolist(), str(value.dtype), value.shape], _build_array
)


def form_name(value: object) -> str | None:
    """None unless the value has exactly one of these types."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        return "ndarray"
    return type(value).__name__ if type(value) in FORMS else None


def as_plain(value: Any) -> list[Any]:
    """A list with the plain value that it stands for, as a named tuple does for a tuple, or []."""
    if isinstance(value, str):
        return [str.__str__(value)]
    if isinstance(value, float):
        return [float(value)]
    for kind, form in FORMS.items():
        if isinstance(value, kind):
            return [form.build(list(form.parts(value)))]
    return [set(value)] if isinstance(value, Set) else []
