"""Formats in which a turn is several messages, whose headers say what each is, as gpt-oss's is."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastgrpo.episodes.call_syntax import SYNTAXES, Json, Schemas, Syntax
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.formats import ReplyFormat, Turn, split_calls, with_standard_calls
from fastgrpo.util.replies import Reply, assistant_message


@dataclass(frozen=True)
class Layout:
    start: str  # the token that begins a message
    header: str  # a pattern for what follows it, up to the message's text
    ends: tuple[str, ...]  # the tokens that may end a message
    thought: str  # a pattern that a thought's header has
    recipient: str  # one that a call's header has, with the tool's name as its group
    syntax: Syntax | None  # of a call's text. Without one, that is the arguments in JSON.
    next_message: str  # ends a thought, and begins another message of the model's
    answer: str  # the header of the answer, after that


_LAYOUTS = (
    Layout(
        start="<|start|>",
        header=r".*?<\|message\|>",
        ends=("<|end|>", "<|return|>", "<|call|>"),
        thought=r"<\|channel\|>analysis",
        recipient=r"\bto=(?:functions\.)?([^\s<]+)",
        syntax=None,
        next_message="<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
    Layout(
        start="<|start|>",
        header=r".*?<\|message\|>",
        ends=("<|eom|>", "<|eot|>"),
        thought=r"\bto=self\b",
        recipient=r"\bto=(?!(?:self|user)\b)([^\s<]+)",
        syntax=SYNTAXES["Muse"],
        next_message="<|eom|><|start|>assistant",
        answer=" to=user<|message|>",
    ),
    Layout(
        start="<|message_model|>",
        header=r".*?<\|content_\w+\|>",
        ends=("<|end_message|>", "<|content_model_end_sampling|>"),
        thought=r"<\|content_thinking\|>",
        recipient=r"([^\s<>]*)<\|content_invoke_tool_json\|>",
        syntax=Json(r"\A", "", r"\Z", arguments_key="args"),
        next_message="<|end_message|><|message_model|>",
        answer="<|content_text|>",
    ),
)


class _Part(NamedTuple):
    header: str
    text: str
    has_ended: bool


def layout_of(chat: Chat) -> Layout | None:
    template = chat.template_text
    for layout in _LAYOUTS:
        if all(token in template for token in (layout.start, *layout.ends)):
            return layout
    return None


class Channels(ReplyFormat):
    """The headers' tokens are special, so plain decoding would run the messages together.

    A reply's message has only the answer as its content.
    """

    def __init__(self, chat: Chat, layout: Layout) -> None:
        super().__init__(chat)
        self._layout = layout

    def parse(self, turn: Turn, schemas: Schemas = ()) -> Reply:
        parts = self._parts(turn)
        if parts is None:
            return super().parse(turn)
        thoughts = [part.text for part in parts if self._is_thought(part)]
        said = [part for part in parts if not self._is_thought(part)]
        answer = "\n".join(part.text for part in said if not self._recipient(part)).strip()
        message = assistant_message(answer)
        thought = "\n".join(thoughts).strip()
        if thought:
            message["reasoning_content"] = thought

        call_error = None
        try:
            message = with_standard_calls(message, self._calls(said, schemas))
        except ValueError as error:
            call_error = str(error)
        return Reply(
            token_ids=turn.ids,
            text=self._chat.tokenizer.decode(turn.ids),
            thought=thought,
            answer=answer,
            is_thought_open=self._is_thinking(parts),
            message=message,
            call_error=call_error,
        )

    def closing(self, turn: Turn, schemas: Schemas = ()) -> str:
        parts = self._parts(turn)
        if parts is None:
            return super().closing(turn)
        if not self._is_thinking(parts):
            return ""
        if schemas:  # The model may go on with a call.
            return self._layout.next_message
        return self._layout.next_message + self._layout.answer

    def _parts(self, turn: Turn) -> list[_Part] | None:
        """None for a plain prompt, which has begun no message."""
        layout = self._layout
        begun = self._begun(turn.context)
        if begun is None:
            return None
        whole = begun + self._chat.tokenizer.decode(turn.ids)
        if turn.stop:
            whole = begun + whole[len(begun) :].partition(turn.stop)[0]
        ends = "|".join(map(re.escape, layout.ends))
        pattern = re.compile(rf"({layout.header})(.*?)(?:((?:{ends})+)|\Z)", re.DOTALL)
        parts = []
        for found in pattern.finditer(whole):
            text = whole[max(found.start(2), len(begun)) : found.end(2)]
            parts.append(_Part(found[1], text, has_ended=bool(found[3])))
        return parts

    def _begun(self, context: Sequence[int]) -> str | None:
        """As much of the turn's first message as the prompt has."""
        start = self._chat.encode(self._layout.start)[-1]
        for place in reversed(range(len(context))):
            if context[place] == start:
                return self._chat.tokenizer.decode(context[place + 1 :])
        return None

    def _recipient(self, part: _Part) -> str | None:
        found = re.search(self._layout.recipient, part.header)
        return (found[1] or "?") if found else None

    def _is_thought(self, part: _Part) -> bool:
        return bool(re.search(self._layout.thought, part.header)) and not self._recipient(part)

    def _is_thinking(self, parts: Sequence[_Part]) -> bool:
        return bool(parts) and self._is_thought(parts[-1]) and not parts[-1].has_ended

    def _calls(self, parts: Sequence[_Part], schemas: Schemas) -> Iterator[Any]:
        for part in parts:
            name = self._recipient(part)
            if name and self._layout.syntax:
                yield from split_calls(part.text, None, self._layout.syntax, schemas).calls
            elif name:
                yield {"name": name, "arguments": json.loads(part.text)}
