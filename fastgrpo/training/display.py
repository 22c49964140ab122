"""Describes a batch's completions for the progress bar, the report and a dry run."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fastgrpo.data.images import as_data_uri, open_image
from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards, trajectories_of
from fastgrpo.episodes.types import Prompt, Trajectory
from fastgrpo.layers.image_tokens import images_of
from fastgrpo.runs.records import Answer, Example, Noted, Said, StepSummary, or_none
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.types import Sample
from fastgrpo.util.text import printable, quoted, without_tokens

_LONGEST = 4000  # characters of a text that is kept
_LONGEST_BESIDE_NOTES = 1000
_MOST_ERRORS = 5  # different ones that are kept of a step
_MOST_PICTURES, _PICTURE_SIZE = 4, (256, 256)


def step_summary(
    groups: Sequence[ScoredGroup], reward: float, step: int, tokens_per_second: float
) -> StepSummary:
    """Its example is the group whose rewards differ most, which has the most to teach."""

    def ranked(group: ScoredGroup) -> list[tuple[float, int]]:
        return sorted(
            (r, i) for i, r in enumerate(group.rewards.tolist()) if not math.isnan(r)
        ) or [(0.0, 0)]

    group = max(groups, key=lambda group: ranked(group)[-1][0] - ranked(group)[0][0])
    best, worst = (_answer(group, ranked(group)[end][1]) for end in (-1, 0))
    prompt = group.trajectories[ranked(group)[-1][1]].prompt
    example = Example(step=step, prompt=_shortened(_prompt_text(prompt)), best=best, worst=worst)
    if images := images_of(prompt.token_ids):
        example["images"] = [_thumbnail(source) for source in images.sources[:_MOST_PICTURES]]
    if errors := Counter(_errors(trajectories_of(groups))):
        example["errors"] = {
            _shortened(text): count for text, count in errors.most_common(_MOST_ERRORS)
        }
    length = fmean(trajectory.scored for trajectory in trajectories_of(groups))
    return StepSummary(reward, length, tokens_per_second, example)


def notes_of(groups: Sequence[ScoredGroup], step: int) -> list[Noted]:
    """A record for each completion about which a reward function has called `log_extra`."""
    return [
        Noted(
            step=step,
            prompt=_shortened(_prompt_text(trajectory.prompt), _LONGEST_BESIDE_NOTES),
            completion=_shortened(trajectory.text, _LONGEST_BESIDE_NOTES),
            reward=or_none(reward),
            notes=_as_json(notes),
        )
        for group in groups
        for trajectory, reward, notes in zip(
            group.trajectories, group.rewards.tolist(), group.notes, strict=True
        )
        if notes
    ]


def print_completions(
    groups: Sequence[ScoredGroup], samples: Sequence[Sample], limit: int | None = None
) -> None:
    """Texts are printed in quotes, so that a model's text cannot pass for one of our lines."""
    lines, members = (
        [],
        [(group, *member) for group in groups for member in enumerate(group.trajectories)],
    )
    for (group, index, trajectory), sample in zip(members, samples[:limit], strict=False):
        if index == 0 or trajectory.prompt.content != group.trajectories[index - 1].prompt.content:
            lines.append(f"\nPrompt: {quoted(_prompt_text(trajectory.prompt))}")
            if "answer" in trajectory.prompt.columns:
                lines.append(f"Answer: {quoted(trajectory.prompt.columns['answer'])}")
        parts = [f"{name} {values[index]:.3g}" for name, values in group.rewards_by_name.items()]
        parts += [f"{name} {quoted(value)}" for name, value in group.notes[index].items()]
        parts += ["truncated"] * trajectory.truncated
        lines.append(
            f"  reward {group.rewards[index]:.3g}, advantage {sample.advantage:+.2f} ({', '.join(parts)})"
        )
        if not trajectory.interaction and len(trajectory.messages) == 1:
            lines.append(f"    {quoted(trajectory.text)}")
        else:
            lines += [
                f"    {said['role']}: {quoted(said['text'])}" for said in conversation(trajectory)
            ]
            lines += [f"    error: {quoted(text)}" for text in _errors([trajectory])]
    print(printable("\n".join(lines)), flush=True)


