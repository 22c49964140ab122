"""The tags around a reasoning model's thought, as in `<think>Is it 4? No.</think> It is 5.`"""

import re
from collections.abc import Callable, Mapping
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
_OPENING = "|".join(map(re.escape, TAGS))
_CLOSING = "|".join(map(re.escape, TAGS.values()))
_QUOTE = "[\"'`]"
# Code and quotations, in which no mark counts. A cut may have left the last block of code open.
_LITERAL = (
    rf"```.*?```|```(?:(?!{_CLOSING}).)*\Z|\"\"\".*?\"\"\"|`[^`\n]+`"
    r"|(?<!\w)[bfr]?(?:\"(?:[^\"\n\\]|\\[^\n])*\"|'[^'\n]*')(?!\w)"
)


class Parts(NamedTuple):
    thought: str
    answer: str
    unclosed: str | None  # the opening tag of a thought that is still open at the end
    calls: list[Any]


class CallReader(NamedTuple):
    start: str  # a pattern for the mark with which a tool call begins
    # Takes the text and the end of that mark, and gives the calls and their end.
    read: Callable[[str, int], tuple[list[Any], int]]


def split(text: str, opened: str | None = None, reader: CallReader | None = None) -> Parts:
    """Reads a turn from left to right. `opened` is the tag of a thought that the prompt opened.

    Even without it, the text before a first closing tag counts as thought.
    """
    call = reader.start if reader else "(?!)"
    marks = re.compile(
        rf"(?P<call>{call})|(?<!{_QUOTE})(?P<opening>{_OPENING})"
        rf"|(?P<closing>{_CLOSING})|{_LITERAL}",
        re.DOTALL,
    )
    thoughts: list[str] = []
    answer = ""
    calls: list[Any] = []
    place = 0
    while True:
        if opened:
            end = _end_of_thought(text, place, opened)
            thoughts.append(
                text[place : end.start() if end else None].lstrip().removeprefix(opened)
            )
            if not end:
                break
            opened = None
            place = end.end()
        mark = marks.search(text, place)
        if not mark:
            answer += text[place:]
            break
        answer += text[place : mark.start()]
        place = mark.end()
        if reader and mark["call"] is not None:
            found, place = reader.read(text, place)
            calls += found
            if place == len(text):
                break
        elif mark["opening"]:
            opened = mark["opening"]
            answer += " "
        elif mark["closing"] and not (thoughts or calls):
            thoughts.append(answer)
            answer = ""
        else:
            answer += mark[0]
    return Parts("".join(thoughts).strip(), answer.strip(), opened, calls)


def _end_of_thought(text: str, place: int, opened: str) -> re.Match[str] | None:
    """A thought may leave a quotation open. So only a tag with its own quotes does not end it."""
    tag = re.escape(TAGS[opened])
    for found in re.compile(rf"({_QUOTE}){tag}\1|{tag}").finditer(text, place):
        if not found[1]:
            return found
    return None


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
