"""Reads a UTF-8 or UTF-16 text file in chunks, whatever its line endings."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

MAX_CHARACTERS = 1_000_000  # in a row
TOO_LONG = f"this row has more than {MAX_CHARACTERS:,} characters. Shorten it, or close a quote that is left open."

_CHUNK_SIZE = 2**16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def chunks(path: Path) -> Iterator[str]:
    """Yields each line, or a long line in several parts. Every line ending becomes a newline."""
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    line = 1
    with path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as text:
        try:
            while chunk := text.readline(_CHUNK_SIZE):
                if found := _NOT_TEXT.search(chunk):
                    nul = ", or has a NUL character in it" * (found[0] == "\0")
                    raise ValueError(f"{path}, line {line}: this is not UTF-8 text{nul}. Save it as plain UTF-8.")
                line += chunk[-1] == "\n"
                yield chunk
        except UnicodeDecodeError:
            raise ValueError(f"{path}, from line {line}: this is not valid UTF-16 text. Save it as UTF-8.") from None
