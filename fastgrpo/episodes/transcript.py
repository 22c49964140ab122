"""An episode's tokens and messages so far. It only grows, and knows what the model wrote."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fastgrpo.engine.types import Completion, Request, TokenIds
from fastgrpo.episodes.call_syntax import Schemas
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.formats import ReplyFormat, Turn
from fastgrpo.episodes.types import Interaction, Message, Prompt, SampledSequence, Steps, Trajectory
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util import thinking
from fastgrpo.util.replies import Reply

_LONGEST_MARK = 16  # tokens that the model may go past its budget, to finish a tag or a character


class Transcript:
    def __init__(
        self,
        prompt: Prompt,
        request: Request,
        *,
        chat: Chat,
        reply_format: ReplyFormat,
        settings: EpisodeSettings,
        max_seq_length: int,
    ) -> None:
        """`request` is the first turn's. Those of later turns are made from it."""
        self.prompt = prompt
        self.truncated = False
        self._request = request
        self._chat = chat
        self.format = reply_format
        self._settings = settings
        self._max_seq_length = max_seq_length
        self._messages: list[Message] = []
        self._replies: list[Reply] = []
        # Each of these has an entry for each token after the prompt.
        self._ids: list[int] = []
        self._mask: list[bool] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._turns: list[int] = []
        if prompt.hint:
            self._add_context(prompt.hint.token_ids)

    @property
    def room(self) -> int:
        """How many tokens may still be added."""
        most = self._max_seq_length - len(self.prompt.token_ids)
        return min(most, self._request.params.max_tokens or most) - len(self._ids)

    def take_turn(self, schemas: Schemas = ()) -> Steps[Reply]:
        """Samples the model's next message, and parses it. `schemas` are the tools it may call."""
        start = len(self._ids) if self._replies else 0  # A hint is part of the first turn.
        context = (*self.prompt.token_ids, *self._ids[:start])
        opened = self.format.opened_by(context)
        if opened is None and start == 0:
            opened = thinking.opened_by(self.prompt.content)

        completion, text = yield from self._sample_within_budget(context, opened, schemas)
        stop = completion.stop_reason if isinstance(completion.stop_reason, str) else None
        turn = Turn(context, tuple(self._ids[start:]), text, opened, stop)
        reply = self.format.parse(turn, schemas)
        self._turns += [len(self._replies)] * (len(self._ids) - len(self._turns))
        self._replies.append(reply)
        self._messages.append(reply.message)
        self.truncated = completion.finish_reason == "length"
        return reply

    def add_messages(self, messages: Sequence[Message]) -> bool:
        """Adds what the model reads before its next turn: tools' results, or an observation.

        If the messages are too long, it adds none and returns False.
        """
        characters = sum(len(message["content"]) for message in messages)
        if not self._chat.could_fit(characters, self.room):
            return False
        ids = self._chat.ids_between_turns(messages, is_closed=self._ids[-1] in self._chat.endings)
        if len(ids) > self.room or len(self._all_ids) + len(ids) >= self._max_seq_length:
            return False
        self._add_context(ids)
        self._turns += [len(self._replies)] * len(ids)
        self._messages += messages
        self.truncated = True  # until another turn has ended
        return True

    def trajectory(self, interaction: Interaction | None = None) -> Trajectory:
        sequence = SampledSequence(
            prompt_ids=self.prompt.token_ids,
            completion_ids=tuple(self._ids),
            mask=tuple(self._mask),
            logprobs=tuple(self._logprobs),
            versions=tuple(self._versions),
            turns=tuple(self._turns),
        )
        return Trajectory(
            prompt=self.prompt,
            messages=self._messages,
            replies=self._replies,
            sequences=[sequence],
            truncated=self.truncated,
            interaction=interaction,
        )

    @property
    def _all_ids(self) -> TokenIds:
        return (*self.prompt.token_ids, *self._ids)

    def _sample_within_budget(
        self, context: TokenIds, opened: str | None, schemas: Schemas
    ) -> Steps[tuple[Completion, str]]:
        """Samples a whole turn, and returns its last completion and all of its text.

        A thought that outlasts `thinking_budget` is closed, and the model goes on with its answer.
        """
        hinted = len(self._all_ids) - len(context)
        room = self.room + hinted
        most = min(room, self._settings.max_turn_length or room)
        budget = min(most, self._settings.thinking_budget or most)
        completion, text = yield from self._sample(max(budget - hinted, 1), begun=hinted)
        for extra in itertools.count():
            turn = Turn(context, self._all_ids[len(context) :], text, opened)
            left = most - len(turn.ids)
            if completion.finish_reason != "length" or not left:
                return completion, text
            closing = self.format.closing(turn, schemas)
            if not (closing and self.format.is_inside_a_mark(turn)) or extra == _LONGEST_MARK:
                break
            completion, text = yield from self._sample(1, begun=len(turn.ids))

        forced = self._chat.encode(closing)
        if not 0 < len(forced) < left:  # No thought is open, or an answer would have no room.
            return (yield from self._sample(left, begun=len(turn.ids)))
        self._add_context(forced)
        completion, answer = yield from self._sample(left - len(forced))
        return completion, text + closing + answer

    def _sample(self, most: int, begun: int = 0) -> Steps[tuple[Completion, str]]:
        """Returns the completion, and the text of it and of the `begun` tokens before it."""
        params = self._request.params
        if most < self.room or self._ids:
            params = replace(params, max_tokens=most)
        seed = self._request.seed
        if self._ids:
            seed = f"{seed}/{len(self._ids)}"
        completion: Completion = yield replace(
            self._request, prompt_ids=self._all_ids, params=params, seed=seed, begun=begun
        )
        self._ids += completion.token_ids
        self._mask += [True] * len(completion.token_ids)
        self._logprobs += completion.logprobs
        self._versions += completion.versions
        return completion, self._text_with_tags(completion, begun)

    def _text_with_tags(self, completion: Completion, begun: int) -> str:
        """The engine's text, unless that has lost a thought's tags as special tokens."""
        params = self._request.params
        ids = self._ids[-begun - len(completion.token_ids) :]
        if not (params.skip_special_tokens and self.format.has_hidden_tags(ids)):
            return completion.text
        text = self.format.decode(ids)
        stop = completion.stop_reason
        if isinstance(stop, str):
            text, _, _ = text.partition(stop)
            if params.include_stop_str_in_output:
                text += stop
        return text

    def _add_context(self, ids: TokenIds) -> None:
        """Adds tokens that the model did not write."""
        self._ids += ids
        self._mask += [False] * len(ids)
        self._logprobs += [0.0] * len(ids)
        self._versions += (self._versions[-1:] or [0]) * len(ids)
