"""Reads the rows of an Excel workbook. As in a CSV file, every cell is a string."""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from fastgrpo.data import tables
from fastgrpo.data.files import DataFile, Record


def read(file: DataFile) -> Iterator[Record]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(
            "Reading .xlsx needs openpyxl. Run `pip install openpyxl`, or save the sheet as CSV."
        ) from None
    try:
        book = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            f"{file.path} is not a valid Excel workbook ({error}). Save it again."
        ) from None
    with closing(book):
        sheet, header_line = _sheet_to_read(book, file)
        yield from tables.records(_rows(sheet, header_line, file), pads=True)


def _sheet_to_read(book: Any, file: DataFile) -> tuple[Any, int]:
    """The sheet, and the line of its header. If no sheet has a header, the first one is read."""
    header_lines = {}
    for sheet in book.worksheets:
        line = _header_line(sheet, file)
        if line and sheet.sheet_state == "visible":
            header_lines[sheet.title] = line
    if not header_lines:
        return book.worksheets[0], 1
    title = file.part(header_lines)
    return book[title], header_lines[title]


def _header_line(sheet: Any, file: DataFile) -> int | None:
    for number, cells in enumerate(islice(_cells(sheet), tables.LINES_BEFORE_HEADER), 1):
        if file.is_header(cells):
            return number
    return None


def _rows(sheet: Any, header_line: int, file: DataFile) -> Iterator[tuple[str, list[str]]]:
    for number, cells in enumerate(_cells(sheet), 1):
        if number >= header_line:
            yield f"{file.path}, sheet {sheet.title!r}, row {number}", cells


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a size that is too small.
    return (list(map(_text, cells)) for cells in sheet.iter_rows())


def _text(cell: Any) -> str:
    """As the sheet shows it, for the formats that change what a number means."""
    value = cell.value
    layout = cell.number_format or ""
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if layout.endswith("%"):
        return f"{100 * value:.15g}%"
    if isinstance(value, int) and set(layout) == {"0"}:  # padded with zeros, as in 007
        return f"{value:0{len(layout)}}"
    return f"{value:.15g}"
