"""Finds a record's prompt and answer columns, and rejects a record in which they are invalid or ambiguous."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from fastgrpo.data import chats
from fastgrpo.data.files import too_long
from fastgrpo.data.json_records import MAX_DEPTH, TOO_DEEP

Row = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
WHOLE_CHATS = ("messages", "conversations", "conversation")  # These may end with the answer.
_PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input", "messages")
_ANSWERS = ("answer", "solution", "ground_truth", "target")


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # A column with the first name wins over the others.
    flag: str
    is_required: bool
    last_resorts: tuple[str, ...] = ()  # for a record that has none of `names`

    def matches(self, columns: Iterable[str]) -> list[str]:
        """The columns that have one of these names, ignoring case and surrounding spaces."""
        names = [name.casefold() for name in self.names]
        return [column for column in columns if column.strip().casefold() in names]

    def find(self, record: Mapping[str, Any]) -> str | None:
        if self.names[0] in record:
            return self.names[0]
        found = (
            self.matches(record)
            or [c for c in record if c.strip().casefold() in self.last_resorts][:1]
        )
        found = [
            column for column in found if column.strip().casefold() == self.names[0].casefold()
        ] or found
        if len(filled := [column for column in found if not _is_blank(record[column])]) > 1:
            join = f", or join them with --prompt-template '{{{filled[0]}}} {{{filled[1]}}}'" * (
                "prompt" in self.flag
            )
            raise ValueError(
                f"both {filled[0]!r} and {filled[1]!r} are filled in. Choose one with {self.flag}{join}."
            )
        if self.is_required and not found:
            raise ValueError(
                f"none of the columns {list(record)!r:.300} is {' or '.join(self.names)}. Name one with {self.flag}."
            )
        return next(iter(filled or found), None)


@dataclass(frozen=True)
class Columns:
    prompt: Column
    answer: Column
    template: list[tuple[str, str | None]]  # pieces of text, each followed by a column
    max_characters: int

    @classmethod
    def named(
        cls, prompt: str | None, answer: str | None, template: str | None, max_characters: int
    ) -> "Columns":
        if prompt and template:
            raise ValueError(
                "A prompt column and a prompt template exclude each other. Give only one."
            )
        if max_characters < 1:
            raise ValueError(f"max_row_characters={max_characters!r} must be at least 1.")
        prompts = Column(_PROMPTS, "--prompt-column", True, WHOLE_CHATS)  # as ShareGPT has it
        answers = Column(
            _ANSWERS, "--answer-column", False, ("reward_model.ground_truth", "output")
        )  # verl and Alpaca
        return cls(
            Column((prompt,), prompts.flag, True) if prompt else prompts,
            Column((answer,), answers.flag, True) if answer else answers,
            _pieces(template) if template else [],
            max_characters,
        )

    def is_header(self, cells: Iterable[str]) -> bool:
        names = [name for _, name in self.template if name] or [
            *self.prompt.names,
            *self.prompt.last_resorts,
        ]
        wanted = {part.casefold() for name in names for part in (name, name.partition(".")[0])}
        return any(cell.strip().casefold() in wanted for cell in cells)

    def row(self, record: object) -> Row | None:
        """The record with `prompt`, and with `answer` if it has one. None if it is blank."""
        if not isinstance(record, Mapping):
            raise ValueError(
                f'found {record!r:.60}. Each record must be an object, like {{"prompt": "..."}}.'
            )
        if all(map(_is_blank, record.values())):
            return None
        if _size(record, MAX_DEPTH) > self.max_characters:
            raise ValueError(too_long(self.max_characters))
        names = (
            *self.prompt.names,
            *self.answer.names,
            *self.answer.last_resorts,
            *(n for _, n in self.template),
        )
        view = _nested(record, [name for name in names if name and "." in name]) | dict(record)
        answer = self.answer.find(view)
        found = {} if answer is None else {"answer": view[answer]}
        if self.template:
            prompt = "".join(text + _field(view, name, answer) for text, name in self.template)
        elif self.prompt.names == _PROMPTS and (joined := _alpaca(view)):
            prompt = joined
        else:
            column = self.prompt.find(view)
            assert column is not None
            prompt, found = _without_answer(chats.as_messages(view[column]), column, found)
        return {**record, "prompt": _checked(prompt), **found}


def _pieces(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        parts = []
    if not any(name for _, name, _, _ in parts) or any(
        name == "" or spec or how for _, name, spec, how in parts
    ):
        raise ValueError(
            f"The prompt template {template!r} must name columns in braces, as in '{{context}} {{question}}'. "
            "Write any other brace twice."
        )
    return [(text, name) for text, name, _, _ in parts]


def _field(record: Mapping[str, Any], name: str | None, answer: str | None) -> str:
    if name is None:
        return ""
    column = Column(
        (name,), "the prompt template, where other braces are written twice", True
    ).find(record)
    assert column is not None
    if (
        column == answer and column.casefold() != "target"
    ):  # In puzzles such as Countdown, the target is given.
        raise ValueError(
            f"the prompt template has the answer, {column!r}, so the model would see it. Leave that out."
        )
    return "" if record[column] is None else str(record[column])


def _nested(record: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The values that paths such as `reward_model.ground_truth` lead to."""
    found = {}
    for path in paths:
        value: Any = record
        for key in path.split("."):
            value = chats.from_cell(value) if isinstance(value, str) else value
            if not (isinstance(value, Mapping) and key in value):
                break
            value = value[key]
        else:
            found[path] = value
    return found


def _alpaca(record: Mapping[str, Any]) -> str | None:
    """An instruction and its input, if those two are all the prompt that the record has."""
    filled = {
        name.strip().casefold(): value for name, value in record.items() if not _is_blank(value)
    }
    if filled.keys() & _PROMPTS != {"instruction", "input"} or not isinstance(
        filled["instruction"], str
    ):
        return None
    return f"{filled['instruction']}\n\n{filled['input']}"


def _without_answer(prompt: Any, column: str, found: Row) -> tuple[Any, Row]:
    """The last message of a whole conversation is its answer. In another column it may begin the answer, and stays."""
    if not chats.is_chat(prompt) or prompt[-1]["role"] != "assistant":
        return prompt, found
    last = prompt[-1].get("content")
    if (
        column.strip().casefold() in WHOLE_CHATS
        or str(last).strip() == str(found.get("answer", "")).strip() != ""
    ):
        if len(prompt) == 1:
            raise ValueError(
                "the messages hold only the assistant's answer. Add the user's message before it."
            )
        return prompt[:-1], {"answer": last} if _is_blank(found.get("answer")) else found
    return prompt, found


def _checked(value: Any) -> Any:
    if _is_blank(value) or not (isinstance(value, str) or chats.is_chat(value)):
        raise ValueError(
            f"the prompt is {value!r:.60}. It must be text, or a list of messages with role and content."
        )
    texts = (
        [value] if isinstance(value, str) else [str(message.get("content")) for message in value]
    )
    if any(map(_SURROGATE.search, texts)):
        raise ValueError(
            "the prompt has half of a character, such as an emoji that was cut in two. Remove that."
        )
    return value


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
    return sum(
        _size(part, levels - 1) for part in (value.values() if isinstance(value, dict) else value)
    )
