"""`python -m benchmarks.teaching`: one run with hints, a warm start, a teacher or none of them.

It prints the held-out score against the time of training. docs/performance.md has the method.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.learning import STEP_SIZE, held_out_scorer, trained_weights
from benchmarks.suite import HELD_OUT
from benchmarks.tasks import TASKS
from benchmarks.training import Clock, new_adapter, train
from fastgrpo.bench.meter import now
from fastgrpo.data.columns import Row
from fastgrpo.data.rows import Rows
from fastgrpo.fast_model import FastModel
from fastgrpo.training.warm_start import warm_start


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.teaching", description=__doc__)
    add = parser.add_argument
    add("--task", choices=TASKS, default="backwards")
    add("--model", help="in place of the task's")
    add("--seed", type=int, default=0)
    add("--steps", type=int, default=40)
    add("--seconds", type=float, default=math.inf, help="of training, after which the run ends")
    add("--until", type=float, default=math.inf, help="a held-out score at which the run ends")
    add("--every", type=int, default=10, help="steps between two evaluations")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="fields of GRPOConfig")
    add("--warm-start", type=int, metavar="STEPS", help="on the solutions, or else the answers")
    add("--teacher")
    add("--no-reward", action="store_true")
    add("--save", help="a folder for the trained adapter")
    print(json.dumps(run_once(parser.parse_args(argv))))


def run_once(options: argparse.Namespace) -> dict[str, Any]:
    task = TASKS[options.task]
    model = options.model or task.model
    rows, held_out = (list(Rows.of(part).as_chat(task.system_prompt)) for part in task.rows())
    config = {
        "seed": options.seed,
        "max_steps": options.steps,
        "max_completion_length": task.max_tokens,
    }
    with new_adapter(model, options.seed) as adapter:
        score = held_out_scorer(adapter, task, held_out[:HELD_OUT])
        watch = _Watch(options, Path(adapter).with_name("latest.pt"), score)
        if options.warm_start:
            watch.warm_up(adapter, rows)
        train(
            "fastgrpo",
            model,
            adapter,
            rows=rows,
            reward=None if options.no_reward else task.reward,
            step_size=STEP_SIZE,
            settings=config | options.settings,
            clock=watch,
            teacher=options.teacher,
        )
    curves = {}
    for name in ("reward", "hints/reward", "hints/length", "teacher_kl", "learning_rate"):
        values = [entry.get(name) for entry in watch.curve]
        if set(values) != {None}:
            curves[name] = [value and float(f"{value:.2g}") for value in values]
    return {"scores": watch.scores, "curves": curves}


class _Watch(Clock):
    def __init__(
        self, options: argparse.Namespace, file: Path, score: Callable[[Path], float]
    ) -> None:
        super().__init__()
        self._options = options
        self._file = file
        self._score = score
        self._warm_seconds = 0.0
        self.scores: list[dict[str, float]] = []

    def warm_up(self, adapter: str, rows: Sequence[Row]) -> None:
        model, _ = FastModel.from_pretrained(adapter, load_in_4bit=False)
        examples = [{"completion": row.get("solution"), **row} for row in rows]
        started = now()
        warm_start(model, examples, max_steps=self._options.warm_start, seed=self._options.seed)
        self._warm_seconds = now() - started
        model.save_pretrained(adapter)
        self._evaluate(model, self._warm_seconds)

    def should_stop(self, model: Any) -> bool:
        options = self._options
        step = len(self.curve)
        seconds = self._warm_seconds + self.curve[-1]["seconds"]
        is_last = step == options.steps or seconds >= options.seconds
        if is_last or step % options.every == 0:
            is_last |= self._evaluate(model, seconds) >= options.until
        if is_last and options.save:
            model.save_pretrained(options.save)
        return is_last

    def _evaluate(self, model: nn.Module, seconds: float) -> float:
        torch.save(trained_weights(model), self._file)
        score = self._score(self._file)
        self.scores.append({"step": len(self.curve), "seconds": round(seconds, 1), "score": score})
        return score


if __name__ == "__main__":
    main(sys.argv[1:])
