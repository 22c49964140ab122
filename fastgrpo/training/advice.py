"""Says what sampled groups mean for training, and what to change."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastgrpo.episodes.records import errors_of
from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards, trajectories_of
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.batch import Batch
from fastgrpo.training.hints import hint_length
from fastgrpo.training.ways_in import way_in
from fastgrpo.util.text import printable, quoted

_FEW_TEACH = 0.3  # a share of the groups
_MANY_CUT = 0.2  # a share of the completions


class StepTime(NamedTuple):
    """The seconds of one optimizer step."""

    sampling: float
    rewards: float
    update: float


def why_nothing_is_learned(groups: Sequence[ScoredGroup], batch: Batch) -> str | None:
    """The likely cause and its fix, or None if some token has an advantage to learn from."""
    if batch.teaching_groups():
        return None
    trajectories = trajectories_of(groups)
    totals, _ = stacked_rewards(groups)
    example = f"One completion was {quoted(trajectories[0].text):.200}."
    if all(errors_of(trajectory) for trajectory in trajectories):
        return f"Every episode met an error. The first was {quoted(errors_of(trajectories[0])[0])}."
    if totals.isnan().all() and list(groups[0].rewards_by_name) == ["agent"]:
        return (
            "The agent gives no reward, and there is no reward function. Return a number from it, "
            'or let its program print a last line such as {"reward": 1}.'
        )
    if totals.isnan().all():
        return (
            "Every reward is None. "
            f"Check the columns and the text that the reward functions read. {example}"
        )
    if any(batch.episode_advantages):
        return (
            "The completions whose rewards differ are masked. "
            "Raise max_completion_length, or check env_mask."
        )
    if_right = (
        "If the answers are right, the model has mastered these prompts: "
        "stop here, or give it harder ones."
    )
    if all(map(_has_one_completion, groups)):
        if_wrong = "If they are wrong, raise temperature, top_k or top_p."
        return f"The completions in each group are identical. {if_right} {if_wrong} {example}"
    if (nanstd(totals, 1) > 1e-8).any():
        return "The rewards differ, but advantage_func gives every completion 0."

    values = totals[~totals.isnan()].unique()
    found = "The reward depends only on the prompt."
    if len(values) == 1:
        found = f"Every completion gets {values.item():g}."
    if all(trajectory.truncated for trajectory in trajectories):
        cause = "All are cut off at the length limit, so raise max_completion_length."
        return f"{found} {cause} {example}"
    if_wrong = (
        "If they are wrong, the task may be too hard: "
        "check the reward function, or give partial credit."
    )
    return f"{found} {if_right} {if_wrong} {example}"


def _has_one_completion(group: ScoredGroup) -> bool:
    return len({trajectory.completion_ids for trajectory in group.trajectories}) == 1


def advice(
    groups: Sequence[ScoredGroup],
    batch: Batch,
    time: StepTime,
    steps: int,
    args: TrainingSettings,
    teacher_kl: float | None = None,
) -> str:
    """For a dry run, whose real run would take `steps` steps."""
    points = [_teaching(groups, batch, args) if teacher_kl is None else _from_a_teacher(teacher_kl)]
    if list(groups[0].rewards_by_name) != ["no_reward"]:
        points += [_lengths(groups, args), *_constant_rewards(groups)]
    points.append(_time(time, steps, args))
    lines = [f"\nFrom {batch.groups} groups of {batch.group_size} completions:"]
    for point in points:
        lines += textwrap.wrap(
            printable(point),
            110,
            initial_indent="- ",
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _from_a_teacher(kl: float) -> str:
    return (
        f"The teacher has something to teach in every group. The model is {kl:.3g} nats a token "
        "from it, and training lowers that."
    )


def _teaching(groups: Sequence[ScoredGroup], batch: Batch, args: TrainingSettings) -> str:
    teaching = len(batch.teaching_groups())
    found = (
        f"{teaching / len(groups):.0%} of the groups would teach. "
        "A group teaches if some of its completions get a higher reward than others."
    )
    hinted = sum(bool(hint_length(group)) for group in groups)
    if hinted:
        found += f" {hinted} of the prompts always failed, and have a hint."
    if teaching >= _FEW_TEACH * len(groups):
        return f"{found} That is enough."
    totals, _ = stacked_rewards(groups)
    best = max(totals.nan_to_num(0.0).max().item(), 1.0)
    if (totals >= best).float().mean() > 0.5:
        return f"{found} Most already get the best reward, so use harder prompts."
    found += " Most of the sampling would be wasted."
    others = "give partial credit, use easier prompts or a larger model, or raise num_generations"
    if args.hint_column:
        return f"{found} Check that the solutions fit in max_completion_length, or {others}."
    way = way_in([group.trajectories[0].prompt for group in groups])
    return f"{found} {way} Or {others}."


def _lengths(groups: Sequence[ScoredGroup], args: TrainingSettings) -> str:
    trajectories = trajectories_of(groups)
    cut = sum(each.truncated for each in trajectories)
    longest = max(len(each.completion_ids) for each in trajectories)
    found = (
        f"{cut} of {len(trajectories)} completions hit the length limit, "
        f"and the longest has {longest:,} tokens."
    )
    if cut <= _MANY_CUT * len(trajectories):
        return found
    if args.max_completion_length and longest >= args.max_completion_length:
        limit = "max_completion_length"
    elif args.max_turn_length:
        limit = "max_turn_length"
    else:
        limit = "max_seq_length"
    return (
        f"{found} The rewards judge those unfinished. "
        f"Unless you want shorter answers, raise {limit}."
    )


def _constant_rewards(groups: Sequence[ScoredGroup]) -> Iterator[str]:
    _, by_name = stacked_rewards(groups)
    constant = {name: own for name, own in by_name.items() if not (nanstd(own, 1) > 1e-8).any()}
    if not constant:
        yield "Every reward varies within some group."
    for name, rewards in constant.items():
        reward = f"The reward {quoted(name)}"
        values = rewards[~rewards.isnan()].unique().tolist()
        if not values and name == "agent" and len(by_name) > 1:
            continue  # It leaves the judging to the others.
        if not values:
            yield f"{reward} is always None. Check the columns and the text that it reads."
        elif len(values) == 1:
            yield (
                f"{reward} never varies: it is always {values[0]:g}, so it teaches nothing yet. "
                "Check it against the completions above, and say in the prompt what it rewards, "
                "or give partial credit."
            )
        else:
            yield (
                f"{reward} never varies within a group, so it teaches nothing yet. "
                "Check that it reads the completion, or give partial credit."
            )


def _time(time: StepTime, steps: int, args: TrainingSettings) -> str:
    sentences = [
        f"A step takes about {sum(time):.1f} s: {time.sampling:.1f} to sample, "
        f"{time.rewards:.1f} for the rewards and {time.update:.1f} for the update."
    ]
    if steps:
        whole = _duration(steps * sum(time))
        sentences.append(f"The run's {steps:,} steps would take about {whole}.")
    sentences += [
        "That leaves out evaluations, and changes as the answers get longer or shorter.",
        f"To be quicker, take fewer steps, or {_quicker(time, args)}.",
    ]
    return " ".join(sentences)


def _quicker(time: StepTime, args: TrainingSettings) -> str:
    """How to shorten the longest part of a step."""
    if time.sampling == max(time):
        if args.max_staleness:
            return "lower max_completion_length"
        return "lower max_completion_length, or sample ahead with max_staleness=4"
    if time.rewards == max(time):
        return "make slow rewards async, or wrap them in in_background"
    return "lower per_device_train_batch_size, or shorten the prompts"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
