"""Finds a record's prompt and answer columns, and rejects a record in which they are invalid or ambiguous."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastgrpo.data.json_records import MAX_DEPTH, TOO_DEEP
from fastgrpo.data.lines import MAX_CHARACTERS, TOO_LONG

Row = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # A column with the first name wins over the others.
    flag: str
    is_required: bool

    def matches(self, columns: Iterable[str]) -> list[str]:
        """The columns that have one of these names, ignoring case and surrounding spaces."""
        names = [name.casefold() for name in self.names]
        return [column for column in columns if column.strip().casefold() in names]

    def find(self, record: Mapping[str, Any]) -> str | None:
        if self.names[0] in record:
            return self.names[0]
        found = self.matches(record)
        found = [column for column in found if column.strip().casefold() == self.names[0].casefold()] or found
        if len(filled := [column for column in found if not _is_blank(record[column])]) > 1:
            raise ValueError(f"both {filled[0]!r} and {filled[1]!r} are filled in. Choose one with {self.flag}.")
        if self.is_required and not found:
            raise ValueError(
                f"none of the columns {list(record)!r:.300} is {' or '.join(self.names)}. Name one with {self.flag}."
            )
        return next(iter(filled or found), None)


@dataclass(frozen=True)
class Columns:
    prompt: Column
    answer: Column

    @classmethod
    def named(cls, prompt: str | None, answer: str | None) -> "Columns":
        prompts = ("prompt", "question", "problem", "instruction", "query", "input", "messages")
        answers = ("answer", "solution", "ground_truth", "target")
        return cls(
            Column((prompt,) if prompt else prompts, "--prompt-column", is_required=True),
            Column((answer,) if answer else answers, "--answer-column", is_required=bool(answer)),
        )

    def row(self, record: object) -> Row | None:
        """The record with `prompt`, and with `answer` if it has one. None if it is blank."""
        if not isinstance(record, Mapping):
            raise ValueError(f'found {record!r:.60}. Each record must be an object, like {{"prompt": "..."}}.')
        if all(map(_is_blank, record.values())):
            return None
        if _size(record, MAX_DEPTH) > MAX_CHARACTERS:
            raise ValueError(TOO_LONG)
        prompt, answer = self.prompt.find(record), self.answer.find(record)
        assert prompt is not None
        row = {**record, "prompt": _prompt(record[prompt], allow_prefill=prompt != "messages")}
        return row if answer is None else row | {"answer": record[answer]}


def _prompt(value: Any, *, allow_prefill: bool) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):  # A table holds a conversation as JSON.
        with suppress(ValueError, RecursionError):
            value = parsed if _is_chat(parsed := json.loads(value)) else value
    if _is_blank(value) or not (isinstance(value, str) or _is_chat(value)):
        raise ValueError(f"the prompt is {value!r:.60}. It must be text, or a list of messages with role and content.")
    texts = [value] if isinstance(value, str) else [str(message["content"]) for message in value]
    if any(map(_SURROGATE.search, texts)):
        raise ValueError("the prompt has half of a character, such as an emoji that was cut in two. Remove that.")
    if not (isinstance(value, str) or allow_prefill) and value[-1]["role"] == "assistant":
        raise ValueError(
            "the messages end with the assistant's answer, so the model would see it in the prompt. "
            "Move it to an 'answer' column, or name another column with --prompt-column."
        )
    return value


def _is_chat(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in value)
    )


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _size(value: object, levels: int) -> int:
    """The approximate size in characters. Raises if the value is nested more than `levels` deep."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if not levels:
        raise ValueError(TOO_DEEP)
    return sum(_size(part, levels - 1) for part in (value.values() if isinstance(value, dict) else value))
