"""Runs episodes on an engine until each has become a trajectory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastgrpo.rollout.engine import Engine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import Completion, Request
from fastgrpo.training.types import Episode, Prompt, Trajectory

# A group's trajectories, with None in place of each episode that is still under way.
Unfinished = list[Trajectory | None]


@dataclass(frozen=True)
class SingleTurn:
    """The episode in which the model answers once."""

    prompt: Prompt

    def after_turn(self, completion: Completion) -> Trajectory:
        prompt, ids, cut = self.prompt, completion.token_ids, completion.finish_reason == "length"
        return Trajectory(prompt.token_ids, ids, (True,) * len(ids), prompt, completion.text, cut, completion.logprobs)


class Episodes:
    """The episodes under way on one engine. None of them waits for another's turn to end."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._ids = engine, itertools.count()
        self._running: dict[int, tuple[Request, Episode, Unfinished, int]] = {}

    def start(self, episodes: Sequence[Episode], params: SamplingParams) -> list[Unfinished]:
        """`episodes` come in groups of `params.n` with the same prompt. `after_turn` fills in the returned lists."""
        prompts = [episode.prompt.token_ids for episode in episodes[:: params.n]]
        groups: list[Unfinished] = [[None] * params.n for _ in prompts]
        for request, episode in zip(self._engine.requests(prompts, params), episodes, strict=True):
            group, member = divmod(request.id, params.n)
            self._submit(replace(request, id=next(self._ids)), episode, groups[group], member)
        return groups

    def after_turn(self, completion: Completion) -> None:
        request, episode, group, member = self._running.pop(completion.request_id)
        outcome = episode.after_turn(completion)
        if isinstance(outcome, Trajectory):
            group[member] = outcome
        else:
            request = replace(request, prompt_ids=outcome, seed=f"{request.seed}/{len(outcome)}")
            self._submit(request, episode, group, member)

    def _submit(self, request: Request, episode: Episode, group: Unfinished, member: int) -> None:
        self._engine.submit(request)
        self._running[request.id] = request, episode, group, member
