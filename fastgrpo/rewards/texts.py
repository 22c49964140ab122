"""Reads a completion, which is text or messages, as the ready-made rewards need it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastgrpo.util import thinking


def open_thoughts(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[str | None]:
    """For each completion, the tag with which its prompt opened a thought. A chat's template only the trainer knows."""
    prompts = keywords.get("prompts") or [""] * len(completions)
    return list(keywords.get("open_thoughts") or map(thinking.opened_by, prompts))


def whole_text(completion: Any, opened: str | None) -> str:
    """The model's last message with its thought, including the tag that the prompt wrote for it."""
    message = {"content": completion} if isinstance(completion, str) else _last_turn(completion)
    text = text_of(message)
    if thought := message.get("reasoning_content"):  # It was parsed out of the text.
        return f"<think>{thought}</think>{text}"
    return opened + text if opened and not text.lstrip().startswith(opened) else text


def answers_of(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
    """Each completion's last message without its thought. That is empty if the thought never ended."""
    return [
        thinking.split(text)[1]
        for text in map(whole_text, completions, open_thoughts(completions, keywords))
    ]


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return (
        content
        if isinstance(content, str)
        else "".join(block.get("text") or "" for block in content)
    )


def _last_turn(messages: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    return next(
        (
            message
            for message in reversed(messages)
            if message.get("role", "assistant") == "assistant"
        ),
        {},
    )
