"""The tasks on which the benchmark measures learning."""

import itertools
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from benchmarks import word_problems
from examples import backwards, treasure_hunt
from fastgrpo.data import demo
from fastgrpo.data.columns import Row
from fastgrpo.data.rows import load_prompts
from fastgrpo.rewards import answer_match, reasoning_gym_score

_WORDS = backwards.WORDS
_TRAINING = 1000
_HELD_OUT = 200
_LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Task:
    rows: Callable[[], tuple[list[Row], list[Row]]]  # for training, and held out
    reward: Callable[..., Sequence[Any]] | None  # 1 for a right answer. A game has its own.
    max_tokens: int
    system_prompt: str | None = demo.SETTINGS["system_prompt"]
    model: str = demo.MODEL
    target: float = 0.85  # for the mean reward of the held-out rows
    steps: int = 40  # after which a run has failed to reach the target
    settings: Mapping[str, Any] = field(default_factory=dict)  # for `GRPOConfig`
    game: Callable[[], Any] | None = None
    held_out_game: Callable[[], Any] | None = None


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


def _lists_to_reverse() -> tuple[list[Row], list[Row]]:
    rows = backwards.problems(_TRAINING + _HELD_OUT)
    return rows[:_TRAINING], rows[_TRAINING:]


def of_reasoning_gym(data: str, max_completion_length: int, system_prompt: str | None) -> Task:
    def rows() -> tuple[list[Row], list[Row]]:
        return list(load_prompts(data, split="train")), list(load_prompts(data, split="test"))

    return Task(rows, reasoning_gym_score, max_completion_length, system_prompt)


def at_random(completions: Sequence[Any], **_: Any) -> list[float]:
    """The trainer seeds Python's generator at each step."""
    return [float(random.random() < 0.5) for _ in completions]


def _openings() -> tuple[list[Row], list[Row]]:
    """The game adds its first scene to the user's message."""
    row: Row = {"prompt": ""}
    return [row] * _TRAINING, [row] * _HELD_OUT


_LARGEST = Task(demo.rows, answer_match, demo.SETTINGS["max_completion_length"])
_NEEDLE = of_reasoning_gym(
    "reasoning-gym:needle_haystack:min_num_statements=2,max_num_statements=3",
    max_completion_length=8,
    system_prompt="Answer in one word.",
)

TASKS = {
    "largest": _LARGEST,
    "last-word": Task(_word_lists, names_only_the_answer, 12),
    "backwards": Task(_lists_to_reverse, backwards.is_right, 12),
    "word-problems": Task(word_problems.rows, answer_match, 96, system_prompt=None, target=0.5),
    "random": replace(_LARGEST, reward=at_random, target=1.0, steps=50),
    "treasure-hunt": Task(
        _openings,
        reward=None,
        max_tokens=160,
        settings={"max_turn_length": 8},
        game=treasure_hunt.TreasureHunt,
        held_out_game=partial(treasure_hunt.TreasureHunt, treasure_hunt.HELD_OUT),
    ),
    "needle": replace(_NEEDLE, model=_LARGER_MODEL, target=0.8),
}
