"""Runs episodes on an engine until each has become a trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastgrpo.rollout.engine import Engine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import Completion
from fastgrpo.training.types import Episode, Prompt, Trajectory


@dataclass(frozen=True)
class SingleTurn:
    """The episode in which the model answers once."""

    prompt: Prompt

    def after_turn(self, completion: Completion) -> Trajectory:
        prompt, ids, cut = self.prompt, completion.token_ids, completion.finish_reason == "length"
        return Trajectory(prompt.token_ids, ids, (True,) * len(ids), prompt, completion.text, cut, completion.logprobs)


def run_episodes(engine: Engine, episodes: Sequence[Episode], params: SamplingParams) -> list[Trajectory]:
    """`episodes` come in groups of `params.n` with the same prompt. None of them waits for another's turn to end."""
    trajectories: dict[int, Trajectory] = {}
    with engine:
        requests = engine.requests([episode.prompt.token_ids for episode in episodes[:: params.n]], params)
        for request in requests:
            engine.submit(request)
        while len(trajectories) < len(episodes):
            for completion in engine.step():
                request = requests[completion.request_id]
                outcome = episodes[request.id].after_turn(completion)
                if isinstance(outcome, Trajectory):
                    trajectories[request.id] = outcome
                else:
                    engine.submit(replace(request, prompt_ids=outcome, seed=f"{request.seed}/{len(outcome)}"))
    return [trajectories[request.id] for request in requests]
