"""Streams the records of a JSON list or of a JSONL file, holding one record in memory at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fastgrpo.data.lines import MAX_CHARACTERS, TOO_LONG, chunks

MAX_DEPTH = 32
TOO_DEEP = f"this row is nested more than {MAX_DEPTH} levels deep. Flatten it."

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # Concatenated files keep their byte-order marks.
_LONGEST_WORD = len("-Infinity")


def read(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record with its location, for error messages."""
    # pandas writes a missing value as NaN.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    source, text, at, line = chunks(path), "", 0, 1
    item = None  # the count of records so far, inside a list
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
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
                if wants_more and len(text) - at > MAX_CHARACTERS:
                    raise ValueError(f"{place}: {TOO_LONG}") from None
                # Double the number of lines, so that a record of many lines is parsed only a few times.
                if not (wants_more and (more := _more(source, 1 + text.count("\n", at)))):
                    problem = f"this record is not valid JSON ({error.msg})"
                    raise ValueError(f"{place}: {problem}. Fix or remove it.") from None
                text, at = text[at:] + more, 0
                continue
            except RecursionError:
                raise ValueError(f"{place}: {TOO_DEEP}") from None
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if end - at > MAX_CHARACTERS:
                raise ValueError(f"{place}: {TOO_LONG}")
            yield place, record
            line, at, item = line + text.count("\n", at, end), end, None if item is None else item + 1
    if item is not None:
        raise ValueError(
            f"{path}, line {line}: the list has no closing ], so the file may be cut short. Save it again."
        )


def _more(source: Iterator[str], count: int) -> str:
    more = ""
    for chunk in islice(source, count):
        if len(more := more + chunk) > MAX_CHARACTERS:
            break
    return more


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} is there twice. Keep one.")
    return result
