"""Finds the records in a JSON object that holds a whole data set, as pandas and many benchmarks write it."""

from collections.abc import Iterable
from typing import Any

from fastgrpo.data.chats import is_chat
from fastgrpo.data.files import DataFile


def records_in(document: object, file: DataFile) -> Iterable[Any] | None:
    """None if `document` is one record."""
    if not (isinstance(document, dict) and document):
        return None
    values = list(document.values())
    prompts = [value for name, value in document.items() if file.is_header([name])]
    if any(isinstance(prompt, str) or is_chat(prompt) for prompt in prompts):
        return None
    if isinstance(names := document.get("columns"), list) and isinstance(
        document.get("data"), list
    ):
        return _named(
            names, document["data"], file
        )  # {"columns": ["prompt"], "data": [["a"], ["b"]]}
    if prompts and all(
        isinstance(value, dict) for value in values
    ):  # {"prompt": {"0": "a", "1": "b"}}
        keys = dict.fromkeys(key for column in values for key in column)
        return ({name: column.get(key) for name, column in document.items()} for key in keys)
    if lists := [name for name, value in document.items() if _are_records(value, file)]:
        return document[file.part(lists)]  # {"data": [{"prompt": "a"}, {"prompt": "b"}]}
    if prompts and all(
        isinstance(value, list) and len(value) == len(values[0]) for value in values
    ):
        return _named(list(document), zip(*values, strict=True), file)  # {"prompt": ["a", "b"]}
    return (
        values if _are_records(values, file) else None
    )  # {"0": {"prompt": "a"}, "1": {"prompt": "b"}}


def _are_records(value: object, file: DataFile) -> bool:
    return isinstance(value, list) and any(
        isinstance(each, dict) and file.is_header(each) for each in value[:1]
    )


def _named(names: list[Any], rows: Iterable[Any], file: DataFile) -> Iterable[Any]:
    for number, cells in enumerate(rows, 1):
        if isinstance(cells, list | tuple) and len(cells) != len(names):
            raise ValueError(
                f"{file.path}, item {number}: {len(cells)} values for {len(names)} columns. Give one each."
            )
        yield (
            dict(zip(map(str, names), cells, strict=True))
            if isinstance(cells, list | tuple)
            else cells
        )
