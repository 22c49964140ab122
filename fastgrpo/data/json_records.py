"""Reads JSON with the standard parser: JSON Lines a line at a time, and other JSON whole."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fastgrpo.data.files import BYTE_ORDER_MARK, TOO_DEEP, DataFile, Record, too_long
from fastgrpo.data.json_documents import records_in

MAX_DOCUMENT_BYTES = 128 * 2**20  # Parsed, a file takes several times its size in memory.

_LONGEST_ESCAPE = len(r"\ud83d\ude00")  # for one character
# One JSON value never has `{` after `}`, so a file that begins like this can only be JSON Lines.
_TWO_RECORDS = re.compile(r"\s*\{.*\}[^\S\n]*\n[\s\ufeff]*\{")


def read_lines(file: DataFile) -> Iterator[Record]:
    """Reads a .jsonl file, in which each line holds a record or a list of records."""
    for place, value in _parsed_lines(file):
        if isinstance(value, list):
            yield from _numbered(value, place)
        else:
            yield place, value


def read_document(file: DataFile) -> Iterator[Record]:
    """Reads a .json file. `datasets` and many benchmarks give JSON Lines that name too."""
    start = next(file.blocks(), "")
    values = _parsed_lines(file) if _TWO_RECORDS.match(start) else _parsed_whole(file)
    for place, value in values:
        records = records_in(value, file)
        if records is None:
            yield place, value
        else:
            yield from _numbered(records, place)


def _numbered(records: Iterable[Any], place: str) -> Iterator[Record]:
    for number, record in enumerate(records, 1):
        yield f"{place}, item {number}", record


def _parsed_lines(file: DataFile) -> Iterator[Record]:
    longest = _LONGEST_ESCAPE * file.max_characters
    for number, line in enumerate(file.lines(longest), 1):
        place = f"{file.path}, line {number}"
        text = line.lstrip(BYTE_ORDER_MARK).strip()  # Concatenated files keep their marks.
        if len(line) > longest:
            if text.startswith("["):
                raise ValueError(
                    f"{place}: this line holds a list of more than {longest:,} characters. "
                    "Put each record on its own line, or name the file .json."
                )
            raise ValueError(f"{place}: {too_long(file.max_characters)}")
        if not text:
            continue
        try:
            value = _parse(text, place)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place}: this record is not valid JSON ({_problem(error)}). Fix or remove it. "
                "In JSON Lines, each line holds one whole record, with no comma after it. "
                "If the file is one list or object on several lines, name it .json."
            ) from None
        yield place, value


def _parsed_whole(file: DataFile) -> Iterator[Record]:
    """Yields the file's one value, or nothing if the file is blank."""
    if file.is_larger_than(MAX_DOCUMENT_BYTES):
        raise ValueError(
            f"{file.path} holds more than {MAX_DOCUMENT_BYTES >> 20} MiB of JSON, which is too "
            "much to read whole. Save it as JSON Lines (.jsonl), which may be of any size. "
            "For a list, `jq -c '.[]' data.json > data.jsonl` does that."
        )
    text = "".join(file.blocks()).lstrip(BYTE_ORDER_MARK)
    if not text or text.isspace():
        return
    try:
        value = _parse(text, str(file.path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file.path}, line {error.lineno}: {_explained(error)}") from None
    del text  # It would stay in memory while the records are checked.
    yield str(file.path), value


def _explained(error: json.JSONDecodeError) -> str:
    """What is wrong with a file that was read whole, and how to mend it."""
    if error.pos == len(error.doc) and error.doc.lstrip().startswith("["):
        return "the list has no closing ], so the file may be cut short. Save it again."
    if error.msg == "Extra data":
        return (
            "more text follows the end of the first list or object. Put all the records in one "
            "list, or each on its own line of a .jsonl file, with no commas between the lines."
        )
    advice = "A list needs one comma between its records and none after the last"
    return (
        f"this is not valid JSON ({_problem(error)}). Fix it. {advice}, and JSON has no comments."
    )


def _problem(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _parse(text: str, place: str) -> Any:
    """NaN and Infinity, which pandas and Python write, become None."""
    try:
        return json.loads(text, object_pairs_hook=_object, parse_constant=lambda _: None)
    except json.JSONDecodeError:
        raise  # The caller knows what advice to give.
    except RecursionError:
        raise ValueError(f"{place}: {TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(
                f"the key {key!r} is there twice. Keep one. The second has the value {value!r:.60}."
            )
        result[key] = value
    return result
