"""Decides which training runs each race has, and gives every run a process of its own."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import agents, ahead, images, learning
from fastgrpo.bench import timing
from fastgrpo.bench.contenders import Setting
from fastgrpo.bench.shapes import load_config
from fastgrpo.bench.sweep import Sweep, micro_batches_up_to
from fastgrpo.bench.trial import OutOfTime, TrialError, in_own_process
from fastgrpo.bench.work import prepare
from fastgrpo.policy.precision import default_device

Settings = dict[str, Any]

_MICRO_BATCH = "per_device_train_batch_size"


class _Update(NamedTuple):
    """A race's usual update, on which TRL's micro-batch is chosen."""

    rows: int
    prompt_tokens: int
    completion_tokens: int | None
    micro_batches: tuple[int, ...]  # to try, in this order


_RUN_ONCE: dict[str, Callable[..., dict[str, Any]]] = {
    "learning": learning.run_once,
    "ahead": ahead.run_once,
    "agents": agents.run_once,
    "images": images.run_once,
}
PARTS = tuple(_RUN_ONCE)
# The default rows of each race's table.
_OURS: dict[str, list[Settings]] = {
    "learning": [{}, {"recipe": "fast"}],
    "ahead": [{"max_staleness": 7}],
    "agents": [{}],
    "images": [{}],
}
_THEIRS: dict[str, list[Settings]] = {
    "learning": [
        {"learning_rate": rate, "generation_batch_size": steps * learning.STEP_SIZE}
        for rate, steps in itertools.product((5e-4, 1e-3, 2e-3), (1, 4))
    ],
    "ahead": [{"generation_batch_size": 8 * ahead.STEP_SIZE}],
    "agents": [{}],
    "images": [{_MICRO_BATCH: 8}, {_MICRO_BATCH: 2}],
}
_UPDATES = {
    "learning": _Update(learning.STEP_SIZE, 40, 12, (32, 16, 8, 4)),
    "ahead": _Update(ahead.STEP_SIZE, 100, None, (1, 2, 4, 8)),
    "agents": _Update(agents.STEP_SIZE, 30, 100, (16, 8, 4)),
}


def measure(
    options: argparse.Namespace, record: dict[str, Any], save: Callable[[], object]
) -> None:
    """Adds each run to `record` and then calls `save`, since a run takes long."""
    deadline = timing.deadline_after(options.minutes)
    config = load_config(options.model)
    timing.start_record(record, options.model)
    if default_device().type == "cuda":
        timing.time_kernels(config, record)
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        races = _Races(options, Path(folder), deadline, record["failures"], record["out_of_time"])
        for part in PARTS:
            if part not in options.parts:
                continue
            for run in races.runs(part):
                record.setdefault(part, []).append(run)
                save()


@dataclass
class _Races:
    options: argparse.Namespace  # the flags of `python -m benchmarks`
    folder: Path
    deadline: float | None  # on `time.monotonic`
    failures: list[str]
    out_of_time: list[str]

    def runs(self, part: str) -> Iterator[dict[str, Any]]:
        """Yields each run's record. All rows run with one seed before any runs with the next."""
        rows = [("fastgrpo", settings) for settings in self.options.settings or _OURS[part]]
        rows += [("trl", settings) for settings in self._trl_rows(part)]
        for case in self._cases(part):
            for contender, settings in rows:
                yield self._run(part, case, contender, settings)

    def _run(
        self, part: str, case: dict[str, Any], contender: str, settings: Settings
    ) -> dict[str, Any]:
        name = f"{contender}'s {part} run with {json.dumps(settings)}"
        if part == "learning":
            name += f" on {case['task']}, seed {case['seed']},"
        print(f"Timing {name.rstrip(',')}", file=sys.stderr, flush=True)

        arguments = {"contender": contender, "settings": settings, "model": self.options.model}
        arguments |= case
        is_ours = contender == "fastgrpo"
        try:
            result = in_own_process(_RUN_ONCE[part], arguments, self.deadline, strict=is_ours)
        except TrialError as error:
            notes = self.out_of_time if isinstance(error, OutOfTime) else self.failures
            notes.append(f"{name} {error}")
            result = {"error": str(error)}
        return {"arguments": arguments} | result

    def _cases(self, part: str) -> list[dict[str, Any]]:
        """The arguments of the race's `run_once`, for each case that every row must run."""
        options = self.options
        if part == "learning":
            return self._learning_cases()
        if part == "agents":
            return self._agent_cases()
        if part == "images":
            tokens = options.completion_tokens or images.MAX_TOKENS
            return [{"steps": options.steps or images.STEPS, "max_tokens": tokens}]
        case = {
            "steps": options.steps or ahead.STEPS,
            "max_tokens": options.completion_tokens or ahead.MAX_TOKENS,
            "data": options.data,
            "judge_seconds": options.judge_seconds,
        }
        return [case]

    def _learning_cases(self) -> list[dict[str, Any]]:
        options = self.options
        max_seconds = 60 * options.run_minutes if options.run_minutes else None
        shared = {
            "steps": options.steps or learning.STEPS,
            "target": options.target,
            "max_seconds": max_seconds,
        }
        if options.gym:
            shared["gym"] = options.gym
        pairs = itertools.product(options.task, range(options.seeds))
        return [shared | {"task": task, "seed": seed} for task, seed in pairs]

    def _agent_cases(self) -> list[dict[str, Any]]:
        options = self.options
        arguments = {"model": options.model, "folder": str(self.folder / "agent")}
        taught = in_own_process(agents.teach_the_tool, arguments, self.deadline, strict=True)
        shared = {
            "model": taught,
            "steps": options.steps or agents.STEPS,
            "tool_seconds": options.tool_seconds,
        }
        return [shared | {"kind": kind} for kind in agents.KINDS]

    def _trl_rows(self, part: str) -> list[Settings]:
        if "trl" not in self.options.peers:
            return []
        rows = self.options.trl_settings or _THEIRS[part]
        if all(_MICRO_BATCH in settings for settings in rows):
            return rows
        fastest = {_MICRO_BATCH: self._fastest_micro_batch(part)}
        return [fastest | settings for settings in rows]

    def _fastest_micro_batch(self, part: str) -> int:
        """The micro-batch changes only an update's time, so it is chosen on fixed rollouts."""
        update = _UPDATES[part]
        asked = self.options.micro_batches or update.micro_batches
        sizes = micro_batches_up_to(update.rows, asked)
        if len(sizes) == 1:
            return sizes[0]
        work = prepare(
            self.folder,
            self.options.model,
            data=None,
            prompt_tokens=update.prompt_tokens,
            completion_tokens=update.completion_tokens,
        )
        sweep = Sweep(work, 1, self.deadline, failures=self.failures, out_of_time=self.out_of_time)
        best = sweep.search(Setting("update", "trl", rows=update.rows), sizes)
        return best.micro_batch if best else min(sizes)
