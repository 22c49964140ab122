"""Loads a file or a Hub data set as rows that have a `prompt` and, if the data has one, an `answer`."""

import os
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.data import frames, images, reasoning_gym
from fastgrpo.data.columns import Columns, Row
from fastgrpo.data.files import MAX_CHARACTERS, DataFile, Record
from fastgrpo.data.sources import read_records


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
            name, lambda path: DataFile(path, columns.is_header, split, encoding, max_row_characters)
        )
    else:
        name, items = f"The {type(source).__name__}", frames.records(source) if frames.is_frame(source) else source
        records = ((f"{name}, row {number}", item) for number, item in enumerate(items, 1))

    def checked() -> Iterator[Row]:
        for place, record in records:
            try:
                row = columns.row(record)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if row:
                yield images.with_paths_from(folder, row) if folder else row

    if not (rows := Rows.of(checked())):
        raise ValueError(f"{name} has no rows. It needs at least one prompt.")
    return rows


@dataclass(frozen=True, repr=False)
class Rows(Sequence[Row]):
    """A sequence of rows kept in a temporary file, so that a large data set takes no memory."""

    _fetch: Callable[[int], Row]
    _numbers: range

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        store = sqlite3.connect("", check_same_thread=False)  # With no name, it is on disk and deletes itself.
        with store:
            store.execute("create table rows (row)")
            count = store.executemany("insert into rows values (?)", ((pickle.dumps(row),) for row in rows)).rowcount

        def fetch(number: int) -> Row:
            return pickle.loads(store.execute("select row from rows where rowid = ?", (number + 1,)).fetchone()[0])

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
            messages = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
            if system_prompt and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system_prompt}, *messages]
            return row | {"prompt": messages}

        return Rows(fetch, self._numbers)
