"""`Reply`: one turn of the model's, in the parts that games, tools and rewards read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastgrpo.util import thinking


class ToolCall(NamedTuple):
    name: str
    arguments: Any  # a dict, unless the model wrote something else


class Reply(NamedTuple):
    """It is a tuple so that a reward function can still send its arguments away as JSON."""

    token_ids: tuple[int, ...]  # empty if only the text is known, as under TRL's trainer
    text: str  # the whole turn, as the model wrote it
    thought: str
    answer: str  # the text without thoughts and tool calls
    is_thought_open: bool  # The turn ended in the middle of a thought.
    # The turn as a reward function finds it in `completions`. In an episode with tools, the thought
    # and the calls have keys of their own. Otherwise the content is the whole text.
    message: dict[str, Any]
    # The tag, if the message's content begins inside a thought that the prompt opened.
    opened: str | None = None
    call_error: str | None = None  # why a malformed tool call could not be read

    @property
    def tool_calls(self) -> list[ToolCall]:
        functions = [call["function"] for call in self.message.get("tool_calls") or ()]
        return [ToolCall(function["name"], function["arguments"]) for function in functions]

    @property
    def tagged_text(self) -> str:
        """The message with its thought between tags, even if the prompt wrote the opening one."""
        return _tagged_text(self.message, self.opened)


def read_message(
    message: Mapping[str, Any], opened: str | None = None, token_ids: tuple[int, ...] = ()
) -> Reply:
    """The reply in a message of the assistant's. `opened` is the tag that the prompt left open."""
    text = text_of(message)
    thought = message.get("reasoning_content")
    if thought:  # Its format has taken the thought out already.
        parts = thinking.Parts(thought.strip(), text.strip(), unclosed=None, calls=[])
    else:
        parts = thinking.split(text, opened)
    return Reply(
        token_ids=token_ids,
        text=text,
        thought=parts.thought,
        answer=parts.answer,
        is_thought_open=parts.unclosed is not None,
        message=dict(message),
        opened=opened,
    )


def assistant_message(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def text_of(message: Mapping[str, Any]) -> str:
    """A message's content, which is text or a list of blocks."""
    content = message.get("content") or ""
    if not isinstance(content, list | tuple):
        return str(content)
    blocks = [block if isinstance(block, Mapping) else {"text": block} for block in content]
    return "".join(str(block.get("text") or "") for block in blocks)


def _tagged_text(message: Mapping[str, Any], opened: str | None) -> str:
    text = text_of(message)
    thought = message.get("reasoning_content")
    if thought:
        return f"<think>{thought}</think>{text}"
    if opened and not text.lstrip().startswith(opened):
        return opened + text
    return text
