"""Loads a file or a Hub data set as rows with a `prompt` and, if the data has one, an `answer`."""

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
from fastgrpo.data.keys import prompt_key
from fastgrpo.data.sources import read_records
from fastgrpo.util.waiting import progress_bar


def load_prompts(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    split: str = "train",
    prompt_column: str | None = None,
    answer_column: str | None = None,
    prompt_template: str | None = None,
    allow_unseen_columns: bool = False,
    encoding: str = "utf-8",
    max_row_characters: int = MAX_CHARACTERS,
) -> "Rows":
    """Read and check every row of a file, a Hub data set, a DataFrame or a list.

    A Hub data set is named as in `openai/gsm8k:main`, and `reasoning-gym:NAME` generates the
    problems of that task. Other columns are kept. `prompt_template` makes each prompt from several
    columns, as in "{context}\\n{question}". Without one, a row is refused if its prompt lacks a
    passage or options that it has in another column, unless `allow_unseen_columns`.
    """
    columns = Columns.named(prompt_column, answer_column, prompt_template, max_row_characters)
    columns = replace(columns, allows_unseen=allow_unseen_columns)
    if not isinstance(source, str | os.PathLike):
        name = f"The {type(source).__name__}"
        return _stored(name, _in_memory(name, source), columns)

    def data_file(path: Path) -> DataFile:
        return DataFile(path, columns.is_header, split, encoding, max_row_characters)

    name = os.fspath(source)
    if isinstance(source, str) and source.startswith(reasoning_gym.PREFIX):
        rows = _stored(name, reasoning_gym.records(source, split), columns)
    else:
        path = Path(source).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        rows = _stored(name, read_records(name, data_file), columns, image_folder=folder)

    origin: dict[str, Any] = {"data": findable(name), "split": split}
    if prompt_column:
        origin["prompt_column"] = prompt_column
    if answer_column:
        origin["answer_column"] = answer_column
    if prompt_template:
        origin["prompt_template"] = prompt_template
    if allow_unseen_columns:
        origin["allow_unseen_columns"] = True
    if encoding and encoding != "utf-8":
        origin["encoding"] = encoding
    return replace(rows, origin=origin)


def _in_memory(name: str, source: Iterable[Any]) -> Iterator[Record]:
    if frames.is_frame(source):
        source = frames.records(source)
    for number, item in enumerate(source, 1):
        yield f"{name}, row {number}", item


def _stored(
    name: str, records: Iterable[Record], columns: Columns, image_folder: Path | None = None
) -> "Rows":
    """Checks each record, and stores its row. Relative image paths start from `image_folder`."""

    def checked() -> Iterator[Row]:
        for place, record in progress_bar("Reading the prompts", "rows", records):
            try:
                row = columns.row(record)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if row is None:
                continue
            if image_folder:
                row = images.with_paths_from(image_folder, row)
            yield row

    rows = Rows.of(checked())
    if not rows:
        raise ValueError(f"{name} has no rows. It needs at least one prompt.")
    return rows


def findable(source: str) -> str:
    """The absolute path of a file or a folder. Any other name stays as it is."""
    path = os.path.expanduser(source)  # noqa: PTH111  (Unlike Path's, these never raise.)
    if os.path.exists(path):  # noqa: PTH110
        return os.path.abspath(path)  # noqa: PTH100
    return source


@dataclass(frozen=True, repr=False)
class Rows(Sequence[Row]):
    """A sequence of rows kept in a temporary file, so that a large data set takes no memory."""

    _fetch: Callable[[int], Row]
    _numbers: Sequence[int]
    # How to read these rows again, in the names of the command line's settings.
    # It is empty if that is not known.
    origin: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # The places that `hold_out` has left to these rows, so that they can be split again.
    _span: tuple[float, float] = field(default=(0.0, 1.0), compare=False)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        # A database with no name is on disk, and deletes itself.
        store = sqlite3.connect("", check_same_thread=False)
        with store:
            store.execute("create table rows (row)")
            pickled = ((pickle.dumps(row),) for row in rows)
            count = store.executemany("insert into rows values (?)", pickled).rowcount

        def fetch(number: int) -> Row:
            found = store.execute("select row from rows where rowid = ?", (number + 1,))
            return pickle.loads(found.fetchone()[0])

        return cls(fetch, range(count))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, _numbers=self._numbers[index], origin={})
        return self._fetch(self._numbers[index])

    def __repr__(self) -> str:
        return f"<{len(self):,} rows>"

    def as_chat(self, system_prompt: str | None = None) -> "Rows":
        """Wraps each plain prompt in a user message.

        `system_prompt` is added where there is no system message.
        """

        def fetch(number: int) -> Row:
            row = self._fetch(number)
            messages = row["prompt"]
            if isinstance(messages, str):
                messages = [{"role": "user", "content": messages}]
            if system_prompt and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system_prompt}, *messages]
            return row | {"prompt": messages}

        return replace(self, _fetch=fetch)

    def hold_out(self, share: float = 0.1, *, exact: bool = False) -> tuple["Rows", "Rows"]:
        """Rows to train on, and about a `share` of the prompts to test on.

        A prompt's side follows from its own text, in any case or spacing. So it is the same in
        every run, and when rows are added. With `exact` the share is exact, and adding rows moves
        some prompts across.
        """
        if not 0 < share < 1:
            raise ValueError(
                f"The held-out share is {share!r}. "
                "Give one between 0 and 1, such as 0.1 for a tenth."
            )
        keys = [prompt_key(row) for row in self]
        distinct = sorted(set(keys))
        if len(distinct) < 2:
            raise ValueError(
                "All the rows have the same prompt, so none can be held out. Add other prompts."
            )
        low, high = self._span
        border = low + share * (high - low)
        count = sum(_place_of(key) < border for key in distinct)
        if exact or count in (0, len(distinct)):
            count = round(share * len(distinct))
            count = min(max(count, 1), len(distinct) - 1)  # Neither side may be empty.
        held_keys = set(distinct[:count])

        training = []
        held_out = []
        for number, key in zip(self._numbers, keys, strict=True):
            if key in held_keys:
                held_out.append(number)
            else:
                training.append(number)

        origin = {}
        if self.origin and "eval_share" not in self.origin:
            origin = {**self.origin, "eval_share": share}
            if exact:
                origin["exact_eval_share"] = True
        return (
            Rows(self._fetch, training, origin, (border, high)),
            Rows(self._fetch, held_out, origin, (low, border)),
        )

    def without(self, others: Iterable[Row]) -> "Rows":
        """The rows whose prompt is not among those of `others`."""
        taken = {prompt_key(row) for row in others}
        kept = [number for number in self._numbers if prompt_key(self._fetch(number)) not in taken]
        return replace(self, _numbers=kept, origin={})


def _place_of(key: bytes) -> float:
    """A number from 0 to 1."""
    return int.from_bytes(key, "big") / 256 ** len(key)
