"""Reads the rows of a CSV, TSV or plain text file, a row at a time. Every cell stays a string."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fastgrpo.data.files import BYTE_ORDER_MARK, DataFile, Record, too_long

LINES_BEFORE_HEADER = 20

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|NAME\?)")
_TOTAL = re.compile(r"(?:grand )?totals?:?", re.IGNORECASE)


class Unreadable(str):
    """A cell that must not become a prompt or an answer. It does no harm in another column."""

    reason: str

    @classmethod
    def because(cls, reason: str, text: str = "") -> "Unreadable":
        cell = cls(text)
        cell.reason = reason
        return cell


class _Layout(NamedTuple):
    lines_before_header: int
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter, as in `a, b`


def read(file: DataFile, delimiters: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), min(file.max_characters, 2**31 - 1)))
    layout = _find_layout(file, delimiters)
    return records(_rows(file, layout), advice=f", and quote cells that hold {layout.delimiter!r}")


def records(
    rows: Iterable[tuple[str, list[str]]], *, pads: bool = False, advice: str = ""
) -> Iterator[Record]:
    """The first row is the header. With `pads`, a row may end before the last column."""
    header: list[str] = []
    total = None  # the place of the latest row, if that may be a total
    for place, cells in rows:
        if not header:
            header = _header(cells, place)
            continue
        if _are_blank(cells) or _names(cells) == header:  # Concatenated files repeat the header.
            continue
        if pads:
            cells += [""] * (len(header) - len(cells))
        if not (_are_blank(cells[len(header) :]) and _are_blank(header[len(cells) :])):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(header)} columns. "
                f"Give each row a cell for each column{advice}."
            )
        total = place if _looks_like_a_total(cells) else None
        pairs = zip(header, cells, strict=False)
        yield place, {name: _checked(cell) for name, cell in pairs if name}
    if total:
        raise ValueError(f"{total}: this last row looks like a total. Delete it, or move it up.")


def _looks_like_a_total(cells: list[str]) -> bool:
    first, *others = [cell.strip() for cell in cells if cell.strip()]
    are_numbers = not any(re.search(r"[^\W\d]", cell) for cell in others)
    return bool(_TOTAL.fullmatch(first) and others and are_numbers)


def _checked(cell: str) -> str:
    if _SPREADSHEET_ERROR.fullmatch(cell.strip()):
        return Unreadable.because(f"holds a spreadsheet's error, {cell.strip()}. Mend it", cell)
    return cell


def lines_as_prompts(file: DataFile) -> Iterator[Record]:
    lines = _Lines(file)
    for number, line in enumerate(lines, 1):
        yield lines.place, {"prompt": line.rstrip()}
        lines.begin_row(number + 1)


class _Lines:
    """A file's lines. It raises as soon as the lines of one row exceed the size limit."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self.begin_row(1)

    def begin_row(self, line: int) -> None:
        self.place = f"{self._file.path}, line {line}"
        self._remaining = self._file.max_characters

    def __iter__(self) -> Iterator[str]:
        for line in self._file.lines(self._file.max_characters):
            self._remaining -= len(line)
            if self._remaining < 0:
                raise ValueError(f"{self.place}: {too_long(self._file.max_characters)}")
            yield line


def _rows(file: DataFile, layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells, from the header on."""
    lines = _Lines(file)
    reader = csv.reader(
        islice(lines, layout.lines_before_header, None),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        strict=True,
    )
    lines.begin_row(layout.lines_before_header + 1)
    try:
        for cells in reader:
            yield lines.place, cells
            lines.begin_row(layout.lines_before_header + reader.line_num + 1)
    except csv.Error as error:
        advice = 'Put the cell in quotes, and write a quote inside it as "".'
        raise ValueError(f"{lines.place}: {error}. {advice}") from None


def _header(cells: list[str], place: str) -> list[str]:
    names = _names(cells)
    for name in names:
        if name and names.count(name) > 1:
            raise ValueError(f"{place}: two columns are named {name!r}. Rename one.")
    return names


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip(BYTE_ORDER_MARK) for cell in cells]


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _find_layout(file: DataFile, delimiters: str) -> _Layout:
    """If no line looks like a header, the first line and the first delimiter are used."""
    lines = _Lines(file)
    for index, line in enumerate(islice(lines, LINES_BEFORE_HEADER)):
        for delimiter in delimiters:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if file.is_header(cells):
                count = line.count(delimiter)
                is_spaced = count > 0 and count == line.count(delimiter + " ")
                return _Layout(index, delimiter, is_spaced)
        lines.begin_row(index + 2)
    return _Layout(0, delimiters[0], is_spaced=False)
