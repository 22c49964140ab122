"""Ready-made reward functions, for plain and chat prompts.

They judge the model's answer, and not its thought. Their options are keyword arguments: set them
with `functools.partial`. `llm_judge` makes a reward function instead.
"""

from fastgrpo.rewards.answers import answer_match
from fastgrpo.rewards.code import unit_tests
from fastgrpo.rewards.form import length_penalty, tag_format
from fastgrpo.rewards.json_match import json_match
from fastgrpo.rewards.judge import llm_judge
from fastgrpo.rewards.reasoning_gym import reasoning_gym_score
from fastgrpo.rewards.results import WithFailures
from fastgrpo.rewards.wrappers import in_background, with_limits

__all__ = [
    "WithFailures",
    "answer_match",
    "in_background",
    "json_match",
    "length_penalty",
    "llm_judge",
    "reasoning_gym_score",
    "tag_format",
    "unit_tests",
    "with_limits",
]
