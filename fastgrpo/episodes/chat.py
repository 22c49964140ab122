"""What the chat template puts between the model's turns, as token ids that can be appended to those it sampled.

The conversation is never rendered again, since many templates rewrite earlier turns: Qwen3's drops their thoughts. A
reply's tokens are instead those that it adds to a short dummy conversation.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.types import Message
from fastgrpo.policy import tokens
from fastgrpo.policy.tokens import Messages
from fastgrpo.util import thinking

MARK = "FastgrpoMark"  # stands for the model's own words in a dummy conversation
DUMMY_USER = {"role": "user", "content": "dummy"}
# Text is tokenised separately on the two sides of this character, which Unicode keeps free for such internal uses.
_CUT = "\ufdd0"
_MOST_CHARACTERS_IN_A_TOKEN = 256
_TAIL = 12  # tokens at the end of a prompt, which hold the tag if it opens a thought


@dataclass(eq=False)
class Chat:
    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any]
    eos_ids: set[int]

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template or "chat_template" in self.template_kwargs)

    @cached_property
    def end_of_turn(self) -> int | None:
        return (
            tokens.end_of_turn_id(self.tokenizer, self.template_kwargs)
            if self.has_template
            else None
        )

    @cached_property
    def endings(self) -> set[int]:
        return self.eos_ids if self.end_of_turn is None else self.eos_ids | {self.end_of_turn}

    def render(self, messages: Messages, **options: Any) -> str:
        options = (
            {"add_generation_prompt": False}
            | tokens.for_whole_turns(self.template_kwargs)
            | options
        )
        return tokens.render(self.tokenizer, messages, options)

    def encode(self, text: str) -> TokenIds:
        parts = text.split(_CUT)
        return tuple(
            token
            for part in parts
            for token in self.tokenizer.encode(part, add_special_tokens=False)
        )

    def could_fit(self, characters: int, room: int) -> bool:
        """Ask this first, so that a flood of text is never tokenised."""
        return characters <= room * _MOST_CHARACTERS_IN_A_TOKEN

    def as_plain_text(self, text: str) -> str:
        """Marks foreign text so that `encode` spells out any special token in it, with which it could forge a role."""
        return self._after_first_character_of_token.sub(
            rf"\g<0>{_CUT}", text.encode(errors="replace").decode()
        )

    def reply_ids(self, replies: Sequence[Message], *, is_closed: bool) -> TokenIds:
        """The tokens from the end of the model's turn to the start of its next, with `replies` between them.

        Unless the turn `is_closed` by a token of the model's, they begin with the one that closes it.
        """
        replies = [
            {key: self.as_plain_text(value) for key, value in reply.items()} for reply in replies
        ]
        is_result = replies[0]["role"] == "tool"
        turn = (
            dummy_call(replies[0]["name"]) if is_result else {"role": "assistant", "content": MARK}
        )
        alone = self.encode(self.render([DUMMY_USER, turn]).partition(MARK)[2].rstrip())
        ids = self.encode(
            self.render([DUMMY_USER, turn, *replies], add_generation_prompt=True).partition(MARK)[2]
        )
        if not ids:
            raise ValueError(
                "The chat template leaves out the assistant's earlier turns. Set another chat_template."
            )
        # Some templates, such as GLM's, close a turn only with the token that opens the next message.
        end = next(
            (i for i, token in enumerate(ids[: len(alone) + 1]) if token in self.endings),
            len(alone) - 1,
        )
        return ids[end + 1 :] if is_closed else ids[max(end, 0) * is_result :]

    def reply_text(self, ids: Sequence[int]) -> str:
        """The text of a reply that a `rollout_func` has tokenised, without the template's words around it."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        before, after = self._around_a_reply
        is_framed = text.startswith(before) and text.endswith(after)
        return text.removeprefix(before).removesuffix(after).strip() if is_framed else text

    def open_thought(self, ids: Sequence[int]) -> str | None:
        """The tag with which these tokens end, if it opens a thought."""
        return thinking.opened_by(self.tokenizer.decode(ids[-_TAIL:]))

    def has_hidden_tags(self, ids: Sequence[int]) -> bool:
        """Whether plain decoding would drop a thought's tags, because they are special tokens."""
        return not self._special_tags.keys().isdisjoint(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, but for the tags around a thought."""
        tags = self._special_tags
        return "".join(
            "".join(map(tags.__getitem__, run))
            if is_tag
            else self.tokenizer.decode([*run], skip_special_tokens=True)
            for is_tag, run in groupby(ids, tags.__contains__)
        )

    @cached_property
    def _special_tags(self) -> dict[int, str]:
        added, tags = (
            self.tokenizer.added_tokens_decoder.items(),
            {*thinking.TAGS, *thinking.TAGS.values()},
        )
        return {
            index: token.content
            for index, token in added
            if token.special and token.content in tags
        }

    @cached_property
    def _after_first_character_of_token(self) -> re.Pattern[str]:
        """Qwen's `</tool_response>` is not marked as special, so every added token that the template uses counts."""
        template = str(self.template_kwargs.get("chat_template") or self.tokenizer.chat_template)
        added = self.tokenizer.added_tokens_decoder.values()
        texts = {
            t.content for t in added if t.special or (t.content.strip() and t.content in template)
        }
        spelled = "|".join(
            re.escape(text) for text in sorted({*texts, *self.tokenizer.all_special_tokens})
        )
        return re.compile(f"(?={spelled or '(?!)'}).", re.DOTALL)

    @cached_property
    def _around_a_reply(self) -> tuple[str, str]:
        ids = (
            self.reply_ids([{"role": "user", "content": MARK}], is_closed=True)
            if self.has_template
            else ()
        )
        before, _, after = (
            self.tokenizer.decode(ids, skip_special_tokens=True).strip().partition(MARK)
        )
        return before, after


def dummy_call(name: str) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": {"text": MARK}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
