"""Decides which prompts training takes next, and remembers those that it has yet to learn from."""

import hashlib
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from fastgrpo.episodes.types import Prompt
from fastgrpo.layers.image_tokens import images_of

# A flat prompt keeps this chance of being taken in its turn, since the model may have changed.
_LOWEST_CHANCE = 0.25
_LONGEST_HISTORY = 100_000  # prompts

MeanRewards = Mapping[str, float]  # a group's, by the name of the metric


@dataclass(frozen=True)
class Draw:
    """A prompt from the queue. Flat prompts may have been skipped to reach it.

    The logged reward estimates the mean over all prompts, skipped ones included. So a draw also
    describes the prompt whose turn it was.
    """

    position: int  # in the endless sequence of epochs
    prompt: Prompt
    expected: MeanRewards | None = None  # that prompt's last rewards, if it could be skipped
    weight: float = 1.0  # 0 if it was skipped, and else 1 over its chance of being taken

    def estimate(self, found: MeanRewards) -> MeanRewards:
        """The rewards of the prompt whose turn it was, without bias, from those of this one."""
        if self.expected is None:
            return found
        estimates = {}
        for name, reward in found.items():
            estimates[name] = self.expected.get(name, math.nan)
            if self.weight:
                estimates[name] += self.weight * (reward - estimates[name])
        return estimates


@dataclass
class PromptQueue:
    """Every rank has the same queue. A prompt leaves it only when its step has finished."""

    # The order follows from the seed, so a checkpoint stores positions and no prompts.
    prompts_from: Callable[[int], Iterator[Prompt]]
    position: int = 0  # of the first prompt that has not been read
    skip_seed: int | None = None  # None takes every prompt
    _draws: dict[int, Draw] = field(default_factory=dict)  # by position
    # For each flat prompt, how many times in a row it was flat, and its latest rewards.
    _flat: dict[str, tuple[int, MeanRewards]] = field(default_factory=dict)
    _unread: Iterator[Prompt] | None = None

    def upcoming(self, count: int, in_use: Collection[int]) -> list[Draw]:
        """The first prompts whose positions are not `in_use`."""
        draws = [draw for position, draw in self._draws.items() if position not in in_use]
        while len(draws) < count:
            draws.append(self._draw())
        return draws[:count]

    def finish(self, draw: Draw, flat_rewards: MeanRewards | None) -> None:
        """`flat_rewards` is None if the prompt's completions got different rewards."""
        del self._draws[draw.position]
        if self.skip_seed is None:
            return
        key = _key(draw.prompt)
        times, _ = self._flat.pop(key, (0, None))
        if flat_rewards is not None:
            self._flat[key] = (times + 1, flat_rewards)
        if len(self._flat) > _LONGEST_HISTORY:
            oldest = next(iter(self._flat))
            del self._flat[oldest]

    def state_dict(self) -> dict[str, Any]:
        draws = [[draw.position, draw.expected, draw.weight] for draw in self._draws.values()]
        return {"position": self.position, "draws": draws, "flat": self._flat}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._flat = state["flat"]
        saved = {position: (expected, weight) for position, expected, weight in state["draws"]}
        first = min(saved, default=self.position)
        self._unread = self.prompts_from(first)
        self._draws = {}
        for position, prompt in enumerate(islice(self._unread, self.position - first), first):
            if position in saved:
                self._draws[position] = Draw(position, prompt, *saved[position])

    def _draw(self) -> Draw:
        """Reads prompts until one is taken."""
        first = taken = self._read()
        while not taken.weight:
            taken = self._read()
        draw = Draw(taken.position, taken.prompt, first.expected, first.weight)
        self._draws[draw.position] = draw
        return draw

    def _read(self) -> Draw:
        """The next prompt. Each time in a row that it was flat halves its chance of being taken."""
        if self._unread is None:
            self._unread = self.prompts_from(self.position)
        position = self.position
        prompt = next(self._unread)
        self.position += 1
        history = None if self.skip_seed is None else self._flat.get(_key(prompt))
        if history is None:
            return Draw(position, prompt)
        times, rewards = history
        chance = max(0.5**times, _LOWEST_CHANCE)
        is_taken = random.Random(f"{self.skip_seed}/{position}").random() < chance
        return Draw(position, prompt, rewards, weight=1 / chance if is_taken else 0.0)


def _key(prompt: Prompt) -> str:
    """A stream's rows have no lasting number, so a prompt is known by its text or its images."""
    known_by = prompt.token_ids if images_of(prompt.token_ids) else prompt.content
    return hashlib.blake2b(ascii(known_by).encode(), digest_size=8).hexdigest()
