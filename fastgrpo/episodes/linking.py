"""Turns a call's messages into tokens. One that continues an earlier call goes on from its ids."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.chat import CallStyle, Chat
from fastgrpo.server.calls import ApiError, Call, FunctionCall, Message


@dataclass(eq=False)
class Link:
    """An answered call, which a later one may continue."""

    ids: TokenIds  # all that the model read and wrote
    messages: int  # how many those were, with the reply
    own_ids: Mapping[str, str]  # by the id that the client got for a tool call, the model's
    is_continued: bool = False


class Linker:
    """It remembers the replies to at most `most` different conversations."""

    def __init__(self, chat: Chat, max_seq_length: int, most: int) -> None:
        self._chat = chat
        self._max_seq_length = max_seq_length
        self._most = most
        self._links: dict[bytes, list[Link]] = {}

    def prompt(self, call: Call) -> tuple[TokenIds, Link | None]:
        """The tokens for the model to read, and the earlier call that they begin with."""
        texts = sum(len(message.content) + len(message.thought) for message in call.messages)
        if not self._chat.could_fit(texts, self._max_seq_length):
            raise self._too_long(f"{texts:,} characters")
        link = self._continued_by(call)
        try:
            ids = self._continued(link, call) if link else self._rendered(call)
        except (TemplateError, LookupError, TypeError, ValueError) as error:
            message = f"The model's chat template cannot take these messages: {error}"
            raise ApiError(message, param="messages") from None
        if not ids:
            raise ApiError("The messages have no text.", param="messages")
        if len(ids) >= self._max_seq_length:
            raise self._too_long(f"{len(ids):,} tokens")
        if link:
            link.is_continued = True
        return ids, link

    def remember(self, call: Call, reply: Message, link: Link) -> None:
        key = _key([*call.messages, reply], call.tools)
        alike = self._links.pop(key, [])
        self._links[key] = [*(each for each in alike if not each.is_continued), link][-self._most :]
        if len(self._links) > self._most:
            del self._links[next(iter(self._links))]

    def _continued_by(self, call: Call) -> Link | None:
        """Two calls may have got the same reply. Each is then continued once, if it can be."""
        turns = [place for place, each in enumerate(call.messages) if each.role == "assistant"]
        if not (self._most and turns) or turns[-1] == len(call.messages) - 1:
            return None
        alike = self._links.get(_key(call.messages[: turns[-1] + 1], call.tools))
        if not alike:
            return None
        return next((link for link in alike if not link.is_continued), alike[-1])

    def _continued(self, link: Link, call: Call) -> TokenIds:
        names = _tool_names(call.messages)
        added = []
        for message in call.messages[link.messages :]:
            fields = _fields(message, names)
            if message.answers in link.own_ids:
                fields["tool_call_id"] = link.own_ids[message.answers]
            added.append(fields)
        is_closed = link.ids[-1] in self._chat.endings
        return link.ids + self._chat.ids_between_turns(added, is_closed=is_closed)

    def _rendered(self, call: Call) -> TokenIds:
        names = _tool_names(call.messages)
        messages = [self._for_template(message, names) for message in call.messages]
        options = {"tools": list(call.tools)} if call.tools else {}
        text = self._chat.render(messages, add_generation_prompt=True, **options)
        if not self._chat.could_fit(len(text), self._max_seq_length):
            raise self._too_long(f"{len(text):,} characters")
        return self._chat.encode(text)

    def _for_template(self, message: Message, names: Mapping[str, str]) -> dict[str, Any]:
        """Any message but the system's may quote a tool or a model, so it gets no special token."""
        fields = _fields(message, names)
        if message.role == "system":
            return fields
        plain = self._chat.as_plain_text
        fields = {name: plain(text) for name, text in fields.items()}
        style = self._chat.call_style or CallStyle()
        if message.role == "tool":
            return style.result(fields)
        if message.tool_calls:
            calls = []
            for call in message.tool_calls:
                function = {"name": plain(call.name), "arguments": _parsed(plain(call.arguments))}
                calls.append({"id": call.id, "function": function})
            return fields | style.message(calls, fields["content"])
        return fields

    def _too_long(self, size: str) -> ApiError:
        message = (
            f"The messages have {size}, and this model's maximum context length is "
            f"{self._max_seq_length:,} tokens. Shorten them, or raise max_seq_length."
        )
        return ApiError(message, param="messages", code="context_length_exceeded")


def _fields(message: Message, names: Mapping[str, str]) -> dict[str, str]:
    fields = {"role": message.role, "content": message.content}
    if message.thought:
        fields["reasoning_content"] = message.thought
    if message.name:
        fields["name"] = message.name
    if message.role == "tool":
        if message.answers not in names:
            raise ApiError(
                f"A tool's result answers {message.answers!r:.80}, and no earlier tool call has "
                "that id.",
                param="messages",
            )
        fields |= {"name": names[message.answers], "tool_call_id": message.answers}
    return fields


def _tool_names(messages: Sequence[Message]) -> dict[str, str]:
    return {call.id: call.name for message in messages for call in message.tool_calls}


def _key(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> bytes:
    """Equal for a conversation and a client's copy of it, which may have lost its thoughts."""
    said = []
    for message in messages:
        content = message.content.strip() if message.role == "assistant" else message.content
        said.append([message.role, content, list(map(_essence, message.tool_calls))])
    return hashlib.blake2b(json.dumps([tools, said], sort_keys=True).encode()).digest()


def _essence(call: FunctionCall) -> list[Any]:
    return [call.name, _parsed(call.arguments)]


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
