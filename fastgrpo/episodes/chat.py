"""What the chat template puts between the model's turns, as ids that can follow those it sampled.

The conversation is never rendered again, since many templates rewrite earlier turns: Qwen3's drops
their thoughts. A message's tokens are instead those that it adds to a short dummy conversation.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.types import Message
from fastgrpo.policy import tokens
from fastgrpo.policy.tokens import Messages
from fastgrpo.util.replies import assistant_message

MARK = "FastgrpoMark"  # stands for the model's own words in a dummy conversation
DUMMY_USER = {"role": "user", "content": "dummy"}
# `encode` tokenises the two sides of this character apart. Unicode keeps it free for internal uses.
_CUT = "\ufdd0"
_MOST_CHARACTERS_IN_A_TOKEN = 256


class CallStyle(NamedTuple):
    """What a template needs of a tool call."""

    has_ids: bool = False  # as Mistral's does
    has_text_arguments: bool = False  # as DeepSeek's does
    has_null_content: bool = False  # as DeepSeek-R1's does

    def message(self, calls: Sequence[Message], content: str = "") -> Message:
        styled = []
        for call in calls:
            function = dict(call["function"])
            if self.has_text_arguments:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            styled.append({"type": "function", "function": function})
            if self.has_ids:
                styled[-1]["id"] = _valid_id(call.get("id"))
        text = None if self.has_null_content else content
        return {"role": "assistant", "content": text, "tool_calls": styled}

    def result(self, message: Message) -> Message:
        own = {key: value for key, value in message.items() if key != "tool_call_id"}
        if self.has_ids:
            own["tool_call_id"] = _valid_id(message.get("tool_call_id"))
        return own


_CALL_STYLES = (
    CallStyle(),
    CallStyle(has_ids=True),
    CallStyle(has_text_arguments=True),
    CallStyle(has_text_arguments=True, has_null_content=True),
)


@dataclass(eq=False)
class Chat:
    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any]
    eos_ids: set[int]

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template or "chat_template" in self.template_kwargs)

    @property
    def template_text(self) -> str:
        return str(self.template_kwargs.get("chat_template") or self.tokenizer.chat_template)

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template cannot write a call and its result."""
        result = {"role": "tool", "name": "look", "content": MARK}
        for style in _CALL_STYLES:
            messages = [DUMMY_USER, _dummy_call("look", style), style.result(result)]
            with suppress(TemplateError, TypeError, ValueError):
                if self.render(messages, add_generation_prompt=True).count(MARK) > 1:
                    return style
        return None

    def dummy_call(self, name: str) -> Message:
        return _dummy_call(name, self.call_style or CallStyle())

    @cached_property
    def end_of_turn(self) -> int | None:
        if not self.has_template:
            return None
        return tokens.end_of_turn_id(self.tokenizer, self.template_kwargs)

    @cached_property
    def endings(self) -> set[int]:
        """The tokens with which the model can end its turn."""
        if self.end_of_turn is None:
            return self.eos_ids
        return self.eos_ids | {self.end_of_turn}

    def render(self, messages: Messages, **options: Any) -> str:
        defaults = {"add_generation_prompt": False} | tokens.for_whole_turns(self.template_kwargs)
        return tokens.render(self.tokenizer, messages, defaults | options)

    def encode(self, text: str) -> TokenIds:
        ids: list[int] = []
        for part in text.split(_CUT):
            ids += self.tokenizer.encode(part, add_special_tokens=False)
        return tuple(ids)

    def could_fit(self, characters: int, room: int) -> bool:
        """Ask this first, so that a flood of text is never tokenised."""
        return characters <= room * _MOST_CHARACTERS_IN_A_TOKEN

    def as_plain_text(self, text: str) -> str:
        """Marks text from outside, so that `encode` spells out any special token in it.

        Otherwise a tool's result could end its message, and forge one with another role.
        """
        without_surrogates = text.encode(errors="replace").decode()
        return self._start_of_special_token.sub(rf"\g<0>{_CUT}", without_surrogates)

    def ids_between_turns(self, messages: Sequence[Message], *, is_closed: bool) -> TokenIds:
        """The tokens from the end of the model's turn, over `messages`, to the start of its next.

        Unless the model has closed its turn itself, they begin with the token that closes it.
        """
        messages = [self._as_plain_message(message) for message in messages]
        is_result = messages[0]["role"] == "tool"
        turn = self.dummy_call(messages[0]["name"]) if is_result else assistant_message(MARK)
        turn_alone = self.render([DUMMY_USER, turn])
        continued = self.render([DUMMY_USER, turn, *messages], add_generation_prompt=True)
        rest_of_turn = self.encode(_after_mark(turn_alone).rstrip())
        ids = self.encode(_after_mark(continued))
        if not ids:
            raise ValueError(
                "The chat template leaves out the assistant's earlier turns. "
                "Set another chat_template."
            )

        end = self._place_of_closing_token(ids, len(rest_of_turn))
        if is_closed:
            return ids[end + 1 :]
        if is_result:  # What comes before the closing token is the rest of the dummy call.
            return ids[max(end, 0) :]
        return ids

    def text_between_turns(self, ids: Sequence[int]) -> str:
        """The text of a message that a `rollout_func` tokenised, without the template's words."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        before, after = self._around_a_message
        if text.startswith(before) and text.endswith(after):
            return text.removeprefix(before).removesuffix(after).strip()
        return text

    def _as_plain_message(self, message: Message) -> Message:
        if message["role"] == "tool":
            message = (self.call_style or CallStyle()).result(message)
        return {key: self.as_plain_text(value) for key, value in message.items()}

    def _place_of_closing_token(self, ids: TokenIds, turn_length: int) -> int:
        # Some templates, such as GLM's, close a turn only with the token that opens the next
        # message. So the search goes one token past the turn.
        for place, token in enumerate(ids[: turn_length + 1]):
            if token in self.endings:
                return place
        return turn_length - 1

    @cached_property
    def _start_of_special_token(self) -> re.Pattern[str]:
        """Matches the first character of a special token."""
        template = self.template_text
        texts = set(self.tokenizer.all_special_tokens)
        for token in self.tokenizer.added_tokens_decoder.values():
            # Qwen's `</tool_response>` is not marked as special, but its template uses it.
            if token.special or (token.content.strip() and token.content in template):
                texts.add(token.content)
        any_token = "|".join(re.escape(text) for text in sorted(texts))
        never = "(?!)"
        return re.compile(f"(?={any_token or never}).", re.DOTALL)

    @cached_property
    def _around_a_message(self) -> tuple[str, str]:
        """The words that the template writes before a user's message, and after it."""
        if not self.has_template:
            return "", ""
        ids = self.ids_between_turns([{"role": "user", "content": MARK}], is_closed=True)
        text = self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        before, _, after = text.partition(MARK)
        return before, after


def _dummy_call(name: str, style: CallStyle) -> Message:
    return style.message([{"function": {"name": name, "arguments": {"text": MARK}}}])


def _valid_id(given: object) -> str:
    """Mistral's templates take only nine letters and digits."""
    if isinstance(given, str) and re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return given
    return "call00000"


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two have in common at their start."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def _after_mark(text: str) -> str:
    return text.partition(MARK)[2]
