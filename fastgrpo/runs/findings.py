"""Checks a run's metrics: is the reward rising, and is there a sign of a common problem?"""

import itertools
import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

from fastgrpo.runs.history import COLLAPSE, RECOVERY, TAKEN_BACK, History

# With fewer log entries than this, the start and the end of a run are not compared.
_MIN_LOGS = 8
_NEAR_THE_BEST = 0.85
# A peak is the highest of many means, so a fall from it must be this many standard errors.
_FALL_FROM_A_PEAK = 5


class Finding(NamedTuple):
    title: str
    advice: str
    is_good: bool = False


def verdict(history: History) -> str:
    """What the training reward did, for as long as it measured the same thing."""
    latest = history.since_the_task_changed()
    if latest.collapse:
        return "The run collapsed."
    if len(latest) == len(history):
        return _trend(history)
    step = next(iter(latest))["step"]
    return (
        "The data, the rewards or the sampling changed, so this counts only from step "
        f"{step:,}. {_trend(latest)}"
    )


def _trend(history: History) -> str:
    """Compares the training reward in the first and the last quarter of the logs."""
    first, last = _ends(history, "reward")
    divergences = history.values("teacher_kl")
    if divergences and not history.values("reward"):
        return f"The KL to the teacher went from {divergences[0]:.3g} to {divergences[-1]:.3g}."
    if not first:
        return "It is too early to say whether the reward is rising."
    fall = _fall_from_the_peak(history)
    if fall:
        return fall
    before = fmean(first)
    after = fmean(last)
    deviations = [value - before for value in first] + [value - after for value in last]
    spread = math.hypot(*deviations)  # Unlike a sum of squares, this cannot overflow.
    noise = 2 * spread / math.sqrt(len(first) * (len(first) - 1))  # two standard errors
    if abs(after - before) <= noise:
        return f"The reward went from {before:.3g} to {after:.3g}, which is within its noise."
    direction = "rose" if after > before else "fell"
    return f"The reward {direction} from {before:.3g} to {after:.3g}."


