"""Reads the rows of a CSV or TSV file, a row at a time. Every cell stays a string."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from fastgrpo.data.lines import MAX_CHARACTERS, TOO_LONG, chunks

IsHeader = Callable[[list[str]], bool]

_LINES_BEFORE_HEADER = 20


def read(path: Path, delimiters: str, is_header: IsHeader) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row with its location. `is_header` spots the header, to find the delimiter and skip any title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    skipped, delimiter, spaced = _find_header(path, delimiters, is_header)
    lines = _Lines(path)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        lines.begin_row(skipped + reader.line_num + 1)
        place = lines.place
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f'{place}: {error}. Put the cell in quotes, and write a quote inside it as "".') from None
        if cells is None:
            return
        if not header:
            header = _names(cells)
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise ValueError(f"{place}: two columns are named {repeated.pop()!r}. Rename one.")
        elif any(map(str.strip, cells)) and _names(cells) != header:  # Concatenated files repeat the header.
            if any(map(str.strip, cells[len(header) :] + header[len(cells) :])):
                raise ValueError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. "
                    f"Give each row a cell for each column, and quote cells that hold {delimiter!r}."
                )
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


class _Lines:
    """Iterates over a file's lines, and raises as soon as the lines of one row exceed the size limit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.begin_row(1)

    def begin_row(self, line: int) -> None:
        self.place, self._remaining = f"{self._path}, line {line}", MAX_CHARACTERS

    def __iter__(self) -> Iterator[str]:
        line = ""
        for chunk in chunks(self._path):
            line, self._remaining = line + chunk, self._remaining - len(chunk)
            if self._remaining < 0:
                raise ValueError(f"{self.place}: {TOO_LONG}")
            if line[-1] == "\n":
                yield line
                line = ""
        if line:
            yield line


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff") for cell in cells]


def _find_header(path: Path, delimiters: str, is_header: IsHeader) -> tuple[int, str, bool]:
    """Returns the number of lines before the header, the delimiter, and whether a space follows it, as in `a, b`.

    If no line looks like a header, the first line is used.
    """
    lines = _Lines(path)
    for number, line in enumerate(islice(lines, _LINES_BEFORE_HEADER)):
        for delimiter in delimiters:
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return number, delimiter, line.count(delimiter) == line.count(delimiter + " ") > 0
        lines.begin_row(number + 2)
    return 0, delimiters[0], False
