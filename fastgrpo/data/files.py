"""A data file with the user's options for reading it, and its text."""

import codecs
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A record's location, such as "data.csv, line 3", and the record.
Record = tuple[str, Any]

MAX_CHARACTERS = 1_000_000  # in a row, by default

_CHUNK_SIZE = 2**16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


def too_long(limit: int) -> str:
    return (
        f"this row has more than {limit:,} characters. Close a quote that is left open, or raise max_row_characters "
        "(--max-row-characters)."
    )


@dataclass(frozen=True)
class DataFile:
    path: Path
    is_header: Callable[[Iterable[str]], bool]  # whether these names include the prompt's column
    split: str
    encoding: str
    max_characters: int

    def chunks(self) -> Iterator[str]:
        """Yields each line, or a long line in several parts. A byte-order mark wins over `encoding`."""
        import fsspec
        import webencodings

        files, line = fsspec.filesystem("file"), 1
        advice = "Save it as UTF-8, or give encoding= (--encoding). Excel on Windows often writes cp1252."
        try:
            with files.open(str(self.path), compression="infer") as file:
                asked = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
                encoding = webencodings.decode(file.read(3), asked, "ignore")[1].codec_info.name
            with files.open(
                str(self.path),
                "r",
                compression="infer",
                encoding=encoding,
                errors="surrogateescape",
            ) as text:
                while chunk := text.readline(_CHUNK_SIZE):
                    if found := _NOT_TEXT.search(chunk):
                        nul = ", or has a NUL character in it" * (found[0] == "\0")
                        raise ValueError(
                            f"{self.path}, line {line}: this is not {encoding.upper()} text{nul}. {advice}"
                        )
                    yield chunk.removeprefix("\ufeff") if line == 1 else chunk
                    line += chunk[-1] == "\n"
        except LookupError:
            raise ValueError(
                f"encoding={self.encoding!r} is not known. Give one such as cp1252 or gbk."
            ) from None
        except UnicodeError:
            raise ValueError(
                f"{self.path}, from line {line}: this is not valid {encoding.upper()} text. {advice}"
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{self.path} cannot be read ({error}). If it is cut short, copy it again."
            ) from None

    def part(self, names: Collection[str]) -> str:
        """Which of a workbook's sheets, or of a JSON file's lists, to read. Another split never stands in."""
        if asked := [name for name in names if name.casefold() == self.split.casefold()]:
            return asked[0]
        if len(names) == 1 and next(iter(names)).casefold() not in _USUAL_SPLITS:
            return next(iter(names))
        raise ValueError(
            f"{self.path} has prompts under {list(names)}, and none under {self.split!r}. Choose with split= "
            "(--split or --eval-split)."
        )
