"""`CallLog`: the calls of one agent's episode, joined into as few token sequences as they allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fastgrpo.engine.types import Dialogue, Request, TokenIds
from fastgrpo.episodes.answering import Answered
from fastgrpo.episodes.linking import Link
from fastgrpo.episodes.types import (
    CallRecord,
    Interaction,
    Prompt,
    SampledSequence,
    Trajectory,
)
from fastgrpo.server.calls import Call, Message


@dataclass(eq=False)
class _Chain:
    """Calls of which each continues the one before. They share a cache, and become one sequence."""

    prompt_length: int
    seed: str
    dialogue: Dialogue = field(default_factory=Dialogue)
    entries: list["Entry"] = field(default_factory=list)


@dataclass(eq=False)
class Entry:
    number: int  # from 0, in the order of arrival
    call: Call
    chain: _Chain
    earlier: "Entry | None"  # which it continues
    answered: Answered | None = None


class CallLog:
    def __init__(self, seed: str) -> None:
        self.entries: list[Entry] = []
        self._seed = seed
        self._chains: list[_Chain] = []
        self._by_link: dict[Link, Entry] = {}

    def add(self, call: Call, link: Link | None, request: Request) -> tuple[Entry, Request]:
        """The request gets its chain's cache, and random numbers of its own.

        Only the first call that continues another joins its chain. A second has the same tokens as
        its prompt, so that none is trained on twice.
        """
        earlier = self._by_link[link] if link else None
        if earlier and earlier is earlier.chain.entries[-1]:
            chain = earlier.chain
            seed = f"{chain.seed}/{len(request.prompt_ids) - chain.prompt_length}"
        else:
            seed = f"{self._seed}/sequence {len(self._chains)}" if self._chains else self._seed
            chain = _Chain(len(request.prompt_ids), seed)
            self._chains.append(chain)
        entry = Entry(len(self.entries), call, chain, earlier)
        chain.entries.append(entry)
        self.entries.append(entry)
        return entry, replace(request, seed=seed, dialogue=chain.dialogue)

    def finish(self, entry: Entry, answered: Answered) -> None:
        entry.answered = answered
        self._by_link[answered.link] = entry

    def close(self) -> None:
        """Lets the engine drop the cache."""
        for chain in self._chains:
            chain.dialogue.is_open = False

    def trajectory(
        self, prompt: Prompt, interaction: Interaction, credits: Mapping[str, float | None]
    ) -> Trajectory:
        """A call that was never answered is left out."""
        done = {entry: entry.answered for entry in self.entries if entry.answered}
        turns = {entry: turn for turn, entry in enumerate(done)}
        messages: list[Mapping[str, object]] = []
        interaction.calls = []
        for entry, answered in done.items():
            read = _newly_read(entry, prompt)
            if messages:
                messages += [_as_dict(each) for each in read if each.role != "assistant"]
            messages.append(answered.reply.message)
            record = CallRecord(
                continues=turns[entry.earlier] if entry.earlier else None,
                read=[_as_dict(each) for each in read],
                prompt_tokens=answered.outcome.prompt_tokens,
                completion_tokens=answered.outcome.completion_tokens,
            )
            interaction.calls.append(record)
            interaction.turn_rewards.append(credits.get(entry.call.id) or 0.0)

        sequences = []
        for chain in self._chains:
            parts = {turns[each]: done[each].sequence for each in chain.entries if each in done}
            if parts:
                sequences.append(_joined(parts))
        return Trajectory(
            prompt=prompt,
            messages=messages,
            replies=[answered.reply for answered in done.values()],
            sequences=sequences or [SampledSequence((), (), (), (), ())],
            truncated=False,
            interaction=interaction,
        )


def _newly_read(entry: Entry, prompt: Prompt) -> Sequence[Message]:
    """The call's messages, less those that an earlier call or the row has shown already."""
    messages = entry.call.messages
    if entry.earlier:
        return messages[len(entry.earlier.call.messages) + 1 :]
    is_the_prompt = [_as_dict(message) for message in messages] == prompt.content
    return [] if is_the_prompt and not entry.number else messages


def _as_dict(message: Message) -> dict[str, object]:
    fields: dict[str, object] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        functions = [
            {"name": each.name, "arguments": each.arguments} for each in message.tool_calls
        ]
        fields["tool_calls"] = [{"type": "function", "function": each} for each in functions]
    return fields


def _joined(parts: Mapping[int, SampledSequence]) -> SampledSequence:
    """`parts` are by their turn. Each one's prompt begins with all the tokens of the one before."""
    prompt_ids = next(iter(parts.values())).prompt_ids
    ids: TokenIds = ()
    mask: list[bool] = []
    logprobs: list[float] = []
    versions: list[int] = []
    turns: list[int] = []
    for turn, part in parts.items():
        between = part.prompt_ids[len(prompt_ids) + len(ids) :]
        ids += between + part.completion_ids
        mask += [False] * len(between) + list(part.mask)
        logprobs += [0.0] * len(between) + list(part.logprobs or ())
        versions += versions[-1:] * len(between) + list(part.versions)
        turns += [turn] * (len(ids) - len(turns))
    return SampledSequence(
        prompt_ids, ids, tuple(mask), tuple(logprobs), tuple(versions), tuple(turns)
    )
