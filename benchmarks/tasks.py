"""The short-answer tasks on which the benchmark times learning."""

import itertools
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastgrpo.data import demo
from fastgrpo.data.columns import Row
from fastgrpo.data.rows import load_prompts
from fastgrpo.rewards import answer_match, reasoning_gym_score

_WORDS = (
    "apple",
    "bread",
    "button",
    "candle",
    "castle",
    "chair",
    "cloud",
    "flower",
    "forest",
    "garden",
    "hammer",
    "horse",
    "ladder",
    "lemon",
    "mirror",
    "ocean",
    "pencil",
    "piano",
    "pillow",
    "rabbit",
    "river",
    "rocket",
    "tiger",
    "window",
)
_TRAINING = 1000
_HELD_OUT = 200


@dataclass(frozen=True)
class Task:
    rows: Callable[[], tuple[list[Row], list[Row]]]  # for training, and held out
    reward: Callable[..., Sequence[Any]]  # 1 for a right answer
    max_tokens: int
    system_prompt: str | None = demo.SETTINGS["system_prompt"]


def _word_lists() -> tuple[list[Row], list[Row]]:
    """No four words are both in a training row and in a held-out one, in any order."""
    generator = random.Random(0)
    chosen = generator.sample(list(itertools.combinations(_WORDS, 4)), _TRAINING + _HELD_OUT)
    rows: list[Row] = []
    for four in chosen:
        words = generator.sample(four, 4)
        prompt = f"List: {', '.join(words)}. What is the last word of the list?"
        rows.append({"prompt": prompt, "answer": words[-1]})
    return rows[:_TRAINING], rows[_TRAINING:]


def names_only_the_answer(
    completions: Sequence[Any], answer: Sequence[str], **_: Any
) -> list[float]:
    """Naming any other word of the lists is wrong, so repeating the list earns nothing."""
    rewards = []
    for messages, truth in zip(completions, answer, strict=True):
        words = re.findall("[a-z]+", messages[-1]["content"].lower())
        named = set(words) & set(_WORDS)
        rewards.append(float(named == {truth}))
    return rewards


def of_reasoning_gym(data: str, max_completion_length: int, system_prompt: str | None) -> Task:
    def rows() -> tuple[list[Row], list[Row]]:
        return list(load_prompts(data, split="train")), list(load_prompts(data, split="test"))

    return Task(rows, reasoning_gym_score, max_completion_length, system_prompt)


TASKS = {
    "largest": Task(demo.rows, answer_match, demo.SETTINGS["max_completion_length"]),
    "last-word": Task(_word_lists, names_only_the_answer, 12),
}
