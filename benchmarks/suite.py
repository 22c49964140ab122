"""`python -m benchmarks.suite`: counts the steps to each task's held-out target.

docs/performance.md has the method. Each run is added to a file as it ends, and is not run again.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from benchmarks import suite_tables
from benchmarks.learning import STEP_SIZE, held_out_scorer, trained_weights
from benchmarks.tasks import TASKS, Task
from benchmarks.training import Clock, new_adapter, train
from fastgrpo.data.rows import Rows
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.history import COLLAPSE, RECOVERY, TAKEN_BACK

RESULTS = Path(__file__).with_name("suite.jsonl")
SUITE = ("largest", "word-problems", "treasure-hunt", "needle", "random")
ROWS: list[dict[str, Any]] = [{}, *({"learning_rate": rate} for rate in (5e-4, 1e-3, 2e-3))]
HELD_OUT = 128
_CURVES = ("reward", "completions/mean_length", "learning_rate")
_STRIDE = 2  # steps between two evaluations, once the training reward is near the target
_NEAR = 0.1
_FEWEST_STEPS = 20  # of a run that chooses its rate, so that a later fall shows
_FORCED_RATE = 2e-2
_STEPS_TO_RECOVER = 12  # after the forced ones
_FLAT_STEPS = 5  # without any reward, after which a run at a constant rate is given up


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("--task", nargs="*", choices=TASKS, default=SUITE, help="none only prints")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--settings",
        action="append",
        type=json.loads,
        metavar="JSON",
        help="fields of GRPOConfig. Repeat it for each row (default: none, and three rates)",
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args(argv)

    options.results.touch()
    runs = [json.loads(line) for line in options.results.read_text().splitlines()]
    cases = itertools.product(range(options.seeds), options.task, options.settings or ROWS)
    for seed, task, settings in cases:
        case = {"task": task, "seed": seed, "settings": settings}
        if any(case.items() <= run.items() for run in runs):
            continue
        runs.append(case | run_once(task, seed, settings))
        with options.results.open("a") as file:
            print(json.dumps(runs[-1]), file=file)
    print(suite_tables.markdown(runs))


def run_once(task: str, seed: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run with a rate in its `settings` stops at the target. Any other goes on for a while.

    `forced_steps` is no field of the config. That many steps after the target get a ruinous rate.
    """
    settings = dict(settings)
    forced_steps = settings.pop("forced_steps", 0)
    chosen = TASKS[task]
    rows, held_out = (list(Rows.of(part).as_chat(chosen.system_prompt)) for part in chosen.rows())
    most_steps = chosen.steps
    if forced_steps:
        most_steps += forced_steps + _STEPS_TO_RECOVER
    config = {
        "seed": seed,
        "max_steps": most_steps,
        "max_completion_length": chosen.max_tokens,
        **chosen.settings,
        **settings,
    }
    with new_adapter(chosen.model, seed) as adapter:
        score = held_out_scorer(adapter, chosen, held_out[:HELD_OUT])
        stops = "learning_rate" in settings
        watch = _Watch(chosen, Path(adapter).parent, score, forced_steps, stops=stops)
        train(
            "fastgrpo",
            chosen.model,
            adapter,
            rows=rows,
            reward=chosen.reward,
            step_size=STEP_SIZE,
            settings=config,
            clock=watch,
            environment=chosen.game,
        )
        if not watch.stops and task != "random":
            watch.passes(0)
            watch.passes(len(watch.curve))
    return {
        "steps": watch.reached,
        "scores": sorted(watch.scores.items()),
        "movement": watch.movement,
        "events": watch.events,
        "curves": {name: [float(f"{each[name]:.3g}") for each in watch.curve] for name in _CURVES},
    }


class _Watch(Clock):
    def __init__(
        self,
        task: Task,
        folder: Path,
        score: Callable[[Path], float],
        forced_steps: int,
        *,
        stops: bool,
    ) -> None:
        super().__init__()
        self._task = task
        self._folder = folder
        self._score = score
        self._first: dict[str, torch.Tensor] = {}
        self._forced_steps = forced_steps
        self._forced = range(0)  # the numbers of those steps
        self.stops = stops
        self.scores: dict[int, float] = {}
        self.reached: int | None = None  # the first step that passed
        self.events: list[str] = []  # what the run said of collapses and of steps taken back
        self.movement = 0.0  # the distance of the weights from where they began

    def on_train_begin(self, *_: Any, model: nn.Module, optimizer: Any, **__: Any) -> None:
        optimizer.optimizer.register_step_pre_hook(self._force_the_rate)
        self._first = {name: weight.clone() for name, weight in trained_weights(model).items()}
        torch.save(self._first, self._folder / "0.pt")

    def _force_the_rate(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if len(self.curve) + 1 in self._forced:
            for group in optimizer.param_groups:
                group["lr"] = _FORCED_RATE

    def on_train_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        history = RunFolder(Path(args.output_dir)).history()
        for kind in (COLLAPSE, RECOVERY, TAKEN_BACK):
            self.events += history.sentences(kind)

    def should_stop(self, model: nn.Module) -> bool:
        step = len(self.curve)
        weights = trained_weights(model)
        torch.save(weights, self._folder / f"{step}.pt")
        changes = [(weights[name] - first).norm() for name, first in self._first.items()]
        self.movement = float(torch.stack(changes).norm())

        rewards = [entry["reward"] for entry in self.curve]
        is_near = statistics.fmean(rewards[-_STRIDE:]) >= self._task.target - _NEAR
        if not self.reached and step % _STRIDE == 0 and is_near and self.passes(step):
            self.reached = step
            self._forced = range(step + 1, step + 1 + self._forced_steps)
            while self.reached > 1 and self.passes(self.reached - 1):
                self.reached -= 1
        is_wrecked = step >= _FLAT_STEPS and not any(rewards[-_FLAT_STEPS:])
        if self._forced:
            return step >= self._forced[-1] + _STEPS_TO_RECOVER
        if self.stops:
            return bool(self.reached or is_wrecked)
        return bool(self.reached) and step >= _FEWEST_STEPS

    def passes(self, step: int) -> bool:
        if step not in self.scores:
            self.scores[step] = self._score(self._folder / f"{step}.pt")
        return self.scores[step] >= self._task.target


if __name__ == "__main__":
    main(sys.argv[1:])