def _fall_from_the_peak(history: History) -> str | None:
    """A run that rose and then fell may end where it began."""
    points = history.points("reward")
    values = [value for _, value in points]
    # Between neighbours, a real rise or fall makes few large differences, and noise makes many.
    noise = median(abs(second - first) for first, second in itertools.pairwise(values))
    for size in (len(values) // 4, len(values) // 8):
        size = max(size, 2)
        starts = range(len(values) - size + 1)
        start = max(starts, key=lambda start: fmean(values[start : start + size]))
        peak = fmean(values[start : start + size])
        end = fmean(values[-size:])
        is_large = peak - end > (max(values) - min(values)) / 3
        if is_large and peak - end > _FALL_FROM_A_PEAK * noise * math.sqrt(2 / size):
            step = points[start + size // 2][0]
            return f"The reward fell from {peak:.3g}, around step {step:,}, to {end:.3g}."
    return None


def findings(history: History, best_reward: float | None = None) -> Iterator[Finding]:
    """`best_reward` is the highest that a completion is known to have got."""
    history = history.since_the_task_changed()
    yield from _events(history)
    is_learned = best_reward is not None and _is_learned(history, best_reward)
    if is_learned:
        yield Finding(
            "The model has learned the task",
            f"Lately the training reward is {_recent_mean(history, 'reward'):.3g}, near the best "
            f"that was seen, {best_reward:.3g}. Groups with no spread and a low entropy are normal "
            "then, and more steps would add little. Read some completions below to check that they "
            "deserve their reward. To go further, use harder prompts.",
            is_good=True,
        )
    else:
        yield from _flat_groups(history)
    yield from _truncation(history)
    yield from _episode_errors(history)
    if not is_learned:
        yield from _collapsing_entropy(history)
    yield from _growing_gap(history)
    yield from _skipped_steps(history)


def _events(history: History) -> Iterator[Finding]:
    for sentence in history.sentences(COLLAPSE):
        yield Finding("The run collapsed", sentence)
    for sentence in history.sentences(RECOVERY):
        yield Finding("The run recovered from a collapse", sentence)
    for sentence in history.sentences(TAKEN_BACK):
        yield Finding("The first steps were taken back", sentence)


def _flat_groups(history: History) -> Iterator[Finding]:
    share = _recent_mean(history, "frac_reward_zero_std")
    is_helped = history.values("teacher_kl") or _recent_mean(history, "hints/groups")
    if share > 0.8 and not is_helped:
        yield Finding(
            "No spread in rewards",
            f"Lately, in {share:.0%} of groups every completion got the same reward, and such a "
            "group teaches nothing. If the reward is high, the task is solved and needs harder "
            "prompts. If not, check the reward functions with a dry run, give partial credit, or "
            "raise the temperature or num_generations.",
        )


def _truncation(history: History) -> Iterator[Finding]:
    share = _recent_mean(history, "completions/clipped_ratio")
    if share > 0.5 and history.values("reward"):
        yield Finding(
            "Most completions are truncated",
            f"Lately {share:.0%} hit the length limit, so the rewards judge unfinished text. Raise "
            "max_completion_length, ask for shorter answers, or add a stop string.",
        )


def _episode_errors(history: History) -> Iterator[Finding]:
    share = _recent_mean(history, "episodes/errors")
    if share > 0.25:
        yield Finding(
            "Many episodes meet an error",
            f"Lately {share:.0%} did. The commonest errors are listed below. Mend the tool or the "
            "environment, or describe its use more clearly to the model.",
        )


def _collapsing_entropy(history: History) -> Iterator[Finding]:
    first, last = _ends(history, "entropy")
    if first and fmean(last) < fmean(first) / 4:
        yield Finding(
            "Entropy is collapsing",
            f"It fell from {fmean(first):.3g} to {fmean(last):.3g}, so the model has nearly "
            "stopped exploring. That is fine once the reward is as high as you want. If it isn't, "
            "lower learning_rate, or raise epsilon_high or beta.",
        )


def _growing_gap(history: History) -> Iterator[Finding]:
    # Stale completions have a gap of their own, which the trainer keeps within bounds.
    if _recent_mean(history, "staleness"):
        return
    first, last = _ends(history, "sampling/sampling_logp_difference/mean")
    if first and fmean(last) > max(2 * fmean(first), 0.02):
        yield Finding(
            "The gap between engine and trainer is growing",
            f"Their log-probs differed by {fmean(first):.2g} a token, and now by "
            f"{fmean(last):.2g}. Runs often diverge after this. Lower learning_rate, or use the "
            "built-in engine, or float16 in place of bfloat16.",
        )


def _skipped_steps(history: History) -> Iterator[Finding]:
    counts = history.values("skipped_steps")
    if counts and counts[-1] > max(8, history.last_step / 10):
        yield Finding(
            "Many steps were skipped",
            f"The gradient was not finite in {counts[-1]:.0f} steps. Lower learning_rate, or use "
            "float32.",
        )


def _is_learned(history: History, best_reward: float) -> bool:
    """Whether the reward began low and is now near the best.

    A model that earns only partial credit, or only a reward for form, is stuck and has not learned.
    """
    rewards = history.values("reward")
    if len(rewards) < _MIN_LOGS or best_reward < 1 or _has_unearned_reward(history):
        return False
    return fmean(rewards[:3]) < _NEAR_THE_BEST * best_reward <= _recent_mean(history, "reward")


def _has_unearned_reward(history: History) -> bool:
    """Whether one of the reward functions has stayed at 0."""
    for name in set(itertools.chain.from_iterable(history)):
        is_a_reward = name.startswith("rewards/") and name.endswith("/mean")
        if is_a_reward and set(history.values(name)) == {0}:
            return True
    return False


def _ends(history: History, name: str) -> tuple[list[float], list[float]]:
    """The first and the last quarter of the values. Both are empty if there are too few."""
    values = history.values(name)
    if len(values) < _MIN_LOGS:
        return [], []
    size = len(values) // 4
    return values[:size], values[-size:]


def _recent_mean(history: History, name: str) -> float:
    """The mean of the last quarter of the values, or of the last three if that is more."""
    values = history.values(name)
    if not values:
        return 0.0
    size = max(len(values) // 4, 3)
    return fmean(values[-size:])
