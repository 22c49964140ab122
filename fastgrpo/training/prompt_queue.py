"""Decides which prompts training takes next, and remembers which of them it has yet to learn from."""

import hashlib
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from fastgrpo.episodes.types import Prompt
from fastgrpo.layers.image_tokens import images_of

_LOWEST_CHANCE = (
    0.25  # that a flat prompt is taken when its turn comes. The model may have changed since.
)
_LONGEST_HISTORY = 100_000  # prompts

MeanRewards = Mapping[str, float]  # a group's, by the name of the metric


@dataclass(frozen=True)
class Draw:
    """A prompt from the queue. Flat prompts may have been skipped to reach it, and `estimate` makes up for that."""

    position: int  # in the endless sequence of epochs
    prompt: Prompt
    expected: MeanRewards | None = None  # of the prompt whose turn it was, if that could be skipped
    weight: float = 1.0  # 0 if it was skipped, and else 1 over its chance of being taken

    def estimate(self, found: MeanRewards) -> MeanRewards:
        """The rewards of the prompt whose turn it was, without bias, given those that were `found` for this one."""
        if self.expected is None:
            return found
        expected = {name: self.expected.get(name, math.nan) for name in found}
        return {
            name: x + self.weight * (found[name] - x) if self.weight else x
            for name, x in expected.items()
        }


@dataclass
class PromptQueue:
    """Every rank has the same queue. A prompt leaves it only when a step that used it has finished."""

    prompts_from: Callable[
        [int], Iterator[Prompt]
    ]  # The order follows from the seed, so no prompt is stored.
    position: int = 0  # of the first prompt that has not been read
    skip_seed: int | None = None  # None takes every prompt
    _draws: dict[int, Draw] = field(default_factory=dict)  # by position
    _flat: dict[str, tuple[int, MeanRewards]] = field(
        default_factory=dict
    )  # times in a row, and the latest rewards
    _unread: Iterator[Prompt] | None = None

    def upcoming(self, count: int, in_use: Collection[int]) -> list[Draw]:
        """The first prompts whose positions are not `in_use`."""
        draws = [draw for position, draw in self._draws.items() if position not in in_use][:count]
        return draws + [self._draw() for _ in range(count - len(draws))]

    def finish(self, draw: Draw, flat_rewards: MeanRewards | None) -> None:
        """`flat_rewards` is None if the prompt's completions got different rewards."""
        del self._draws[draw.position]
        if self.skip_seed is not None:
            times, _ = self._flat.pop(key := _key(draw.prompt), (0, None))
            if flat_rewards is not None:
                self._flat[key] = times + 1, flat_rewards
            if len(self._flat) > _LONGEST_HISTORY:
                del self._flat[next(iter(self._flat))]

    def state_dict(self) -> dict[str, Any]:
        draws = [[draw.position, draw.expected, draw.weight] for draw in self._draws.values()]
        return {"position": self.position, "draws": draws, "flat": self._flat}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {position: rest for position, *rest in state["draws"]}
        self.position, self._flat, first = (
            state["position"],
            state["flat"],
            min(saved, default=state["position"]),
        )
        self._unread = self.prompts_from(first)
        again = enumerate(islice(self._unread, self.position - first), first)
        self._draws = {
            place: Draw(place, prompt, *saved[place]) for place, prompt in again if place in saved
        }

    def _draw(self) -> Draw:
        """Each time in a row that a prompt was flat halves its chance of being taken."""
        self._unread = self._unread or self.prompts_from(self.position)
        first: Draw | None = None
        while True:
            position, prompt = self.position, next(self._unread)
            self.position += 1
            times, rewards = (
                self._flat.get(_key(prompt), (0, None)) if self.skip_seed is not None else (0, None)
            )
            chance = max(0.5**times, _LOWEST_CHANCE)
            is_taken = not times or random.Random(f"{self.skip_seed}/{position}").random() < chance
            first = first or Draw(position, prompt, rewards, is_taken / chance)
            if is_taken:
                self._draws[position] = Draw(position, prompt, first.expected, first.weight)
                return self._draws[position]


def _key(prompt: Prompt) -> str:
    """A stream's rows have no lasting number, so a prompt is known by its text, or by its tokens if it has images."""
    known_by = prompt.token_ids if images_of(prompt.token_ids) else prompt.content
    return hashlib.blake2b(ascii(known_by).encode(), digest_size=8).hexdigest()
