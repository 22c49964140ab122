"""A text file a piece at a time, in the encodings and line ends that people save."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

MOST_CHARACTERS = 1_000_000  # in a row
TOO_LONG = f"this row has more than {MOST_CHARACTERS:,} characters. Shorten it, or close a quote that is left open."

_PIECE = 2**16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def pieces(path: Path) -> Iterator[str]:
    """Each is a line, or a part of a long one. Every line end is a newline."""
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    line = 1
    with path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as text:
        try:
            while piece := text.readline(_PIECE):
                if found := _NOT_TEXT.search(piece):
                    nul = ", or has a NUL character in it" * (found[0] == "\0")
                    raise ValueError(f"{path}, line {line}: this is not UTF-8 text{nul}. Save it as plain UTF-8.")
                line += piece[-1] == "\n"
                yield piece
        except UnicodeDecodeError:
            raise ValueError(f"{path}, from line {line}: this is not whole UTF-16 text. Save it as UTF-8.") from None
