"""Finds a record's prompt and answer columns, and refuses invalid or ambiguous ones."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any, NamedTuple

from fastgrpo.data import chats, layouts
from fastgrpo.data.files import MAX_DEPTH, TOO_DEEP, too_long
from fastgrpo.data.tables import Unreadable

Row = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
WHOLE_CHATS = ("messages", "conversations", "conversation")  # These may end with the answer.
_PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input", "messages")
_ANSWERS = ("answer", "final_answer", "solution", "ground_truth", "target")
# verl's, SQuAD's, xLAM's, ARC's and Alpaca's
_LAST_ANSWERS = ("reward_model.ground_truth", "answers.text", "answers", "answerKey", "output")


class _Piece(NamedTuple):
    """A piece of a prompt template."""

    text: str
    column: str | None  # that follows the text
    first_label: str | None  # if that column is a list of options


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # A column with the first name wins over the others.
    flag: str
    is_required: bool
    last_resorts: tuple[str, ...] = ()  # for a record that has none of `names`

    def find(self, record: Mapping[str, Any]) -> str | None:
        if self.names[0] in record:
            return self.names[0]
        found = self._candidates(record)
        filled = [column for column in found if not _is_blank(record[column])]
        whole = _holding_the_others(record, filled) if self.is_required else None
        if whole:
            return whole
        if len({str(record[column]) for column in filled}) > 1:
            first, second = filled[:2]
            advice = f"Choose one with {self.flag}"
            if "prompt" in self.flag:
                advice += f", or join them with --prompt-template '{{{first}}} {{{second}}}'"
            raise ValueError(f"both {first!r} and {second!r} are filled in. {advice}.")
        if filled:
            return filled[0]
        if found:
            return found[0]
        if self.is_required:
            raise ValueError(
                f"none of the columns {list(record)!r:.300} is {' or '.join(self.names)}. "
                f"Name one with {self.flag}."
            )
        return None

    def _candidates(self, record: Mapping[str, Any]) -> list[str]:
        final = [name for name in self.names if name == "final_answer"]  # It outranks a solution.
        for names in (self.names[:1], final, self.names, *([x] for x in self.last_resorts)):
            found = _matching(record, names)
            if found:
                return found
        return []


@dataclass(frozen=True)
class Columns:
    prompt: Column
    answer: Column
    template: list[_Piece]
    max_characters: int
    allows_unseen: bool = False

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
        if prompt:
            prompts = Column((prompt,), "--prompt-column", is_required=True)
        else:
            prompts = Column(
                _PROMPTS, "--prompt-column", is_required=True, last_resorts=WHOLE_CHATS
            )
        if answer:
            answers = Column((answer,), "--answer-column", is_required=True)
        else:
            answers = Column(
                _ANSWERS, "--answer-column", is_required=False, last_resorts=_LAST_ANSWERS
            )
        pieces = _pieces(template) if template else []
        return cls(prompts, answers, pieces, max_characters)

    def is_header(self, cells: Iterable[str]) -> bool:
        names = self._template_columns() or [*self.prompt.names, *self.prompt.last_resorts]
        outermost = [name.partition(".")[0] for name in names]  # `meta` for `meta.question`
        return bool(_matching(cells, names + outermost))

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
        view = _nested(record, self._dotted_names()) | dict(record)
        answer_column = self.answer.find(view)
        answer: Row = {}
        if answer_column is not None:
            answer["answer"] = _readable(view, answer_column)

        if self.template:
            prompt: Any = "".join(
                piece.text + _field(view, piece, answer_column) for piece in self.template
            )
            _check(prompt)
        else:
            prompt, answer = self._from_its_column(view, answer)
        plain = {name: _plain(value) for name, value in record.items()}
        return {**plain, "prompt": prompt, **answer}

    def _from_its_column(self, record: Mapping[str, Any], answer: Row) -> tuple[Any, Row]:
        """The prompt, and the answer, which a conversation's last message may be."""
        prompt: Any = _alpaca(record) if self.prompt.names == _PROMPTS else None
        column = "instruction" if prompt else self.prompt.find(record)
        assert column is not None
        if not prompt:
            prompt = chats.as_messages(_readable(record, column))
            prompt, answer = _without_answer(prompt, column, answer)
            prompt = _with_system(prompt, record.get("system"))
        _check(prompt)
        if not self.allows_unseen:
            layouts.check_nothing_is_left_out(record, column, prompt, answer.get("answer"))
        return prompt, answer

    def _template_columns(self) -> list[str]:
        return [piece.column for piece in self.template if piece.column]

    def _dotted_names(self) -> list[str]:
        names = [*self.prompt.names, *self.answer.names, *self.answer.last_resorts]
        return [name for name in names + self._template_columns() if "." in name]


