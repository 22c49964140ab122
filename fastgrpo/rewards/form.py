"""Rewards for a completion's form: its tags and its length."""

import re
from collections.abc import Sequence
from typing import Any

from fastgrpo.rewards.texts import last_replies
from fastgrpo.util.replies import Reply


def tag_format(
    completions: Sequence[Any], *, tag_names: Sequence[str] = ("think", "answer"), **keywords: Any
) -> list[float]:
    """1 if the completion is one non-empty block for each tag, in order, else 0.

    Only white space may stand around the blocks. If the chat template has opened the thought, its
    tag counts as written.
    """
    marks = []
    for name in tag_names:
        marks += [f"<{name}>", f"</{name}>"]
    pattern = re.compile(f"({'|'.join(map(re.escape, marks))})")

    def is_well_formed(text: str) -> bool:
        parts = pattern.split(text)  # outside, opening tag, inside, closing tag, outside, ...
        has_text_outside = any(part.strip() for part in parts[::4])
        are_all_filled = all(part.strip() for part in parts[2::4])
        return parts[1::2] == marks and are_all_filled and not has_text_outside

    def text_to_judge(reply: Reply) -> str:
        """A thought that the template has opened is left out, unless it is among the tags."""
        if reply.opened and reply.opened not in marks:
            return reply.answer
        return reply.tagged_text

    texts = map(text_to_judge, last_replies(completions, keywords))
    return [float(is_well_formed(text)) for text in texts]


def length_penalty(
    completion_ids: Sequence[Sequence[int]],
    *,
    free_tokens: int = 0,
    max_tokens: int = 512,
    **_: Any,
) -> list[float]:
    """0 for up to `free_tokens` tokens, falling in a straight line to -1 at `max_tokens`."""
    if not 0 <= free_tokens < max_tokens:
        raise ValueError(
            f"free_tokens={free_tokens} must be at least 0 and below max_tokens={max_tokens}"
        )
    return [
        max(-1.0, min(0.0, (free_tokens - len(ids)) / (max_tokens - free_tokens)))
        for ids in completion_ids
    ]
