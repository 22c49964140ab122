"""A data file with the user's options for reading it, and its text."""

import codecs
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

# A record's location, such as "data.csv, line 3", and the record.
Record = tuple[str, Any]

MAX_CHARACTERS = 1_000_000  # in a row, by default
MAX_DEPTH = 32
TOO_DEEP = f"this row is nested more than {MAX_DEPTH} levels deep. Flatten it."
BYTE_ORDER_MARK = "\ufeff"

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_ENCODING_ADVICE = (
    "Save it as UTF-8, or give encoding= (--encoding). Excel on Windows often writes cp1252."
)
_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


def too_long(limit: int) -> str:
    return (
        f"this row has more than {limit:,} characters. Close a quote that is left open, or raise "
        "max_row_characters (--max-row-characters)."
    )


@dataclass(frozen=True)
class DataFile:
    path: Path
    is_header: Callable[[Iterable[str]], bool]  # whether these names include the prompt's column
    split: str
    encoding: str
    max_characters: int

    def lines(self, longest: int) -> Iterator[str]:
        """Yields each line. One that exceeds `longest` is cut, so that it cannot fill the memory.

        The piece that is yielded still exceeds `longest`, which lets the caller refuse it.
        """
        size = int(min(longest + 1 + len(BYTE_ORDER_MARK), sys.maxsize))
        return self._pieces(lambda text: text.readline(size))

    def blocks(self) -> Iterator[str]:
        """Yields the text, a million characters at a time."""
        return self._pieces(lambda text: text.read(1_000_000))

    def is_larger_than(self, size: int) -> bool:
        """Counts bytes after decompression. It reads no further than `size`, and keeps nothing."""
        with self._open("rb") as file:
            file.seek(size)
            return bool(file.read(1))

    def part(self, names: Collection[str]) -> str:
        """Which of a workbook's sheets, or of a JSON file's lists, to read.

        An only part is taken whatever its name, unless that is the name of another split.
        """
        for name in names:
            if name.casefold() == self.split.casefold():
                return name
        if len(names) == 1:
            (name,) = names
            if name.casefold() not in _USUAL_SPLITS:
                return name
        raise ValueError(
            f"{self.path} has prompts under {list(names)}, and none under {self.split!r}. "
            "Choose with split= (--split or --eval-split)."
        )

    def _pieces(self, read: Callable[[IO[str]], str]) -> Iterator[str]:
        """Yields what each call of `read` gives, up to the end of the file."""
        line = 1
        try:
            encoding = self._encoding()
            with self._open("r", encoding=encoding, errors="surrogateescape") as text:
                piece = read(text).removeprefix(BYTE_ORDER_MARK)
                while piece:
                    self._check_is_text(piece, line, encoding)
                    yield piece
                    line += piece.count("\n")
                    piece = read(text)
        except LookupError:
            raise ValueError(
                f"encoding={self.encoding!r} is not known. Give one such as cp1252 or gbk."
            ) from None
        except UnicodeError:
            raise ValueError(
                f"{self.path}, from line {line}: this is not valid {encoding.upper()} text. "
                f"{_ENCODING_ADVICE}"
            ) from None

    def _encoding(self) -> str:
        """A byte-order mark wins over the encoding that the user gave."""
        import webencodings

        given = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        with self._open("rb") as file:
            _, encoding = webencodings.decode(file.read(3), given, "ignore")
        return encoding.codec_info.name

    def _check_is_text(self, piece: str, first_line: int, encoding: str) -> None:
        found = _NOT_TEXT.search(piece)
        if not found:
            return
        line = first_line + piece.count("\n", 0, found.start())
        problem = f"this is not {encoding.upper()} text"
        if found[0] == "\0":
            problem += ", or has a NUL character in it"
        raise ValueError(f"{self.path}, line {line}: {problem}. {_ENCODING_ADVICE}")

    @contextmanager
    def _open(self, mode: str, **options: str) -> Iterator[IO[Any]]:
        import fsspec

        files = fsspec.filesystem("file")
        try:
            with files.open(str(self.path), mode, compression="infer", **options) as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{self.path} cannot be read ({error}). If it is cut short, copy it again."
            ) from None
