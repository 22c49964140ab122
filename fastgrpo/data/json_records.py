"""Streams the records of a JSONL file or a JSON list, holding one in memory at a time.

The standard library parses each record. Streaming parsers refuse the NaN that pandas writes, or a trailing comma.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fastgrpo.data import json_documents
from fastgrpo.data.files import DataFile, Record, too_long

MAX_DEPTH = 32
TOO_DEEP = f"this row is nested more than {MAX_DEPTH} levels deep. Flatten it."

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # Concatenated files keep their byte-order marks.
_LONGEST_WORD = len("-Infinity")
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def read(file: DataFile, *, may_be_document: bool) -> Iterator[Record]:
    """A document is one object that holds all the records, and so may be of any size."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    source, text, at, line = file.chunks(), "", 0, 1
    item = None  # the count of records so far, inside a list
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            text, at = _at_least(1, source), 0
            if not text:
                break
        elif text[at] == ("[" if item is None else "]"):
            item, at = 0 if item is None else None, at + 1
        else:
            place = f"{file.path}, line {line}" + ("" if item is None else f", item {item + 1}")
            is_document = may_be_document and item is None
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                wants_more = (
                    error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_WORD
                )
                if (
                    wants_more
                    and not is_document
                    and len(text) - at > _LONGEST_ESCAPE * file.max_characters
                ):
                    raise ValueError(f"{place}: {too_long(file.max_characters)}") from None
                # Doubling the text means that a long record is parsed only a few times.
                if not (wants_more and (more := _at_least(len(text) - at, source))):
                    fault = line + text.count("\n", at, error.pos)
                    problem = (
                        f"{error.msg}, on line {fault}"
                        if fault > line and not wants_more
                        else error.msg
                    )
                    raise ValueError(
                        f"{place}: this record is not valid JSON ({problem}). Fix or remove it."
                    ) from None
                text, at = text[at:] + more, 0
                continue
            except RecursionError:
                raise ValueError(f"{place}: {TOO_DEEP}") from None
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if is_document and (records := json_documents.records_in(record, file)) is not None:
                yield from (
                    (f"{file.path}, item {number}", each) for number, each in enumerate(records, 1)
                )
            else:
                yield place, record
            line, at, item = (
                line + text.count("\n", at, end),
                end,
                None if item is None else item + 1,
            )
    if item is not None:
        raise ValueError(
            f"{file.path}, line {line}: the list has no closing ], so the file may be cut short. Save it again."
        )


def _at_least(size: int, source: Iterator[str]) -> str:
    parts = []
    while size > 0 and (chunk := next(source, None)) is not None:
        parts.append(chunk)
        size -= len(chunk)
    return "".join(parts)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} is there twice. Keep one.")
    return result
