"""Finds out from a model's chat template in which format it writes its turns."""

import copy
import importlib
import re
from typing import Any

from fastgrpo.episodes.call_syntax import SYNTAXES
from fastgrpo.episodes.channels import Channels, layout_of
from fastgrpo.episodes.chat import DUMMY_USER, MARK, Chat
from fastgrpo.episodes.formats import CallsInText, ReplyFormat, ResponseTemplate, Turn
from fastgrpo.util.replies import ToolCall


def plain_format(chat: Chat) -> ReplyFormat:
    """For a task without tools."""
    layout = layout_of(chat)
    return Channels(chat, layout) if layout else ReplyFormat(chat)


def tool_format(chat: Chat) -> ReplyFormat:
    """One of our formats, or else the tokenizer's own `response_template`, or else TRL's.

    One of ours is chosen if it can read back a call that the chat template has written.
    """
    example = _example_call(chat)
    layout = layout_of(chat)
    if layout:
        return Channels(chat, layout)
    for syntax in SYNTAXES.values():
        candidate = CallsInText(chat, syntax)
        if candidate.parse(example).tool_calls == [ToolCall("look", {"text": MARK})]:
            return candidate
    if _has_response_template(chat.tokenizer):
        return ResponseTemplate(chat, chat.tokenizer)
    return ResponseTemplate(chat, _with_template_from_trl(chat))


def _example_call(chat: Chat) -> Turn:
    """A call as the template writes it."""
    if chat.call_style is None:
        raise ValueError(
            "This model's chat template cannot write a tool call and its result. Use a model that "
            "was trained with tools, such as Qwen3, or pass the task as environment=, which works "
            "with any chat template."
        )
    conversation = chat.render([DUMMY_USER, chat.dummy_call("look")])
    _, _, text = conversation.rpartition(DUMMY_USER["content"])
    endings = "|".join(re.escape(chat.tokenizer.decode([token])) for token in chat.endings)
    text = re.sub(rf"({endings})\s*$", "", text)
    return Turn(context=(), ids=chat.encode(text), text=text, opened=None)


def _has_response_template(tokenizer: Any) -> bool:
    if not hasattr(tokenizer, "parse_response"):
        return False
    return any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))


def _with_template_from_trl(chat: Chat) -> Any:
    """A copy of the tokenizer. A newer TRL may know the format of a newer family."""
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = chat.template_kwargs.get("chat_template", tokenizer.chat_template)
    try:
        return importlib.import_module("trl.chat_template_utils").add_response_schema(tokenizer)
    except (ImportError, ValueError):
        raise ValueError(
            "fastgrpo cannot read tool calls in this chat template's format. Install a recent TRL, "
            "which may know it, or set tokenizer.response_template as transformers' guide to "
            "response parsing describes."
        ) from None
