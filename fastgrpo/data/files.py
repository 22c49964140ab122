"""Reads the records of a JSON Lines, JSON, CSV, TSV or Parquet file. Text stays as it was typed."""

import codecs
import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Where a record stands, such as "data.csv, line 3", and the record.
Record = tuple[str, Any]
IsHeader = Callable[[list[str]], bool]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_LINES_BEFORE_HEADER = 20


def read_records(path: Path, is_header: IsHeader) -> Iterator[Record]:
    """`is_header` recognises a table's column names, which finds its delimiter and skips any title above them."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not a kind of file that fastgrpo reads. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _parquet(path)
    return _table(path, _text(path), is_header) if suffix in (".csv", ".tsv") else _json(path, _text(path))


def _text(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json(path: Path, text: str) -> Iterator[Record]:
    """One list of records, or one record after another, whatever the suffix says."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {line}: this record is not valid JSON ({error}). Fix or remove it."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, end)


def _table(path: Path, text: str, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter = _find_header(text, is_header, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    reader = csv.reader(itertools.islice(io.StringIO(text), skipped, None), delimiter=delimiter, strict=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f'{place}: {error}. Put the cell in quotes, and write a quote inside it as "".') from None
        if cells is None:
            return
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise ValueError(f"{place}: two columns are named {repeated.pop()!r}. Rename one.")
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
                raise ValueError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. "
                    f"Give each row a cell for each column, and quote cells that hold {delimiter!r}."
                )
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(text: str, is_header: IsHeader, delimiters: str) -> tuple[int, str]:
    """The lines before the header, and the delimiter. With no header in sight, the first line is taken for it."""
    for number, line in enumerate(itertools.islice(io.StringIO(text), _LINES_BEFORE_HEADER)):
        for delimiter in delimiters:
            if is_header(next(csv.reader([line], delimiter=delimiter))):
                return number, delimiter
    return 0, delimiters[0]


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except ValueError as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
