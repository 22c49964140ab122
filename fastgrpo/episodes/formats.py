"""A format turns the tokens of a turn into a `Reply`: its thought, answer and tool calls."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.call_syntax import Schemas, Syntax
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.types import Message
from fastgrpo.util import thinking
from fastgrpo.util.replies import Reply, assistant_message, read_message

_TAIL = 12  # tokens at the end of a prompt, which hold the tag if it opens a thought


class Turn(NamedTuple):
    """A turn of the model's, before it is parsed."""

    context: TokenIds  # all that came before it
    ids: TokenIds
    text: str  # decoded, and cut at a stop string
    opened: str | None  # the tag, if the prompt or the template opened a thought for it
    stop: str | None = None  # the stop string at which `text` was cut


class ReplyFormat:
    """Text with thoughts between tags, and no tool calls."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def parse(self, turn: Turn, schemas: Schemas = ()) -> Reply:
        return read_message(assistant_message(turn.text), turn.opened, turn.ids)

    def opened_by(self, context: Sequence[int]) -> str | None:
        """The tag with which these tokens end, if it opens a thought."""
        return thinking.opened_by(self._chat.tokenizer.decode(context[-_TAIL:]))

    def closing(self, turn: Turn, schemas: Schemas = ()) -> str:
        """The text that ends the thought in which an unfinished turn stands, if it is in one."""
        tag = self._open_thought(turn, schemas)
        if tag is None:
            return ""
        return f"\n{thinking.TAGS[tag]}\n\n"

    def is_inside_a_mark(self, turn: Turn) -> bool:
        """Whether an unfinished turn stops in the middle of a character, or of a closing tag."""
        text = self._chat.tokenizer.decode(turn.ids[-_TAIL:])
        beginnings = [tag[:end] for tag in thinking.TAGS.values() for end in range(1, len(tag))]
        return text.endswith(("\N{REPLACEMENT CHARACTER}", *beginnings))

    def _open_thought(self, turn: Turn, schemas: Schemas) -> str | None:
        return thinking.split(turn.text, turn.opened).unclosed

    def has_hidden_tags(self, ids: Sequence[int]) -> bool:
        """Whether plain decoding would drop a thought's tags, because they are special tokens."""
        return not self._special_tags.keys().isdisjoint(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens, but for the tags around a thought."""
        tags = self._special_tags
        pieces: list[str] = []
        for is_tag, run in groupby(ids, key=lambda token: token in tags):
            if is_tag:
                pieces += [tags[token] for token in run]
            else:
                pieces.append(self._chat.tokenizer.decode(list(run), skip_special_tokens=True))
        return "".join(pieces)

    @cached_property
    def _special_tags(self) -> dict[int, str]:
        return {
            index: token.content
            for index, token in self._chat.tokenizer.added_tokens_decoder.items()
            if token.special and token.content in thinking.ALL_TAGS
        }


class ToolFormat(ReplyFormat, ABC):
    """A format with tool calls. As in TRL, a message has its thought and calls under own keys."""

    def parse(self, turn: Turn, schemas: Schemas = ()) -> Reply:
        """If a call is malformed, the reply is the plain text, with a `call_error`."""
        try:
            return self._reply(turn, schemas)
        except ValueError as error:
            return super().parse(turn)._replace(call_error=str(error))

    @abstractmethod
    def _reply(self, turn: Turn, schemas: Schemas) -> Reply: ...


class CallsInText(ToolFormat):
    """A format whose calls stand in the text that follows the thought."""

    def __init__(self, chat: Chat, syntax: Syntax) -> None:
        super().__init__(chat)
        self._syntax = syntax

    def _reply(self, turn: Turn, schemas: Schemas) -> Reply:
        parts = self._parts(turn, schemas)
        message = assistant_message(parts.answer)
        if parts.thought:
            message["reasoning_content"] = parts.thought
        message = with_standard_calls(message, parts.calls)
        is_open = parts.unclosed is not None
        return Reply(turn.ids, turn.text, parts.thought, parts.answer, is_open, message)

    def _open_thought(self, turn: Turn, schemas: Schemas) -> str | None:
        try:
            return self._parts(turn, schemas).unclosed
        except ValueError:  # It is in the middle of a call.
            return None

    def _parts(self, turn: Turn, schemas: Schemas) -> thinking.Parts:
        ids = turn.ids
        if ids and ids[-1] in self._chat.endings:
            ids = ids[:-1]
        return split_calls(self._chat.tokenizer.decode(ids), turn.opened, self._syntax, schemas)


class ResponseTemplate(ToolFormat):
    """Any format that the tokenizer's `response_template` describes. transformers parses it."""

    def __init__(self, chat: Chat, tokenizer: Any) -> None:
        super().__init__(chat)
        self._tokenizer = tokenizer

    def _reply(self, turn: Turn, schemas: Schemas) -> Reply:
        with _as_malformed():
            fields = self._fields(turn, schemas)
        calls = fields.pop("tool_calls", None) or ()
        message = with_standard_calls({"role": "assistant", **fields}, calls)
        is_open = self._open_thought(turn, schemas) is not None
        reply = read_message(message, token_ids=turn.ids)
        return reply._replace(text=turn.text, is_thought_open=is_open)

    def _fields(self, turn: Turn, schemas: Schemas) -> Message:
        parse = self._tokenizer.parse_response
        # Older releases of transformers take neither the prefix nor the tools.
        accepted = inspect.signature(parse).parameters
        offered = {"prefix": list(turn.context), "tools": list(schemas)}
        options = {name: value for name, value in offered.items() if name in accepted}
        fields = parse(list(turn.ids), **options)
        content = fields.get("content") or ""
        return fields | {"content": content.removesuffix(self._tokenizer.eos_token or "")}


def split_calls(text: str, opened: str | None, syntax: Syntax, schemas: Schemas) -> thinking.Parts:
    """It raises ValueError if a call is malformed."""
    reader = thinking.CallReader(syntax.start, partial(syntax.read, schemas=schemas))
    with _as_malformed():
        return thinking.split(text, opened, reader)


def with_standard_calls(message: Message, calls: Iterable[Any]) -> Message:
    """The message with the calls as chat templates take them. It raises as `split_calls` does."""
    with _as_malformed():
        standard = [_standard_call(call) for call in calls]
    return {**message, "tool_calls": standard} if standard else message


def _standard_call(call: Message) -> Message:
    function = call.get("function", call)
    name = function["name"]
    if not isinstance(name, str):
        raise ValueError("The tool's name is not text.")
    arguments = function.get("arguments") or {}
    standard = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if isinstance(call.get("id"), str):
        standard["id"] = call["id"]
    return standard


@contextmanager
def _as_malformed() -> Iterator[None]:
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError("It is not an object with a name and arguments.") from error
