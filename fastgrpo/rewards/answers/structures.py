"""Finds the JSON in an answer or a cell of the data, and compares it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastgrpo.data.chats import from_cell
from fastgrpo.util.replies import Reply

Structure = dict[str, Any] | list[Any]


def in_cell(cell: Any) -> Structure | None:
    """The object or array that a cell holds, as such or as text."""
    if isinstance(cell, str):
        text = _unwrapped(cell)
        cell = from_cell(text) if text.startswith(("{", "[")) else None
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if not isinstance(cell, Mapping | list):
        return None
    return json.loads(json.dumps(cell, default=_as_json))


def has_fields(value: object) -> bool:
    """Whether it is an object, or an array of them. `[1, 2]` may be an interval, and `{}` a set."""
    if isinstance(value, list):
        return any(map(has_fields, value))
    return isinstance(value, dict) and bool(value)


def in_reply(reply: Reply) -> Structure | None:
    """A turn that calls tools stands for the list of its calls, as xLAM writes its answers."""
    if reply.tool_calls:
        return [call._asdict() for call in reply.tool_calls]
    return in_answer(reply.answer)


def in_answer(text: str) -> Structure | None:
    """It may stand in a fence, tags or a box, or among words. Several values are a hedge."""
    text = _unwrapped(text)
    opening = re.search(r"[{\[]", text)
    if opening is None:
        return None
    end = max(text.rfind("}"), text.rfind("]")) + 1
    try:
        return json.loads(text[opening.start() : end], object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return None


def equal(truth: Any, given: Any) -> bool:
    """1 equals 1.0, and not true. A field that is null equals one that is left out.

    A table of objects has a null wherever a row lacks a field that another row has.
    """
    if isinstance(truth, dict) and isinstance(given, dict):
        return all(equal(truth.get(key), given.get(key)) for key in truth | given)
    if isinstance(truth, list) and isinstance(given, list):
        return len(truth) == len(given) and all(map(equal, truth, given))
    return isinstance(truth, bool) == isinstance(given, bool) and truth == given


def share_right(truth: Any, given: Any) -> float:
    """The mean over the fields or items of both, so a spare one costs as a missing one does."""
    if equal(truth, given):
        return 1.0
    if isinstance(truth, list) and isinstance(given, list):
        truth = dict(enumerate(truth))
        given = dict(enumerate(given))
    if not (isinstance(truth, dict) and isinstance(given, dict)):
        return 0.0
    pairs = [(truth.get(key), given.get(key)) for key in truth | given]
    shares = [share_right(*pair) for pair in pairs if pair != (None, None)]
    return sum(shares) / max(len(shares), 1)


def _unwrapped(text: str) -> str:
    """What is inside a fence, tags or a box. A mark after the JSON's start is in a string."""
    text = text.strip()
    for pattern in (r"<answer>(.*)</answer>", r"\\boxed\{(.*)\}", r"```\w*(.*)```"):
        opening = re.search(pattern.partition("(")[0], text)
        if opening and not re.search(r'[{\[]\s*"', text[: opening.start()]):
            wrapped = re.match(pattern, text[opening.start() :], re.DOTALL)
            text = wrapped[1].strip() if wrapped else text
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("A key is repeated.")
    return fields


def _as_json(value: Any) -> Any:
    """For the arrays, NumPy numbers and dates that a table's reader gives."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
