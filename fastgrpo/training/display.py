"""Describes a batch's completions for the progress bar, the report and a dry run."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from fastgrpo.data.images import as_data_uri, open_image
from fastgrpo.episodes.conversation import conversation, prompt_text, shortened
from fastgrpo.episodes.records import answer_of, as_json, errors_of
from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.episodes.types import Prompt, Trajectory
from fastgrpo.layers.image_tokens import images_of
from fastgrpo.runs.records import Example, Noted, StepSummary, or_none
from fastgrpo.training.batch import Batch
from fastgrpo.util.text import printable, quoted

_LONGEST_BESIDE_NOTES = 1000  # characters
_MOST_ERRORS = 5  # different ones that are kept of a step
_MOST_PICTURES = 4
_PICTURE_SIZE = (256, 256)


def step_summary(
    groups: Sequence[ScoredGroup], reward: float, step: int, tokens_per_second: float
) -> StepSummary:
    """Its example is the group whose rewards differ most, which has the most to teach."""
    trajectories = trajectories_of(groups)
    example = _example(max(groups, key=_spread), step)
    errors = Counter(error for each in trajectories for error in errors_of(each))
    if errors:
        commonest = errors.most_common(_MOST_ERRORS)
        example["errors"] = {shortened(text): count for text, count in commonest}
    length = fmean(trajectory.scored for trajectory in trajectories)
    return StepSummary(reward, length, tokens_per_second, example)


def notes_of(groups: Sequence[ScoredGroup], step: int) -> list[Noted]:
    """A record for each completion about which a reward function has called `log_extra`."""
    records = []
    for group in groups:
        for member, trajectory in enumerate(group.trajectories):
            if not group.notes[member]:
                continue
            record = Noted(
                step=step,
                prompt=shortened(prompt_text(trajectory.prompt), _LONGEST_BESIDE_NOTES),
                completion=shortened(trajectory.text, _LONGEST_BESIDE_NOTES),
                reward=or_none(group.rewards[member].item()),
                notes=as_json(group.notes[member]),
            )
            records.append(record)
    return records


def print_completions(groups: Sequence[ScoredGroup], batch: Batch, limit: int | None) -> None:
    """Texts are printed in quotes, so that a model's text cannot pass for one of our lines."""
    members = [(group, member) for group in groups for member in range(batch.group_size)]
    lines = []
    for (group, member), advantage in zip(members, batch.episode_advantages[:limit], strict=False):
        prompt = group.trajectories[member].prompt
        if member == 0 or prompt.content != group.trajectories[member - 1].prompt.content:
            lines += _prompt_lines(prompt)
        lines.append(_reward_line(group, member, advantage))
        lines += _episode_lines(group.trajectories[member])
    print(printable("\n".join(lines)), flush=True)


def _prompt_lines(prompt: Prompt) -> list[str]:
    lines = [f"\nPrompt: {quoted(prompt_text(prompt))}"]
    if "answer" in prompt.columns:
        lines.append(f"Answer: {quoted(prompt.columns['answer'])}")
    if prompt.hint:
        lines.append(f"Hint: {quoted(prompt.hint.text)}")
    return lines


def _reward_line(group: ScoredGroup, member: int, advantage: float) -> str:
    parts = [f"{name} {values[member]:.3g}" for name, values in group.rewards_by_name.items()]
    parts += [f"{name} {quoted(value)}" for name, value in group.notes[member].items()]
    if group.trajectories[member].truncated:
        parts.append("truncated")
    return f"  reward {group.rewards[member]:.3g}, advantage {advantage:+.2f} ({', '.join(parts)})"


def _episode_lines(trajectory: Trajectory) -> list[str]:
    if not trajectory.interaction and len(trajectory.messages) == 1:
        return [f"    {quoted(trajectory.text)}"]
    lines = [f"    {said['role']}: {quoted(said['text'])}" for said in conversation(trajectory)]
    lines += [f"    error: {quoted(text)}" for text in errors_of(trajectory)]
    return lines


def _ranked(group: ScoredGroup) -> list[tuple[float, int]]:
    """Each reward with its member, from the worst to the best."""
    members = enumerate(group.rewards.tolist())
    judged = [(reward, member) for member, reward in members if not math.isnan(reward)]
    return sorted(judged) or [(0.0, 0)]


def _spread(group: ScoredGroup) -> float:
    ranked = _ranked(group)
    return ranked[-1][0] - ranked[0][0]


def _example(group: ScoredGroup, step: int) -> Example:
    ranked = _ranked(group)
    _, worst = ranked[0]
    _, best = ranked[-1]
    prompt = group.trajectories[best].prompt
    example = Example(
        step=step,
        prompt=shortened(prompt_text(prompt)),
        best=answer_of(group, best),
        worst=answer_of(group, worst),
    )
    images = images_of(prompt.token_ids)
    if images:
        example["images"] = [_thumbnail(source) for source in images.sources[:_MOST_PICTURES]]
    return example


def _thumbnail(source: object) -> str:
    picture = open_image(source)
    picture.thumbnail(_PICTURE_SIZE)
    return as_data_uri(picture, "jpeg")
