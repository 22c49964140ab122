"""Says what a dry run's groups mean for the training that would follow, and what to change."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards, trajectories_of
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.types import Sample
from fastgrpo.util.text import printable, quoted

_FEW_TEACH, _MANY_CUT = 0.3, 0.2  # shares from which there is advice


class StepTime(NamedTuple):
    """The seconds of one optimizer step."""

    sampling: float
    rewards: float
    update: float


def advice(
    groups: Sequence[ScoredGroup],
    samples: Sequence[Sample],
    time: StepTime,
    steps: int,
    args: GRPOConfig,
) -> str:
    points = [
        _teaching(groups, samples),
        _lengths(groups, args),
        *_constant_rewards(groups),
        _time(time, steps, args),
    ]
    lines = (
        textwrap.fill(printable(point), 110, initial_indent="- ", subsequent_indent="  ")
        for point in points
    )
    return "\n".join(
        [f"\nFrom {len(groups)} groups of {len(groups[0].trajectories)} completions:", *lines]
    )


def _teaching(groups: Sequence[ScoredGroup], samples: Sequence[Sample]) -> str:
    size = len(samples) // len(groups)
    teaches = [
        any(x.advantage and x.scored for x in samples[at : at + size])
        for at in range(0, len(samples), size)
    ]
    found = (
        f"{sum(teaches) / len(groups):.0%} of the groups would teach. A group teaches if some of its completions get a "
        "higher reward than others."
    )
    if sum(teaches) >= _FEW_TEACH * len(groups):
        return f"{found} That is enough."
    totals, _ = stacked_rewards(groups)
    best = max(totals.nan_to_num(0.0).max().item(), 1.0)
    if (totals >= best).float().mean() > 0.5:
        return f"{found} Most already get the best reward, so use harder prompts."
    return (
        f"{found} Most of the sampling would be wasted. Give partial credit, use easier prompts or a larger model, "
        "raise num_generations, or begin with a warm start."
    )


def _lengths(groups: Sequence[ScoredGroup], args: GRPOConfig) -> str:
    trajectories = trajectories_of(groups)
    cut, longest = (
        sum(each.truncated for each in trajectories),
        max(len(each.completion_ids) for each in trajectories),
    )
    found = f"{cut} of {len(trajectories)} completions hit the length limit, and the longest has {longest:,} tokens."
    if cut <= _MANY_CUT * len(trajectories):
        return found
    is_own_limit = longest >= (args.max_completion_length or float("inf"))
    limit = (
        "max_completion_length"
        if is_own_limit
        else "max_turn_length"
        if args.max_turn_length
        else "max_seq_length"
    )
    return f"{found} The rewards judge those unfinished. Unless you want shorter answers, raise {limit}."


def _constant_rewards(groups: Sequence[ScoredGroup]) -> Iterator[str]:
    silent = {
        name: own
        for name, own in stacked_rewards(groups)[1].items()
        if not (nanstd(own, 1) > 1e-8).any()
    }
    for name, rewards in silent.items():
        values = rewards[~rewards.isnan()].unique().tolist()
        if not values:
            yield f"The reward {quoted(name)} is always None. Check the columns and the text that it reads."
        elif len(values) == 1:
            yield (
                f"The reward {quoted(name)} never varies: it is always {values[0]:g}, so it teaches nothing yet. Check "
                "it against the completions above, and say in the prompt what it rewards, or give partial credit."
            )
        else:
            yield (
                f"The reward {quoted(name)} never varies within a group, so it teaches nothing yet. Check that it "
                "reads the completion, or give partial credit."
            )
    if not silent:
        yield "Every reward varies within some group."


def _time(time: StepTime, steps: int, args: GRPOConfig) -> str:
    parts = f"{time.sampling:.1f} to sample, {time.rewards:.1f} for the rewards and {time.update:.1f} for the update"
    whole = f" The run's {steps:,} steps would take about {_duration(steps * sum(time))}." * bool(
        steps
    )
    cure = {
        "sampling": "lower max_completion_length"
        + (", or sample ahead with recipe='fast'" * (not args.max_staleness)),
        "rewards": "make slow rewards async, or wrap them in in_background",
        "update": "lower per_device_train_batch_size, or shorten the prompts",
    }[max(time._fields, key=time._asdict().__getitem__)]
    return (
        f"A step takes about {sum(time):.1f} s: {parts}.{whole} That leaves out evaluations, and changes as the "
        f"answers get longer or shorter. To be quicker, take fewer steps, or {cure}."
    )


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"
