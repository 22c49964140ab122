"""Times training until the held-out score reaches a target. docs/performance.md explains the method."""

import math
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastgrpo.bench.tasks import TASKS, Task, of_reasoning_gym
from fastgrpo.bench.training import Clock, train
from fastgrpo.bench.work import save_adapter
from fastgrpo.data import demo
from fastgrpo.data.columns import Row
from fastgrpo.data.rows import Rows
from fastgrpo.engine.params import SamplingParams
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.tokens import encode, end_of_turn_id

STEP_SIZE, STEPS, TARGET = 32, 60, 0.85
LEARNING_RATE = 3e-4  # unless the settings give one, or the fast recipe
_STRIDE = 4  # steps between two evaluations
_NEAR = 0.07  # The training reward lags behind the model, so evaluations start this far below the target.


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
    """Trains once in this process, with "fastgrpo" or "trl". `settings` are fields of that library's `GRPOConfig`.

    The record describes the first step that reached the target or, if `reached` is False, the last step.
    `gym` has the arguments of `of_reasoning_gym`, for a task that is not one of `TASKS`.
    """
    chosen, settings = of_reasoning_gym(**gym) if gym else TASKS[task], dict(settings or {})
    rows, held_out = (list(Rows.of(part).as_chat(chosen.system_prompt)) for part in chosen.rows())
    if settings.get("recipe") != "fast":
        settings.setdefault("learning_rate", LEARNING_RATE)
    settings = {
        "seed": seed,
        "max_steps": steps,
        "max_completion_length": chosen.max_tokens,
    } | settings
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        adapter = save_adapter(Path(folder) / "adapter", model, seed, b_std=0.0)
        race = _Race(
            Path(folder), _scorer(adapter, chosen, held_out), target, max_seconds or math.inf
        )
        train(contender, model, adapter, rows, chosen.reward, STEP_SIZE, settings, race)
        last = sum(entry["seconds"] <= race.max_seconds for entry in race.curve)
        reached = last > 0 and race.passes(last)
        end = race.curve[first_pass(race.passes, last) - 1 if reached else max(last - 1, 0)]
    return {
        "reached": reached,
        "steps": end["step"],
        "seconds": end["seconds"],
        "score": race.scores.get(end["step"]),
        "num_tokens": end.get(
            "num_tokens"
        ),  # as both libraries log them: sampled tokens, with their prompts
        "scores": sorted(race.scores.items()),
        "curve": race.curve,
    }


def first_pass(passes: Callable[[int], bool], step: int) -> int:
    """From a step that passes, goes back a stride at a time to one that does not, and bisects between the two."""
    low, high = (step - 1) // _STRIDE * _STRIDE, step
    while low and passes(low):
        low, high = low - _STRIDE, low
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


class _Race(Clock):
    """Saves the adapter after each step, and stops training once the held-out score passes or the time is up."""

    def __init__(
        self, folder: Path, score: Callable[[Path], float], target: float, max_seconds: float
    ) -> None:
        super().__init__()
        self._folder, self._score, self._target, self.max_seconds = (
            folder,
            score,
            target,
            max_seconds,
        )
        self.scores: dict[int, float] = {}

    def passes(self, step: int) -> bool:
        if step not in self.scores:
            self.scores[step] = self._score(self._folder / f"{step}.pt")
        return self.scores[step] >= self._target

    def should_stop(self, model: nn.Module) -> bool:
        step, is_late = len(self.curve), self.curve[-1]["seconds"] > self.max_seconds
        weights = {
            name: weight.detach()
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        torch.save(weights, self._folder / f"{step}.pt")
        rewards = [entry["reward"] for entry in self.curve[-_STRIDE:] if "reward" in entry]
        is_near = bool(rewards) and statistics.fmean(rewards) >= self._target - _NEAR
        return is_late or (step % _STRIDE == 0 and is_near and self.passes(step))


def _scorer(adapter: str, task: Task, rows: Sequence[Row]) -> Callable[[Path], float]:
    """Scores saved weights on a model of its own, with fixed random numbers, so that training is not disturbed."""
    model, tokenizer = FastModel.from_pretrained(adapter, load_in_4bit=False)
    prompts = [{"prompt_token_ids": encode(row["prompt"], tokenizer, {})} for row in rows]
    end = end_of_turn_id(tokenizer, {})
    params = SamplingParams(
        max_tokens=task.max_tokens, seed=0, stop_token_ids=None if end is None else [end]
    )

    def score(weights: Path) -> float:
        with torch.no_grad(), torch.random.fork_rng():
            for name, weight in torch.load(weights, weights_only=True).items():
                model.get_parameter(name).copy_(weight)
            outputs = model.fast_generate(prompts, params)
        completions = [
            [{"role": "assistant", "content": output.outputs[0].text}] for output in outputs
        ]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return statistics.fmean(
            task.reward(completions=completions, prompts=columns.pop("prompt"), **columns)
        )

    return score
