"""Conversations as people store them: as messages, in ShareGPT's form, or as text in a table's cell."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_LOOKS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
# `datasets` writes a list as NumPy prints it, with no commas between the items. Strings are matched to be skipped.
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


def is_chat(value: Any) -> bool:
    """A message that calls tools needs no content."""
    has_roles = _all_have(value, {"role"}) and all(
        "content" in m or "tool_calls" in m for m in value
    )
    return has_roles or _all_have(value, {"from", "value"})


def as_messages(value: Any) -> Any:
    """A conversation as a list of messages with `role` and `content`. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        if is_chat(parsed := from_cell(value)):
            value = parsed
        elif parsed is None and _LOOKS_LIKE_A_CHAT.match(value) and value.rstrip().endswith("]"):
            raise ValueError(
                f"the prompt {value!r:.60} looks like messages, but cannot be read as a list. Save the data as JSONL."
            )
    if _all_have(value, {"from", "value"}) and not _all_have(value, {"role", "content"}):
        return [
            {"role": _SHAREGPT_ROLES.get(str(t["from"]), t["from"]), "content": t["value"]}
            for t in value
        ]
    return value


def from_cell(text: str) -> Any:
    """The list or dict that a table's cell holds, as JSON or as Python prints it. None if it holds neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "}, {", text.strip()))
    return None


def _all_have(value: object, keys: set[str]) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(m, Mapping) and keys <= m.keys() for m in value)
    )
