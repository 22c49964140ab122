"""A scored completion as a record, for a run's folder and its report."""

from collections.abc import Mapping
from typing import Any, cast

from fastgrpo.episodes.conversation import LONGEST, conversation, prompt_text, shortened
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.types import Trajectory
from fastgrpo.runs.records import Answer, Completion, or_none


def errors_of(trajectory: Trajectory) -> list[str]:
    return trajectory.interaction.errors if trajectory.interaction else []


def answer_of(group: ScoredGroup, member: int, longest: int | None = LONGEST) -> Answer:
    trajectory = group.trajectories[member]
    answer = Answer(
        text=shortened(trajectory.text, longest),
        reward=or_none(group.rewards[member].item()),
        rewards={name: or_none(own[member].item()) for name, own in group.rewards_by_name.items()},
    )
    if trajectory.interaction or len(trajectory.messages) > 1:
        answer["messages"] = conversation(trajectory, longest)
        answer["errors"] = [shortened(text) for text in errors_of(trajectory)]
    if trajectory.interaction:
        answer["turns"] = trajectory.turns
    if group.notes[member]:
        answer["notes"] = as_json(group.notes[member])
    if trajectory.prompt.hint:
        hint = shortened(trajectory.prompt.hint.text, longest)
        answer["notes"] = {"begins with the hint": hint, **answer.get("notes", {})}
    return answer


def completions_of(group: ScoredGroup) -> list[Completion]:
    """For a held-out prompt, whose seed is its row's place. No text is cut."""
    completions = []
    for member, trajectory in enumerate(group.trajectories):
        prompt = trajectory.prompt
        asked = {"row": prompt.seed, "prompt": shortened(prompt_text(prompt), None)}
        fields = {**asked, **answer_of(group, member, None), "truncated": trajectory.truncated}
        completion = cast(Completion, fields)
        if prompt.columns.get("answer") is not None:
            completion["answer"] = shortened(str(prompt.columns["answer"]), None)
        completions.append(completion)
    return completions


def as_json(value: Any, levels: int = 8) -> Any:
    """A note may hold anything. What JSON lacks becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and levels:
        return {str(key): as_json(part, levels - 1) for key, part in value.items()}
    if isinstance(value, list | tuple) and levels:
        return [as_json(part, levels - 1) for part in value]
    if isinstance(value, int | float | None):
        return or_none(value)
    return shortened(str(value))
