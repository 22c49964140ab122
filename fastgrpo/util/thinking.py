"""Tells a reasoning model's thought from its answer, as in `<think>Is it 4? No.</think> It is 5.`"""

import re
from collections.abc import Mapping
from typing import Any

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
_TAG = re.compile(f"({'|'.join(re.escape(tag) for pair in TAGS.items() for tag in pair)})")


def split(text: str, opened: str | None = None) -> tuple[str, str, str | None]:
    """Returns the thought, the answer, and the tag of a thought that is still open at the end, if there is one.

    `opened` is the tag with which the prompt has already opened a thought. Even without it, the text before a closing
    tag that has no opening one counts as thought.
    """
    thought, answer = list[str](), list[str]()
    for part in _TAG.split(text):
        if opened and part == TAGS[opened]:
            opened = None
        elif opened:
            thought += [part] * (part != opened)
        elif part in TAGS:
            opened = part
        elif part in TAGS.values():
            thought, answer = thought + answer, []
        else:
            answer.append(part)
    return "".join(thought).strip(), " ".join(filter(None, answer)).strip(), opened


def opened_by(prompt: Any) -> str | None:
    """The tag of the thought that a prompt leaves open: at the end of its text, or in an answer that it begins."""
    if isinstance(prompt, str):
        return next((tag for tag in TAGS if prompt.rstrip().endswith(tag)), None)
    last = prompt[-1] if prompt else None
    is_begun = (
        isinstance(last, Mapping)
        and last.get("role") == "assistant"
        and isinstance(last.get("content"), str)
    )
    return split(last["content"])[2] if last and is_begun else None
