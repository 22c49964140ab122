"""Describes a batch's completions for the progress bar, the report and a dry run."""

import math
from collections.abc import Sequence
from statistics import fmean

from fastgrpo.report.records import Answer, Example, StepSummary, or_none
from fastgrpo.text import printable, quoted, without_tokens
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.types import Prompt, Sample, ScoredGroup, stacked_rewards, trajectories_of

_LONGEST = 4000  # characters of a text that is kept


def step_summary(groups: Sequence[ScoredGroup], reward: float, step: int, tokens_per_second: float) -> StepSummary:
    """Its example is the group whose rewards differ most, which has the most to teach."""

    def ranked(group: ScoredGroup) -> list[tuple[float, int]]:
        return sorted((r, i) for i, r in enumerate(group.rewards.tolist()) if not math.isnan(r)) or [(0.0, 0)]

    group = max(groups, key=lambda group: ranked(group)[-1][0] - ranked(group)[0][0])
    best, worst = (_answer(group, ranked(group)[end][1]) for end in (-1, 0))
    example = Example(step=step, prompt=_shortened(_prompt_text(group.trajectories[0].prompt)), best=best, worst=worst)
    length = fmean(trajectory.scored for trajectory in trajectories_of(groups))
    return StepSummary(reward, length, tokens_per_second, example)


def print_completions(groups: Sequence[ScoredGroup], samples: Sequence[Sample], limit: int | None = None) -> None:
    """Texts are printed in quotes, so that a model's text cannot pass for one of our lines."""
    lines, members = [], [(group, *member) for group in groups for member in enumerate(group.trajectories)]
    for (group, index, trajectory), sample in zip(members, samples[:limit], strict=False):
        if index == 0:
            lines.append(f"\nPrompt: {quoted(_prompt_text(trajectory.prompt))}")
            if "answer" in trajectory.prompt.columns:
                lines.append(f"Answer: {quoted(trajectory.prompt.columns['answer'])}")
        parts = [f"{name} {values[index]:.3g}" for name, values in group.rewards_by_name.items()]
        parts += [f"{name} {quoted(value)}" for name, value in group.notes[index].items()]
        parts += ["truncated"] * trajectory.truncated
        lines.append(f"  reward {group.rewards[index]:.3g}, advantage {sample.advantage:+.2f} ({', '.join(parts)})")
        lines.append(f"    {quoted(trajectory.text)}")
    print(printable("\n".join(lines)), flush=True)


def why_nothing_is_learned(groups: Sequence[ScoredGroup], samples: Sequence[Sample]) -> str | None:
    """The likely cause and its fix, or None if some sample has an advantage to learn from."""
    if any(sample.advantage and sample.scored for sample in samples):
        return None
    trajectories, (totals, _) = trajectories_of(groups), stacked_rewards(groups)
    example = f"One completion was {quoted(trajectories[0].text):.200}."
    if totals.isnan().all():
        return f"Every reward is None. Check the columns and the text that the reward functions read. {example}"
    if any(sample.advantage for sample in samples):
        return "The completions whose rewards differ are masked. Raise max_completion_length, or check env_mask."
    if all(len({each.completion_ids for each in group.trajectories}) == 1 for group in groups):
        return f"The completions in each group are identical. Raise temperature, top_k or top_p. {example}"
    if (nanstd(totals, 1) > 1e-8).any():
        return "The rewards differ, but advantage_func gives every completion 0."
    values = totals[~totals.isnan()].unique()
    same = f"Every completion gets {values.item():g}." if len(values) == 1 else "The reward depends only on the prompt."
    if all(trajectory.truncated for trajectory in trajectories):
        return f"{same} All are cut off at the length limit, so raise max_completion_length. {example}"
    return f"{same} The task may be too hard or too easy: check the reward function, or give partial credit. {example}"


def _answer(group: ScoredGroup, index: int) -> Answer:
    by_name = {name: or_none(values[index].item()) for name, values in group.rewards_by_name.items()}
    text = _shortened(group.trajectories[index].text)
    return Answer(text=text, reward=or_none(group.rewards[index].item()), rewards=by_name)


def _prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    return "\n".join(f"{message['role']}: {message.get('content')}" for message in prompt.content)


def _shortened(text: str) -> str:
    text = without_tokens(text)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
