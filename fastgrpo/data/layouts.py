"""Columns that belong to a prompt though they are not its column: a passage, options or tools."""

import json
import re
import string
from collections.abc import Mapping
from typing import Any

from fastgrpo.data import chats

LABELS = {"A": string.ascii_uppercase, "0": range(1000), "1": range(1, 1000)}  # for a template

_PASSAGES = re.compile(r"body|context|passage|paragraph|article|story|table")
_OPTION_LISTS = re.compile(r"choices|options|endings|answer_choices")
_SINGLE_OPTIONS = re.compile(r"(?:option|choice|op)[_ ]?[a-e0-5]|[a-e]")


def check_nothing_is_left_out(
    record: Mapping[str, Any], column: str, prompt: Any, answer: Any
) -> None:
    """Refuses a row whose prompt lacks what another of its columns plainly has for it."""
    passages = _named(record, _PASSAGES)
    lists = _named(record, _OPTION_LISTS)
    singles = _named(record, _SINGLE_OPTIONS)
    first_label = "0" if str(answer).strip().isdecimal() else "A"
    if len(singles) < 3 or len(str(answer).strip()) != 1:
        singles = []  # They are no options, since the answer names none of them.
    others = [name for name in (*passages, *lists, *singles) if name != column]
    if not others:
        return
    shown = _words(chats.all_text(prompt))
    left_out = [name for name in others if not _is_in(shown, record[name])]
    if not left_out:
        return

    fields = [f"{{{name}}}" for name in dict.fromkeys([*passages, column])]
    fields += [f"{{{name}:{first_label}}}" for name in lists]
    labels = zip(LABELS[first_label], singles, strict=False)
    fields += [f"({label}) {{{name}}}" for label, name in labels]
    advice = f"Put it in the prompt, as with --prompt-template '{' '.join(fields)}'."
    if first_label == "0" and (lists or singles):
        advice += " If the answers count from 1, number the options so."
    raise ValueError(
        f"the model would not see the column {left_out[0]!r}. {advice} To leave it out, give "
        "allow_unseen_columns=True (--allow-unseen-columns)."
    )


def _named(record: Mapping[str, Any], pattern: re.Pattern[str]) -> list[str]:
    return [name for name in record if pattern.fullmatch(str(name).strip().casefold())]


def _is_in(shown: str, cell: Any) -> bool:
    """An option may have been given another label on its way into the prompt."""
    texts = [re.sub(r"^\(?[A-Za-z][.)]", "", text) for text in _texts(cell)]
    return all(_words(text) in shown for text in texts)


def as_options(cell: Any, first_label: str) -> str:
    """Each option on a line of its own, after a label unless it has one."""
    options = chats.unpacked(cell)
    if not isinstance(options, Mapping | list):
        raise ValueError(f"the template takes {cell!r:.60} for options. It must be a list.")
    if isinstance(options, Mapping) and {"label", "text"} <= options.keys():  # ARC's
        pairs = list(zip(options["label"], options["text"], strict=True))
    elif isinstance(options, Mapping):
        pairs = list(options.items())
    else:
        pairs = list(zip(LABELS[first_label], options, strict=False))
    if all(_has_label(str(text), str(label)) for label, text in pairs):
        return "".join(f"\n{text}" for _, text in pairs)
    return "".join(f"\n{label}. {text}" for label, text in pairs)


def _has_label(option: str, label: str) -> bool:
    """As AQuA's "A)21" has. The number 1.5 has none."""
    return bool(re.match(rf"\(?{re.escape(label)}(?:[):]|\.(?!\d))", option))


def tools_to_show(prompt: Any, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The row's `tools` as a chat template takes them, unless its prompt describes them already."""
    tools = chats.unpacked(columns.get("tools"))
    if not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
        return []
    functions = [_without_nulls(tool.get("function") or tool) for tool in tools]
    if not all(isinstance(function.get("name"), str) for function in functions):
        return []
    shown = chats.all_text(prompt)
    words = [text for each in functions for text in (each["name"], each.get("description", ""))]
    if all(text in shown or json.dumps(text) in shown for text in words):
        return []
    return [{"type": "function", "function": _with_schema(function)} for function in functions]


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """xLAM lists the parameters without a JSON Schema's object around them."""
    parameters = chats.unpacked(function.get("parameters")) or {}
    if parameters.get("type") not in ("object", "dict"):
        parameters = {"type": "object", "properties": parameters}
    return {"description": "", **function, "parameters": {"properties": {}, **parameters}}


def _without_nulls(value: Any) -> Any:
    """A data set gives every tool every key that any tool has."""
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(part) for key, part in value.items() if part is not None}


def _texts(cell: Any) -> list[str]:
    cell = chats.unpacked(cell)
    if isinstance(cell, Mapping):
        return _texts(cell["text"] if "text" in cell else list(cell.values()))
    if isinstance(cell, list | tuple):
        return [text for part in cell for text in _texts(part)]
    return [] if cell is None else [str(cell)]


def _words(text: str) -> str:
    return " ".join(text.split())
