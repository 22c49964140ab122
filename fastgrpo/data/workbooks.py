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
        headers = {
            sheet.title: found
            for sheet in book.worksheets
            if (found := _header_line(sheet, file)) and sheet.sheet_state == "visible"
        }
        sheet = book[file.part(headers)] if headers else book.worksheets[0]
        lines = islice(enumerate(_cells(sheet), 1), headers.get(sheet.title, 1) - 1, None)
        rows = (
            (f"{file.path}, sheet {sheet.title!r}, row {number}", cells) for number, cells in lines
        )
        yield from tables.records(rows, pads=True)


def _header_line(sheet: Any, file: DataFile) -> int | None:
    first = islice(_cells(sheet), tables.LINES_BEFORE_HEADER)
    return next((number for number, cells in enumerate(first, 1) if file.is_header(cells)), None)


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a size that is too small.
    return (list(map(_text, cells)) for cells in sheet.iter_rows())


def _text(cell: Any) -> str:
    """As the sheet shows it, for the formats that change what a number means."""
    value, layout = cell.value, cell.number_format or ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if layout.endswith("%"):
        return f"{100 * value:.15g}%"
    return (
        f"{value:0{len(layout)}}"
        if isinstance(value, int) and set(layout) == {"0"}
        else f"{value:.15g}"
    )
