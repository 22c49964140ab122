"""Tells the user when the completions teach nothing, and why."""

import logging

from fastgrpo.text import printable
from fastgrpo.training.types import Experience

logger = logging.getLogger(__name__)

_PATIENCE = 5


class StallWatch:
    """Says so, once for each streak, when several generation batches in a row teach nothing."""

    def __init__(self) -> None:
        self._streak = 0

    def observe(self, experience: Experience, group_size: int) -> None:
        self._streak = 0 if teaches(experience) else self._streak + 1
        if self._streak == _PATIENCE:
            logger.warning(
                "fastgrpo: nothing is being learned. GRPO learns from differences in reward within a group, and the "
                "last %d batches had none to learn from. %s",
                _PATIENCE, why_not(experience, group_size),
            )  # fmt: skip


def teaches(experience: Experience) -> bool:
    return any(sample.advantage and sample.scored for sample in experience.samples)


def why_not(experience: Experience, group_size: int) -> str:
    attempts, totals = experience.attempts, experience.rewards
    example = printable(f"One completion was {attempts[0].text!r:.200}.")
    if totals.isnan().all():
        return f"Every reward is None. Check the columns and the text that the reward functions read. {example}"
    if any(sample.advantage for sample in experience.samples):
        return "The completions whose rewards differ are masked. Raise max_completion_length, or check env_mask."
    if all(a.completion_ids == attempts[i - i % group_size].completion_ids for i, a in enumerate(attempts)):
        return (
            f"The completions in each group are identical. Raise the temperature, or loosen top_k and top_p. {example}"
        )
    values = totals[~totals.isnan()].unique()
    same = f"Every completion gets {values.item():g}." if len(values) == 1 else "The reward depends only on the prompt."
    if all(attempt.truncated for attempt in attempts):
        return f"{same} All are cut off at the length limit, so raise max_completion_length. {example}"
    return f"{same} The task may be too hard or too easy: check the reward function, or give partial credit. {example}"