def _matching(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that have one of these names, ignoring case and surrounding spaces."""
    wanted = {name.casefold() for name in names}
    return [column for column in columns if column.strip().casefold() in wanted]


def _pieces(template: str) -> list[_Piece]:
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        parts = []
    names_a_column = any(name for _, name, _, _ in parts)
    has_other_fields = any(
        name == "" or (spec and spec not in layouts.LABELS) or conversion
        for _, name, spec, conversion in parts
    )
    if not names_a_column or has_other_fields:
        raise ValueError(
            f"The prompt template {template!r} must name columns in braces, as in "
            "'{context} {question}'. Write any other brace twice."
        )
    return [_Piece(text, name, spec) for text, name, spec, _ in parts]


def _field(record: Mapping[str, Any], piece: _Piece, answer_column: str | None) -> str:
    """The text that takes the place of `{name}` in a prompt template."""
    name = piece.column
    if name is None:
        return ""
    flag = "the prompt template, where other braces are written twice"
    column = Column((name,), flag, is_required=True).find(record)
    assert column is not None
    # In puzzles such as Countdown, the target is given.
    if column == answer_column and column.casefold() != "target":
        raise ValueError(
            f"the prompt template has the answer, {column!r}, so the model would see it. "
            "Leave that out."
        )
    if record[column] is None:
        return ""
    if piece.first_label:
        return layouts.as_options(_readable(record, column), piece.first_label)
    return str(_readable(record, column))


def _readable(record: Mapping[str, Any], column: str) -> Any:
    cell = record[column]
    if isinstance(cell, Unreadable):
        raise ValueError(f"the cell under {column!r} {cell.reason}.")
    return cell


def _plain(cell: Any) -> Any:
    return str(cell) if isinstance(cell, Unreadable) else cell


def _holding_the_others(record: Mapping[str, Any], columns: list[str]) -> str | None:
    """The column whose text has all the others' in it, as OpenR1's messages have its problem."""
    if len(columns) < 2:
        return None
    texts = {}
    for column in columns:
        value = chats.as_messages(record[column])
        texts[column] = " ".join(
            chats.all_text(value if chats.is_chat(value) else str(value)).split()
        )
    longest = max(texts, key=lambda column: len(texts[column]))
    return longest if all(text in texts[longest] for text in texts.values()) else None


def _with_system(prompt: Any, system: object) -> Any:
    """ShareGPT keeps the system message in a column of its own."""
    if not (chats.is_chat(prompt) and isinstance(system, str) and system.strip()):
        return prompt
    if prompt[0]["role"] == "system":
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def _nested(record: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The values that paths such as `reward_model.ground_truth` lead to."""
    found = {}
    for path in paths:
        value: Any = record
        for key in path.split("."):
            if isinstance(value, str):
                value = chats.from_cell(value)
            if not (isinstance(value, Mapping) and key in value):
                break
            value = value[key]
        else:
            found[path] = value
    return found


def _alpaca(record: Mapping[str, Any]) -> str | None:
    """An instruction and its input, if those two are all the prompt that the record has."""
    filled = {}
    for name, value in record.items():
        if not _is_blank(value):
            filled[name.strip().casefold()] = value
    if filled.keys() & _PROMPTS != {"instruction", "input"}:
        return None
    if not isinstance(filled["instruction"], str):
        return None
    return f"{_readable(filled, 'instruction')}\n\n{_readable(filled, 'input')}"


def _without_answer(prompt: Any, column: str, answer: Row) -> tuple[Any, Row]:
    """Moves the assistant's last message out of the prompt, if that message is the answer.

    It is the answer in a column of whole conversations, or if it equals the answer's column.
    Otherwise it is the beginning of the reply, and stays.
    """
    if not chats.is_chat(prompt) or prompt[-1]["role"] != "assistant":
        return prompt, answer
    calls = [chats.standard_call(call)["function"] for call in prompt[-1].get("tool_calls") or ()]
    last = calls or prompt[-1].get("content")
    answer_text = str(answer.get("answer", "")).strip()
    repeats_answer = answer_text != "" and str(last).strip() == answer_text
    if column.strip().casefold() not in WHOLE_CHATS and not repeats_answer:
        return prompt, answer
    if len(prompt) == 1:
        raise ValueError(
            "the messages hold only the assistant's answer. Add the user's message before it."
        )
    if _is_blank(answer.get("answer")):
        answer = {"answer": last}
    return prompt[:-1], answer


def _check(prompt: Any) -> None:
    if _is_blank(prompt) or not (isinstance(prompt, str) or chats.is_chat(prompt)):
        raise ValueError(
            f"the prompt is {prompt!r:.60}. "
            "It must be text, or a list of messages with role and content."
        )
    messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
    if any(_SURROGATE.search(str(message.get("content"))) for message in messages):
        raise ValueError(
            "the prompt has half of a character, such as an emoji that was cut in two. Remove that."
        )


def _is_blank(value: object) -> bool:
    if isinstance(value, Unreadable):
        return False
    return value is None or (isinstance(value, str) and not value.strip())


def _size(value: object, levels: int) -> int:
    """The approximate size in characters. Raises if it is nested more than `levels` deep."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if not levels:
        raise ValueError(TOO_DEEP)
    parts = value.values() if isinstance(value, dict) else value
    return sum(_size(part, levels - 1) for part in parts)
