"""Reads one list of JSON records, or one record after another, holding no more than one in memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fastgrpo.data.lines import MOST_CHARACTERS, TOO_LONG, pieces

MOST_LEVELS = 32
TOO_DEEP = f"this row is nested more than {MOST_LEVELS} levels deep. Flatten it."

_BETWEEN = re.compile(r"[\s,\ufeff]*")  # Files that were joined keep their byte-order marks.
_LONGEST_WORD = len("-Infinity")


def read(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place."""
    # pandas writes a missing value as NaN.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    source, text, at, line = pieces(path), "", 0, 1
    item = None  # the count of records so far, inside a list
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            text, at = next(source, ""), 0
            if not text:
                break
        elif text[at] == ("[" if item is None else "]"):
            item, at = 0 if item is None else None, at + 1
        else:
            place = f"{path}, line {line}" + ("" if item is None else f", item {item + 1}")
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                wants_more = error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_WORD
                if wants_more and len(text) - at > MOST_CHARACTERS:
                    raise ValueError(f"{place}: {TOO_LONG}") from None
                # As many lines again, so that a record of many lines is parsed only a few times.
                if not (wants_more and (more := _more(source, 1 + text.count("\n", at)))):
                    raise ValueError(
                        f"{place}: this record is not valid JSON ({error.msg}). Fix or remove it."
                    ) from None
                text, at = text[at:] + more, 0
                continue
            except RecursionError:
                raise ValueError(f"{place}: {TOO_DEEP}") from None
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if end - at > MOST_CHARACTERS:
                raise ValueError(f"{place}: {TOO_LONG}")
            yield place, record
            line, at, item = line + text.count("\n", at, end), end, None if item is None else item + 1
    if item is not None:
        raise ValueError(
            f"{path}, line {line}: the list has no closing ], so the file may be cut short. Save it again."
        )


def _more(source: Iterator[str], count: int) -> str:
    more = ""
    for piece in islice(source, count):
        if len(more := more + piece) > MOST_CHARACTERS:
            break
    return more


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} is there twice. Keep one.")
    return result
