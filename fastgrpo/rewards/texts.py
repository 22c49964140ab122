"""Gives the ready-made rewards what the model said, whoever calls them.

Our trainer passes the parsed turns as `replies`. TRL's trainer and a direct call pass only text or
messages, which are parsed here.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastgrpo.util import thinking
from fastgrpo.util.replies import Reply, assistant_message, read_message, text_of

__all__ = ["answers_of", "last_replies", "open_thoughts", "replies_of", "text_of"]


def replies_of(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[list[Reply]]:
    """For each completion, a reply for each of the model's turns. There is always at least one."""
    given = keywords.get("replies")
    if not isinstance(given, list) or len(given) != len(completions):
        given = [None] * len(completions)
    tags = open_thoughts(completions, keywords)

    result = []
    for completion, replies, opened in zip(completions, given, tags, strict=False):
        turns = _turns(completion)
        if _were_read_from(replies, turns, opened):
            result.append(replies)
        else:
            earlier = [read_message(message) for message in turns[:-1]]
            result.append([*earlier, read_message(_with_channels_apart(turns[-1]), opened)])
    return result


def last_replies(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[Reply]:
    return [replies[-1] for replies in replies_of(completions, keywords)]


def answers_of(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
    """Each completion's last turn without its thought. That is empty if the thought never ended."""
    return [reply.answer for reply in last_replies(completions, keywords)]


def open_thoughts(completions: Sequence[Any], keywords: Mapping[str, Any]) -> list[str | None]:
    """For each completion, the tag with which its prompt opened a thought.

    Only the trainer knows what a chat template adds, so its keyword comes first.
    """
    if keywords.get("open_thoughts"):
        return list(keywords["open_thoughts"])
    prompts = keywords.get("prompts") or [""] * len(completions)
    return [thinking.opened_by(prompt) for prompt in prompts]


def _turns(completion: Any) -> list[Mapping[str, Any]]:
    """The assistant's messages, or an empty one if there are none."""
    if isinstance(completion, str):
        return [assistant_message(completion)]
    turns = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return turns or [assistant_message("")]


def _with_channels_apart(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """TRL decodes gpt-oss's turn without its special tokens: "analysisEasy.assistantfinalParis"."""
    found = re.fullmatch(r"analysis(?=[A-Z])(.*?)(?:assistantfinal(.*))?", text_of(message), re.S)
    if not found:
        return message
    return {**message, "reasoning_content": found[1], "content": found[2] or ""}


def _were_read_from(replies: object, turns: list[Mapping[str, Any]], opened: str | None) -> bool:
    """False if `replies` is a column of the data, or if a wrapper has changed the completion."""
    if not isinstance(replies, list) or not all(isinstance(reply, Reply) for reply in replies):
        return False
    return [reply.message for reply in replies] == turns and replies[-1].opened == opened
