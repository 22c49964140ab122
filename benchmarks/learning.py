"""Times training until the held-out score reaches a target. docs/performance.md has the method."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.tasks import TASKS, Task, of_reasoning_gym
from benchmarks.training import Clock, new_adapter, train
from fastgrpo.data import demo
from fastgrpo.data.columns import Row
from fastgrpo.data.rows import Rows
from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.prompts import PromptRules, PromptSource
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.source import Source
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.declaring import filled
from fastgrpo.settings.episodes import EpisodeSettings

STEP_SIZE = 32
STEPS = 60
TARGET = 0.85
TRL_LEARNING_RATE = 1e-3  # unless its settings give one
_STRIDE = 4  # steps between two evaluations
# The training reward lags behind the model, so evaluations start this far below the target.
_NEAR = 0.07


def run_once(
    contender: str = "fastgrpo",
    settings: Mapping[str, Any] | None = None,
    *,
    task: str = "largest",
    seed: int = 0,
    model: str = demo.MODEL,
    steps: int = STEPS,
    target: float = TARGET,
    max_seconds: float | None = None,
    gym: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains once in this process, with "fastgrpo" or "trl".

    `settings` are fields of that library's `GRPOConfig`. `gym` has the arguments of
    `of_reasoning_gym`, for a task that is not one of `TASKS`. The record describes the first step
    that reached the target or, if `reached` is False, the last step.
    """
    chosen = of_reasoning_gym(**gym) if gym else TASKS[task]
    rows, held_out = (list(Rows.of(part).as_chat(chosen.system_prompt)) for part in chosen.rows())
    defaults = {"seed": seed, "max_steps": steps, "max_completion_length": chosen.max_tokens}
    config: dict[str, Any] = {**defaults, **(settings or {})}
    if contender == "trl":
        config.setdefault("learning_rate", TRL_LEARNING_RATE)

    with new_adapter(model, seed) as adapter:
        score = held_out_scorer(adapter, chosen, held_out)
        race = _Race(Path(adapter).parent, score, target, max_seconds or math.inf)
        train(
            contender,
            model,
            adapter,
            rows=rows,
            reward=chosen.reward,
            step_size=STEP_SIZE,
            settings=config,
            clock=race,
        )
        reached, step = race.outcome()
    end = race.curve[step - 1]
    return {
        "reached": reached,
        "steps": end["step"],
        "seconds": end["seconds"],
        "score": race.scores.get(end["step"]),
        # Both libraries log this as the sampled tokens together with their prompts.
        "num_tokens": end.get("num_tokens"),
        "scores": sorted(race.scores.items()),
        "curve": race.curve,
    }


def first_pass(passes: Callable[[int], bool], step: int) -> int:
    """Goes back from a passing `step`, a stride at a time, to one that fails. Then bisects."""
    low = (step - 1) // _STRIDE * _STRIDE
    high = step
    while low and passes(low):
        high = low
        low -= _STRIDE
    while high - low > 1:
        middle = (low + high) // 2
        if passes(middle):
            high = middle
        else:
            low = middle
    return high


class _Race(Clock):
    """Saves the adapter after each step. Stops once the held-out score passes or time is up."""

    def __init__(
        self, folder: Path, score: Callable[[Path], float], target: float, max_seconds: float
    ) -> None:
        super().__init__()
        self._folder = folder
        self._score = score
        self._target = target
        self._max_seconds = max_seconds
        self.scores: dict[int, float] = {}

    def should_stop(self, model: nn.Module) -> bool:
        step = len(self.curve)
        torch.save(trained_weights(model), self._folder / f"{step}.pt")
        if self.curve[-1]["seconds"] > self._max_seconds:
            return True
        rewards = [entry["reward"] for entry in self.curve[-_STRIDE:] if "reward" in entry]
        is_near = bool(rewards) and statistics.fmean(rewards) >= self._target - _NEAR
        return step % _STRIDE == 0 and is_near and self._passes(step)

    def outcome(self) -> tuple[bool, int]:
        """Whether the target was reached in time, and the step to report."""
        steps_in_time = sum(entry["seconds"] <= self._max_seconds for entry in self.curve)
        if steps_in_time and self._passes(steps_in_time):
            return True, first_pass(self._passes, steps_in_time)
        return False, max(steps_in_time, 1)

    def _passes(self, step: int) -> bool:
        if step not in self.scores:
            self.scores[step] = self._score(self._folder / f"{step}.pt")
        return self.scores[step] >= self._target


def trained_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    weights = model.named_parameters()
    return {name: weight.detach() for name, weight in weights if weight.requires_grad}


def held_out_scorer(adapter: str, task: Task, rows: Sequence[Row]) -> Callable[[Path], float]:
    """Scores saved weights on a second model with a fixed seed, so training is not disturbed."""
    model, _ = FastModel.from_pretrained(adapter, load_in_4bit=False)
    policy = Policy.of(model)
    limits = filled(EpisodeSettings, task.settings)
    episodes = choose_task(policy, {}, limits, None, None, task.held_out_game)
    rewards = Rewards([task.reward] if task.reward else [], None, episodes.own_rewards)
    prompts = list(PromptSource(rows, PromptRules(episodes)).once())
    params = SamplingParams(max_tokens=task.max_tokens, seed=0)

    def score(weights: Path) -> float:
        with torch.no_grad(), torch.random.fork_rng():
            for name, weight in torch.load(weights, weights_only=True).items():
                model.get_parameter(name).copy_(weight)
            with Source(policy, rewards, episodes) as source:
                (scored,) = score_prompts(source, [prompts], params, title=None)
        return statistics.fmean(float(group.rewards[0]) for group in scored.groups)

    return score
