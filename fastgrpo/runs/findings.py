"""Checks a run's metrics: is the reward rising, and is there a sign of one of the common problems?"""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from fastgrpo.runs.records import History, points
from fastgrpo.runs.run import Run

# With fewer log entries than this, the start and the end of a run are not compared.
_MIN_LOGS = 8
_NEAR_THE_BEST = 0.85


class Finding(NamedTuple):
    title: str
    advice: str
    is_good: bool = False


def headline(history: History) -> str:
    """Held-out prompts are the better evidence, so they come first if they were scored before and after."""
    before, after = Run(history=history).held_out
    if before is None or after is None:
        return verdict(history)
    return f"The held-out reward went from {before:.3g} to {after:.3g}."


def verdict(history: History) -> str:
    first, last = _ends(history, "reward")
    if not first:
        return "It is too early to say whether the reward is rising."
    before, after = fmean(first), fmean(last)
    spread = math.hypot(
        *(value - before for value in first), *(value - after for value in last)
    )  # It cannot overflow.
    noise = 2 * spread / math.sqrt(len(first) * (len(first) - 1))
    if abs(after - before) <= noise:
        return f"The reward went from {before:.3g} to {after:.3g}, which is within its noise."
    return f"The reward {'rose' if after > before else 'fell'} from {before:.3g} to {after:.3g}."


def findings(history: History, best_reward: float | None = None) -> Iterator[Finding]:
    """`best_reward` is the highest that a completion is known to have got."""
    if is_learned := best_reward is not None and _is_learned(history, best_reward):
        yield Finding(
            "The model has learned the task",
            f"Lately the training reward is {_recent_mean(history, 'reward'):.3g}, near the best that was seen, "
            f"{best_reward:.3g}. Groups with no spread and a low entropy are normal then, and more steps would add "
            "little. Read some completions below to check that they deserve their reward. To go further, use harder "
            "prompts.",
            is_good=True,
        )
    if (flat := _recent_mean(history, "frac_reward_zero_std")) > 0.8 and not is_learned:
        yield Finding(
            "No spread in rewards",
            f"Lately, in {flat:.0%} of groups every completion got the same reward, and such a group teaches nothing. "
            "If the reward is high, the task is solved and needs harder prompts. If not, check the reward functions "
            "with a dry run, give partial credit, or raise the temperature or num_generations.",
        )
    if (cut := _recent_mean(history, "completions/clipped_ratio")) > 0.5:
        yield Finding(
            "Most completions are truncated",
            f"Lately {cut:.0%} hit the length limit, so the rewards judge unfinished text. Raise "
            "max_completion_length, ask for shorter answers, or add a stop string.",
        )
    if (failed := _recent_mean(history, "episodes/errors")) > 0.25:
        yield Finding(
            "Many episodes meet an error",
            f"Lately {failed:.0%} did. The commonest errors are listed below. Mend the tool or the environment, or "
            "describe its use more clearly to the model.",
        )
    first, last = _ends(history, "entropy")
    if first and fmean(last) < fmean(first) / 4 and not is_learned:
        yield Finding(
            "Entropy is collapsing",
            f"It fell from {fmean(first):.3g} to {fmean(last):.3g}, so the model has nearly stopped exploring. That "
            "is fine once the reward is as high as you want. If it isn't, lower learning_rate, or raise "
            "epsilon_high or beta.",
        )
    first, last = _ends(history, "sampling/sampling_logp_difference/mean")
    # Stale completions have a gap of their own, which the trainer keeps within bounds.
    if (
        first
        and fmean(last) > max(2 * fmean(first), 0.02)
        and not _recent_mean(history, "staleness")
    ):
        yield Finding(
            "The gap between engine and trainer is growing",
            f"Their log-probs differed by {fmean(first):.2g} a token, and now by {fmean(last):.2g}. Runs often "
            "diverge after this. Lower learning_rate, or use the built-in engine, or float16 in place of bfloat16.",
        )
    if (skipped := points(history, "skipped_steps")) and skipped[-1][1] > max(
        8, history[-1]["step"] / 10
    ):
        yield Finding(
            "Many steps were skipped",
            f"The gradient was not finite in {skipped[-1][1]:.0f} steps. Lower learning_rate, or use float32.",
        )


def _is_learned(history: History, best_reward: float) -> bool:
    """A model that has mastered only a reward for form, or only partial credit, is stuck and has not learned."""
    names = {
        key
        for entry in history
        for key in entry
        if key.startswith("rewards/") and key.endswith("/mean")
    }
    is_never_earned = any({value for _, value in points(history, name)} == {0} for name in names)
    rewards = [value for _, value in points(history, "reward")]
    if len(rewards) < _MIN_LOGS or best_reward < 1 or is_never_earned:
        return False
    return fmean(rewards[:3]) < _NEAR_THE_BEST * best_reward <= _recent_mean(history, "reward")


def _ends(history: History, name: str) -> tuple[list[float], list[float]]:
    """The first and the last quarter of the values."""
    values = [value for _, value in points(history, name)]
    size = len(values) // 4
    return (values[:size], values[-size:]) if len(values) >= _MIN_LOGS else ([], [])


def _recent_mean(history: History, name: str) -> float:
    values = [value for _, value in points(history, name)]
    return fmean(values[-max(len(values) // 4, 3) :]) if values else 0.0
