"""The tags around a reasoning model's thought, as in `<think>Is it 4? No.</think> It is 5.`"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# How models and common system prompts open a thought, and how they close it.
TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
}
ALL_TAGS = (*TAGS, *TAGS.values())
_TAG = re.compile(f"({'|'.join(map(re.escape, ALL_TAGS))})")


class Parts(NamedTuple):
    thought: str
    answer: str
    unclosed: str | None  # the opening tag of a thought that is still open at the end


def split(text: str, opened: str | None = None) -> Parts:
    """`opened` is the tag with which the prompt has already opened a thought.

    Even without it, the text before a closing tag that has no opening one counts as thought.
    """
    thought: list[str] = []
    answer: list[str] = []
    for part in _TAG.split(text):
        if opened:
            if part == TAGS[opened]:
                opened = None
            elif part != opened:
                thought.append(part)
        elif part in TAGS:
            opened = part
        elif part in TAGS.values():
            thought += answer
            answer = []
        elif part:
            answer.append(part)
    return Parts("".join(thought).strip(), " ".join(answer).strip(), opened)


def opened_by(prompt: Any) -> str | None:
    """The tag of a thought that the prompt leaves open.

    A text opens one by ending with the tag, and messages by ending with an unfinished answer.
    """
    if isinstance(prompt, str):
        text = prompt.rstrip()
        for tag in TAGS:
            if text.endswith(tag):
                return tag
        return None
    if not prompt:
        return None
    last = prompt[-1]
    is_answer = isinstance(last, Mapping) and last.get("role") == "assistant"
    if is_answer and isinstance(last.get("content"), str):
        return split(last["content"]).unclosed
    return None
