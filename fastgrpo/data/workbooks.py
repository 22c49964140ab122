"""Reads the rows of an Excel workbook. As in a CSV file, every cell is a string."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any
from xml.etree import ElementTree

from fastgrpo.data import tables
from fastgrpo.data.files import DataFile, Record, too_long

_MOST_WHOLE_BYTES = 128 * 2**20  # of a part that openpyxl holds in memory
_LONGEST_ESCAPE = len("&#x10FFFF;")
_BLOCK = 2**16
_TOTAL = re.compile(
    r"=(?:SUM|AVERAGE|COUNTA?|SUBTOTAL)\((?:\d+, ?)?"
    r"(?:\$?(?P<column>[A-Z]+)\$?\d+:\$?(?P=column)\$?\d+|\w*\[[^@\]]+\])\)"
)


def read(file: DataFile) -> Iterator[Record]:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(
            "Reading .xlsx needs openpyxl. Run `pip install openpyxl`, or save the sheet as CSV."
        ) from None
    try:
        _check_sizes(file)
        values = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file.path, read_only=True)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            f"{file.path} is not a valid Excel workbook ({error}). Save it again."
        ) from None
    with closing(values), closing(formulas):
        sheet, header_line = _sheet_to_read(values, file)
        rows = _rows(sheet, formulas[sheet.title], header_line, file)
        yield from tables.records(rows, pads=True)


def _check_sizes(file: DataFile) -> None:
    """A small workbook may unpack to gigabytes."""
    with zipfile.ZipFile(file.path) as archive:
        for part in archive.infolist():
            if not part.filename.endswith((".xml", ".rels")):
                continue
            with archive.open(part) as stream:
                if _has_text_over(stream, _LONGEST_ESCAPE * file.max_characters):
                    raise ValueError(f"{file.path}, in one cell: {too_long(file.max_characters)}")
            if part.file_size > _MOST_WHOLE_BYTES and "worksheets/" not in part.filename:
                raise ValueError(
                    f"{file.path} holds more than {_MOST_WHOLE_BYTES >> 20} MiB of text, which is "
                    "too much to read whole. Save the sheet as CSV, which may be of any size."
                )


def _has_text_over(stream: IO[bytes], longest: int) -> bool:
    """Whether the XML has a stretch of about that many bytes in which no cell or string ends."""
    length = 0
    while True:
        block = stream.read(_BLOCK)
        if not block:
            return False
        length = 0 if re.search(rb"</(?:\w+:)?(?:c|si|row)>|/>", block) else length + len(block)
        if length > longest + _BLOCK:
            return True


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
        if file.is_header(map(_text, cells)):
            return number
    return None


def _rows(
    sheet: Any, formulas: Any, header_line: int, file: DataFile
) -> Iterator[tuple[str, list[str]]]:
    merged = _merged_ranges(sheet, file)
    under_way: list[tuple[Any, str]] = []  # the merged ranges that reach this row, with their text
    for number, (cells, written) in enumerate(zip(_cells(sheet), _cells(formulas), strict=True), 1):
        if number < header_line or any(map(_is_a_total, written)):
            continue
        texts = list(map(_text_or_fault, cells, written))
        if number > header_line:
            under_way = [(area, text) for area, text in under_way if number <= area.max_row]
            for area in merged.get(number, ()):
                under_way.append((area, next(iter(texts[area.min_col - 1 :]), "")))
            _fill(texts, under_way)
        yield f"{file.path}, sheet {sheet.title!r}, row {number}", texts


def _merged_ranges(sheet: Any, file: DataFile) -> dict[int, list[Any]]:
    """By their first rows. openpyxl leaves them out when it streams a sheet."""
    from openpyxl.worksheet.cell_range import CellRange

    ranges: dict[int, list[Any]] = {}
    with zipfile.ZipFile(file.path) as archive, archive.open(sheet._worksheet_path) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}mergeCell"):
                area = CellRange(element.get("ref"))
                ranges.setdefault(area.min_row, []).append(area)
            element.clear()
    return ranges


def _fill(texts: list[str], merged: list[tuple[Any, str]]) -> None:
    """A merged cell belongs to each of its rows. Across columns it may be a heading."""
    for area, text in merged:
        texts += [""] * (area.max_col - len(texts))
        texts[area.min_col - 1] = text
        spanned = tables.Unreadable.because("is merged with its neighbour. Split them")
        for column in range(area.min_col, area.max_col):
            texts[column] = spanned if text else ""


def _is_a_total(cell: Any) -> bool:
    """Whether its formula sums up its own column."""
    found = _TOTAL.fullmatch(str(cell.value))
    if cell.data_type != "f" or not found:
        return False
    return found["column"] in (None, cell.column_letter)


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs write a size that is too small.
    return sheet.iter_rows()


def _text_or_fault(cell: Any, written: Any) -> str:
    if written.data_type == "f" and cell.value is None and cell.data_type != "str":
        return tables.Unreadable.because(
            "is a formula with no stored value. Open the workbook in Excel, and save it again"
        )
    return _text(cell)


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