def why_nothing_is_learned(groups: Sequence[ScoredGroup], samples: Sequence[Sample]) -> str | None:
    """The likely cause and its fix, or None if some sample has an advantage to learn from."""
    if any(sample.advantage and sample.scored for sample in samples):
        return None
    trajectories, (totals, _) = trajectories_of(groups), stacked_rewards(groups)
    example = f"One completion was {quoted(trajectories[0].text):.200}."
    if all(each.interaction and each.interaction.errors for each in trajectories):
        return f"Every episode met an error. The first was {quoted(_errors(trajectories)[0])}."
    if totals.isnan().all():
        return f"Every reward is None. Check the columns and the text that the reward functions read. {example}"
    if any(sample.advantage for sample in samples):
        return "The completions whose rewards differ are masked. Raise max_completion_length, or check env_mask."
    learned = "If the answers are right, the model has mastered these prompts: stop here, or give it harder ones."
    if all(len({each.completion_ids for each in group.trajectories}) == 1 for group in groups):
        advice = "If they are wrong, raise temperature, top_k or top_p."
        return f"The completions in each group are identical. {learned} {advice} {example}"
    if (nanstd(totals, 1) > 1e-8).any():
        return "The rewards differ, but advantage_func gives every completion 0."
    values = totals[~totals.isnan()].unique()
    same = (
        f"Every completion gets {values.item():g}."
        if len(values) == 1
        else "The reward depends only on the prompt."
    )
    if all(trajectory.truncated for trajectory in trajectories):
        return (
            f"{same} All are cut off at the length limit, so raise max_completion_length. {example}"
        )
    advice = "If they are wrong, the task may be too hard: check the reward function, or give partial credit."
    return f"{same} {learned} {advice} {example}"


def _answer(group: ScoredGroup, index: int) -> Answer:
    by_name = {
        name: or_none(values[index].item()) for name, values in group.rewards_by_name.items()
    }
    trajectory = group.trajectories[index]
    answer = Answer(
        text=_shortened(trajectory.text),
        reward=or_none(group.rewards[index].item()),
        rewards=by_name,
    )
    if trajectory.interaction or len(trajectory.messages) > 1:
        answer["messages"], answer["errors"] = (
            conversation(trajectory),
            list(map(_shortened, _errors([trajectory]))),
        )
    if group.notes[index]:
        answer["notes"] = _as_json(group.notes[index])
    return answer


def conversation(trajectory: Trajectory) -> list[Said]:
    """Every message, with its thought and its calls written out, and the observation that ended the game."""
    said = []
    for message in trajectory.messages:
        thought = (
            [f"<think>{message['reasoning_content']}</think>"]
            if message.get("reasoning_content")
            else []
        )
        calls = [
            f"{x['function']['name']}({x['function']['arguments']})"
            for x in message.get("tool_calls", ())
        ]
        text = "\n".join(filter(None, [*thought, message["content"], *calls]))
        said.append(Said(role=message["role"], text=_shortened(text)))
    if trajectory.interaction and trajectory.interaction.last_observation:
        said.append(Said(role="user", text=_shortened(trajectory.interaction.last_observation)))
    return said


def _errors(trajectories: Sequence[Trajectory]) -> list[str]:
    return [text for each in trajectories if each.interaction for text in each.interaction.errors]


def _as_json(value: Any, levels: int = 8) -> Any:
    """A note may hold anything. What JSON lacks becomes text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and levels:
        return {str(key): _as_json(part, levels - 1) for key, part in value.items()}
    if isinstance(value, list | tuple) and levels:
        return [_as_json(part, levels - 1) for part in value]
    return or_none(value) if isinstance(value, int | float | None) else _shortened(str(value))


def _prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    return "\n".join(
        f"{message['role']}: {_content_text(message.get('content'))}" for message in prompt.content
    )


def _content_text(content: object) -> str:
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return str(content)
    return " ".join(str(part.get("text") or f"[{part.get('type')}]") for part in content)


def _thumbnail(source: object) -> str:
    picture = open_image(source)
    picture.thumbnail(_PICTURE_SIZE)
    return as_data_uri(picture, "jpeg")


def _shortened(text: str, longest: int = _LONGEST) -> str:
    text = without_tokens(text)
    return (
        text if len(text) <= longest else f"{text[: longest // 2]}\n[...]\n{text[-longest // 2 :]}"
    )
