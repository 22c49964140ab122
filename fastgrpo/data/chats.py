"""Conversations as people store them: as messages, in ShareGPT's form, or as text in a cell."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastgrpo.util.replies import text_of

_LOOKS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
# `datasets` writes a list as NumPy prints it, with no commas between the items.
# The first group matches a whole string, so that braces inside it are left alone.
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def is_chat(value: Any) -> bool:
    """A message that calls tools needs no content."""
    if _all_have(value, {"from", "value"}):
        return True
    if not _all_have(value, {"role"}):
        return False
    return all("content" in message or "tool_calls" in message for message in value)


def as_messages(value: Any) -> Any:
    """A conversation as messages with `role` and `content`. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        parsed = from_cell(value)
        if is_chat(parsed):
            value = parsed
        elif parsed is None and _LOOKS_LIKE_A_CHAT.match(value) and value.rstrip().endswith("]"):
            raise ValueError(
                f"the prompt {value!r:.60} looks like messages, but cannot be read as a list. "
                "Save the data as JSONL."
            )
    if _all_have(value, {"from", "value"}) and not _all_have(value, {"role", "content"}):
        return _from_sharegpt(value)
    return value


def all_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(text_of(message) for message in prompt)


def _from_sharegpt(turns: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    called = "tool"
    for turn in turns:
        role = _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
        message = {"role": role, "content": turn["value"]}
        if role == "function_call":
            message = {"role": "assistant", "content": "", "tool_calls": _calls(turn["value"])}
            called = message["tool_calls"][0]["function"]["name"]
        elif role == "tool":
            message["name"] = called
        messages.append(message)
    return messages


def _calls(value: Any) -> list[dict[str, Any]]:
    parsed = from_cell(value) if isinstance(value, str) else value
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not _all_have(calls, {"name"}):
        raise ValueError(
            f"the function_call {value!r:.60} cannot be read. Write it as JSON, with a name and "
            "arguments."
        )
    return [standard_call(call) for call in calls]


def standard_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call of the data's, as chat templates take it."""
    function = call.get("function", call)
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # OpenAI's format holds them as JSON text.
        arguments = from_cell(arguments)
    function = {"name": function.get("name"), "arguments": arguments or {}}
    return {"type": "function", "function": function}


def from_cell(text: str) -> Any:
    """The value in a table's cell, written as JSON or as Python prints it. Otherwise None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "}, {", text.strip()))
    return None


def unpacked(cell: Any) -> Any:
    """The list or dict that a cell holds as text or as an array. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        parsed = from_cell(cell)
        return parsed if isinstance(parsed, list | dict) else cell
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _all_have(value: object, keys: set[str]) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, Mapping) and keys <= message.keys() for message in value)
