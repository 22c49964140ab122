"""Conversations as people store them: as messages, in ShareGPT's form, or as text in a cell."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_LOOKS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
# `datasets` writes a list as NumPy prints it, with no commas between the items.
# The first group matches a whole string, so that braces inside it are left alone.
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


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
        return [_from_sharegpt(turn) for turn in value]
    return value


def _from_sharegpt(turn: Mapping[str, Any]) -> dict[str, Any]:
    role = _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
    return {"role": role, "content": turn["value"]}


def from_cell(text: str) -> Any:
    """The value in a table's cell, written as JSON or as Python prints it. Otherwise None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "}, {", text.strip()))
    return None


def _all_have(value: object, keys: set[str]) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, Mapping) and keys <= message.keys() for message in value)
