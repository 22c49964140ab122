"""An episode's tokens and messages so far. It only ever grows, and knows which tokens the model wrote."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastgrpo.engine.types import Completion, Request, TokenIds
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.types import Interaction, Message, Prompt, Steps, Trajectory
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util import thinking


class Turn(NamedTuple):
    context: TokenIds  # all that came before it
    ids: TokenIds
    text: str
    open_thought: str | None  # the tag, if the template opened a thought for it


class Transcript:
    def __init__(
        self, prompt: Prompt, request: Request, chat: Chat, settings: EpisodeSettings, context: int
    ) -> None:
        """`request` is the first turn's, and `context` is the most tokens that the model can read."""
        self.prompt, self.messages, self.truncated = prompt, list[Message](), False
        self._request, self._chat, self._settings, self._context = request, chat, settings, context
        self._ids: list[int] = []
        self._mask: list[bool] = []
        self._logprobs: list[float] = []
        self._open_thought: str | None = None

    @property
    def room(self) -> int:
        """The tokens that may still be added."""
        most = self._context - len(self.prompt.token_ids)
        return min(most, self._request.params.max_tokens or most) - len(self._ids)

    def take_turn(self) -> Steps[Turn]:
        """Samples the model's next message. A thought that outlasts the budget is closed, and the model goes on."""
        start, context, budget = len(self._ids), self._all_ids, self._settings.thinking_budget
        opened = self._chat.open_thought(context) or (
            None if start else thinking.opened_by(self.prompt.content)
        )
        most = min(self.room, self._settings.max_turn_length or self.room)
        completion, text = yield from self._sample(min(most, budget or most))
        if left := most - len(completion.token_ids) if completion.finish_reason == "length" else 0:
            tag = thinking.split(text, opened)[2]
            closing = f"\n{thinking.TAGS[tag]}\n\n" if tag else ""
            if 0 < len(forced := self._chat.encode(closing)) < left:
                self._add_context(forced)
                completion, answer = yield from self._sample(left - len(forced))
                text += closing + answer
            else:
                completion, text = yield from self._sample(left, begun=len(completion.token_ids))
        self.messages.append({"role": "assistant", "content": text})
        self.truncated, self._open_thought = completion.finish_reason == "length", opened
        return Turn(context, tuple(self._ids[start:]), text, opened)

    def set_parsed(self, message: Message) -> None:
        """Replaces the last turn's message by one whose thought and calls have been taken out of its text."""
        self.messages[-1], self._open_thought = message, None

    def add_replies(self, replies: Sequence[Message]) -> bool:
        """Adds the messages that the model reads before its next turn. Returns False, and adds none, if too long."""
        if not self._chat.could_fit(sum(len(reply["content"]) for reply in replies), self.room):
            return False
        ids = self._chat.reply_ids(replies, is_closed=self._ids[-1] in self._chat.endings)
        if len(ids) > self.room or len(self._all_ids) + len(ids) >= self._context:
            return False
        self._add_context(ids)
        self.messages += replies
        self.truncated = True  # until another turn has ended
        return True

    def trajectory(self, interaction: Interaction | None = None) -> Trajectory:
        return Trajectory(
            self.prompt.token_ids,
            tuple(self._ids),
            tuple(self._mask),
            self.prompt,
            self.messages,
            self.truncated,
            tuple(self._logprobs),
            self._open_thought,
            interaction,
        )

    @property
    def _all_ids(self) -> TokenIds:
        return (*self.prompt.token_ids, *self._ids)

    def _sample(self, most: int, begun: int = 0) -> Steps[tuple[Completion, str]]:
        """Returns the completion, and the text of it and of the `begun` tokens before it."""
        first, params = self._request, self._request.params
        if most < self.room or self._ids:
            params = replace(params, max_tokens=most)
        seed = f"{first.seed}/{len(self._ids)}" if self._ids else first.seed
        completion: Completion = yield replace(
            first, prompt_ids=self._all_ids, params=params, seed=seed, begun=begun
        )
        self._ids += completion.token_ids
        self._mask += [True] * len(completion.token_ids)
        self._logprobs += completion.logprobs
        ids, stop = self._ids[-begun - len(completion.token_ids) :], completion.stop_reason
        if not (params.skip_special_tokens and self._chat.has_hidden_tags(ids)):
            return completion, completion.text
        if not isinstance(stop, str):
            return completion, self._chat.decode(ids)
        return completion, self._chat.decode(ids).partition(stop)[
            0
        ] + stop * params.include_stop_str_in_output

    def _add_context(self, ids: TokenIds) -> None:
        self._ids += ids
        self._mask += [False] * len(ids)
        self._logprobs += [0.0] * len(ids)
