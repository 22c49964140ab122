"""Finds the records in a JSON value that holds a whole data set, as pandas and others write it."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastgrpo.data.chats import is_chat
from fastgrpo.data.files import DataFile


def records_in(document: object, file: DataFile) -> Iterable[Any] | None:
    """None if `document` is one record."""
    if isinstance(document, list):
        return document
    if not (isinstance(document, dict) and document):
        return None
    values = list(document.values())
    prompts = [value for name, value in document.items() if file.is_header([name])]
    if any(isinstance(prompt, str) or is_chat(prompt) for prompt in prompts):
        return None

    # {"columns": ["prompt"], "data": [["a"], ["b"]]}
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return _named(document["columns"], document["data"], file)

    # {"prompt": {"0": "a", "1": "b"}}
    if prompts and all(isinstance(value, dict) for value in values):
        return _from_indexed_columns(document)

    # {"data": [{"prompt": "a"}, {"prompt": "b"}]}
    lists = [name for name, value in document.items() if _are_records(value, file)]
    if lists:
        return document[file.part(lists)]

    # {"prompt": ["a", "b"]}
    if prompts and all(
        isinstance(value, list) and len(value) == len(values[0]) for value in values
    ):
        return _named(list(document), zip(*values, strict=True), file)

    # {"0": {"prompt": "a"}, "1": {"prompt": "b"}}
    if _are_records(values, file):
        return values
    return None


def _are_records(value: object, file: DataFile) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], dict) and file.is_header(value[0])


def _from_indexed_columns(columns: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    indices = dict.fromkeys(index for column in columns.values() for index in column)
    for index in indices:
        yield {name: column.get(index) for name, column in columns.items()}


def _named(names: list[Any], rows: Iterable[Any], file: DataFile) -> Iterator[Any]:
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list | tuple):
            yield cells
        elif len(cells) == len(names):
            yield dict(zip(map(str, names), cells, strict=True))
        else:
            raise ValueError(
                f"{file.path}, item {number}: {len(cells)} values for {len(names)} columns. "
                "Give one each."
            )
