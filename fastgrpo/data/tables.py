"""Reads the rows of a CSV, TSV or plain text file, a row at a time. Every cell stays a string."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice

from fastgrpo.data.files import DataFile, Record, too_long

LINES_BEFORE_HEADER = 20


def read(file: DataFile, delimiters: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), min(file.max_characters, 2**31 - 1)))
    skipped, delimiter, spaced = _find_header(file, delimiters)
    lines = _Lines(file)
    reader = csv.reader(
        islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )

    def rows() -> Iterator[tuple[str, list[str]]]:
        while True:
            lines.begin_row(skipped + reader.line_num + 1)
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                advice = 'Put the cell in quotes, and write a quote inside it as "".'
                raise ValueError(f"{lines.place}: {error}. {advice}") from None
            yield lines.place, cells

    return records(rows(), advice=f", and quote cells that hold {delimiter!r}")


def records(
    rows: Iterable[tuple[str, list[str]]], *, pads: bool = False, advice: str = ""
) -> Iterator[Record]:
    """The first row is the header. With `pads`, a row may end before the last column."""
    header: list[str] = []
    for place, cells in rows:
        if not header:
            header = _names(cells)
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise ValueError(f"{place}: two columns are named {repeated.pop()!r}. Rename one.")
        elif (
            any(map(str.strip, cells)) and _names(cells) != header
        ):  # Concatenated files repeat the header.
            cells += [""] * (len(header) - len(cells)) * pads
            if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
                raise ValueError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. "
                    f"Give each row a cell for each column{advice}."
                )
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def lines_as_prompts(file: DataFile) -> Iterator[Record]:
    lines = _Lines(file)
    for number, line in enumerate(lines, 1):
        yield lines.place, {"prompt": line.rstrip()}
        lines.begin_row(number + 1)


class _Lines:
    """Iterates over a file's lines, and raises as soon as the lines of one row exceed the size limit."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self.begin_row(1)

    def begin_row(self, line: int) -> None:
        self.place, self._remaining = f"{self._file.path}, line {line}", self._file.max_characters

    def __iter__(self) -> Iterator[str]:
        line = ""
        for chunk in self._file.chunks():
            line, self._remaining = line + chunk, self._remaining - len(chunk)
            if self._remaining < 0:
                raise ValueError(f"{self.place}: {too_long(self._file.max_characters)}")
            if line.endswith("\n"):
                yield line
                line = ""
        if line:
            yield line


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff") for cell in cells]


def _find_header(file: DataFile, delimiters: str) -> tuple[int, str, bool]:
    """Returns the number of lines before the header, the delimiter, and whether a space follows it, as in `a, b`.

    If no line looks like a header, the first line is used.
    """
    lines = _Lines(file)
    for number, line in enumerate(islice(lines, LINES_BEFORE_HEADER)):
        for delimiter in delimiters:
            if file.is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return number, delimiter, line.count(delimiter) == line.count(delimiter + " ") > 0
        lines.begin_row(number + 2)
    return 0, delimiters[0], False
