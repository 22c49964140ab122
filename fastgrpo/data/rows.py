"""Loads a file or a Hub data set as rows that have a `prompt` and, if the data has one, an `answer`."""

import hashlib
import os
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastgrpo.data import frames, images, reasoning_gym
from fastgrpo.data.columns import Columns, Row
from fastgrpo.data.files import MAX_CHARACTERS, DataFile, Record
from fastgrpo.data.sources import read_records
from fastgrpo.util.waiting import progress_bar


def load_prompts(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    split: str = "train",
    prompt_column: str | None = None,
    answer_column: str | None = None,
    prompt_template: str | None = None,
    encoding: str = "utf-8",
    max_row_characters: int = MAX_CHARACTERS,
) -> "Rows":
    """Read and check every row of a file, a Hub data set such as `openai/gsm8k:main`, a DataFrame or a list.

    `reasoning-gym:NAME` generates the problems of that task.
    Other columns are kept. `prompt_template` makes each prompt from several columns, as in "{context}\\n{question}".
    """
    columns = Columns.named(prompt_column, answer_column, prompt_template, max_row_characters)
    records: Iterable[Record]
    folder = None  # from which the paths of images start
    if isinstance(source, str) and source.startswith(reasoning_gym.PREFIX):
        name, records = source, reasoning_gym.records(source, split)
    elif isinstance(source, str | os.PathLike):
        name, path = os.fspath(source), Path(source).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        records = read_records(
            name,
            lambda path: DataFile(path, columns.is_header, split, encoding, max_row_characters),
        )
    else:
        name, items = (
            f"The {type(source).__name__}",
            frames.records(source) if frames.is_frame(source) else source,
        )
        records = ((f"{name}, row {number}", item) for number, item in enumerate(items, 1))

    def checked() -> Iterator[Row]:
        for place, record in progress_bar("Reading the prompts", "rows", records):
            try:
                row = columns.row(record)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if row:
                yield images.with_paths_from(folder, row) if folder else row

    if not (rows := Rows.of(checked())):
        raise ValueError(f"{name} has no rows. It needs at least one prompt.")
    if not isinstance(source, str | os.PathLike):
        return rows
    reading = {
        "prompt_column": prompt_column,
        "answer_column": answer_column,
        "prompt_template": prompt_template,
    }
    reading |= {"encoding": None if encoding == "utf-8" else encoding}
    return replace(
        rows,
        origin={"data": findable(name), "split": split} | {k: x for k, x in reading.items() if x},
    )


def findable(source: str) -> str:
    """A file or a folder by its absolute path, so that it is found from anywhere. Any other name stays as it is."""
    path = os.path.expanduser(source)  # noqa: PTH111  (Unlike Path's, these never raise.)
    return os.path.abspath(path) if os.path.exists(path) else source  # noqa: PTH100, PTH110


@dataclass(frozen=True, repr=False)
class Rows(Sequence[Row]):
    """A sequence of rows kept in a temporary file, so that a large data set takes no memory."""

    _fetch: Callable[[int], Row]
    _numbers: Sequence[int]
    # How to read these rows again, in the names of the command line's settings. It is empty if that is not known.
    origin: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        store = sqlite3.connect(
            "", check_same_thread=False
        )  # With no name, it is on disk and deletes itself.
        with store:
            store.execute("create table rows (row)")
            count = store.executemany(
                "insert into rows values (?)", ((pickle.dumps(row),) for row in rows)
            ).rowcount

        def fetch(number: int) -> Row:
            return pickle.loads(
                store.execute("select row from rows where rowid = ?", (number + 1,)).fetchone()[0]
            )

        return cls(fetch, range(count))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        selected = self._numbers[index]
        return Rows(self._fetch, selected) if isinstance(index, slice) else self._fetch(selected)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows>"

    def as_chat(self, system_prompt: str | None = None) -> "Rows":
        """Wraps each plain prompt in a user message, and adds `system_prompt` where there is no system message."""

        def fetch(number: int) -> Row:
            row = self._fetch(number)
            messages = (
                [{"role": "user", "content": row["prompt"]}]
                if isinstance(row["prompt"], str)
                else row["prompt"]
            )
            if system_prompt and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system_prompt}, *messages]
            return row | {"prompt": messages}

        return Rows(fetch, self._numbers, self.origin)

    def hold_out(self, share: float = 0.1) -> tuple["Rows", "Rows"]:
        """Rows to train on, and a `share` of the prompts to test on: `train_rows, test_rows = rows.hold_out(0.1)`.

        Rows with the same prompt stay on one side, even if its case or spacing differs. The choice follows from the
        prompts' text alone, so it is the same in every run, whatever the order of the rows.
        """
        if not 0 < share < 1:
            raise ValueError(
                f"The held-out share is {share!r}. Give one between 0 and 1, such as 0.1 for a tenth."
            )
        keys = list(map(_prompt_key, self))
        if len(distinct := sorted(set(keys))) < 2:
            raise ValueError(
                "All the rows have the same prompt, so none can be held out. Add other prompts."
            )
        held = set(distinct[: min(max(round(share * len(distinct)), 1), len(distinct) - 1)])
        origin = (
            {**self.origin, "eval_share": share}
            if self.origin and "eval_share" not in self.origin
            else {}
        )

        def side(*, is_held: bool) -> Rows:
            numbers = [
                number
                for number, key in zip(self._numbers, keys, strict=True)
                if (key in held) == is_held
            ]
            return Rows(self._fetch, numbers, origin)

        return side(is_held=False), side(is_held=True)

    def without(self, others: Iterable[Row]) -> "Rows":
        """The rows whose prompt is not among those of `others`."""
        taken = set(map(_prompt_key, others))
        return Rows(
            self._fetch,
            [number for number in self._numbers if _prompt_key(self._fetch(number)) not in taken],
        )


def _prompt_key(row: Row) -> bytes:
    """A system message is left out, and an image counts by its content, since its path may change."""
    content, pictures = row["prompt"], list[Any]()
    if images.has_images(content, row):
        content, pictures = images.in_row(content, row)
    said = (
        [content]
        if isinstance(content, str)
        else [x.get("content") for x in content if x["role"] != "system"]
    )
    parts = (part for each in said for part in (each if isinstance(each, list) else [each]))
    text = " ".join(
        str(part.get("text", "") if isinstance(part, Mapping) else part) for part in parts
    )
    key = hashlib.blake2b(
        " ".join(text.casefold().split()).encode(errors="replace"), digest_size=16
    )
    for picture in pictures:
        key.update(
            picture.encode() if images.is_address(picture) else images.open_image(picture).tobytes()
        )
    return key.digest()
