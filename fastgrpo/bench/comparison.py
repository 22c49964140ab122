"""Decides the runs of the parts `learning`, `ahead`, `agents` and `images`, and gives each a process of its own."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.bench import agents, ahead, images, learning
from fastgrpo.bench.contenders import Setting
from fastgrpo.bench.sweep import Sweep
from fastgrpo.bench.trial import OutOfTime, TrialError, in_own_process
from fastgrpo.bench.work import prepare

Settings = dict[str, Any]

PARTS = ("learning", "ahead", "agents", "images")
_OURS: dict[str, list[Settings]] = {
    "learning": [{}, {"recipe": "fast"}],
    "ahead": [{"max_staleness": 7}],
    "agents": [{}],
    "images": [{}],
}
_THEIRS: dict[str, list[Settings]] = {
    "learning": [
        {"learning_rate": rate, "generation_batch_size": steps * learning.STEP_SIZE}
        for rate, steps in itertools.product((3e-4, 6e-4, 1e-3), (1, 4))
    ],
    "ahead": [{"generation_batch_size": 8 * ahead.STEP_SIZE}],
    "agents": [{}],
    "images": [{"per_device_train_batch_size": size} for size in (8, 2)],
}
# A step's completions, the tokens of a usual prompt and completion, and the micro-batches for TRL to try.
_UPDATES = {
    "learning": (learning.STEP_SIZE, 40, 12, (32, 16, 8, 4)),
    "ahead": (ahead.STEP_SIZE, 100, None, (1, 2, 4, 8)),
    "agents": (agents.STEP_SIZE, 30, 100, (16, 8, 4)),
}
_MICRO_BATCH = "per_device_train_batch_size"


@dataclass
class Comparison:
    options: argparse.Namespace  # the flags of `fastgrpo bench`
    folder: Path
    deadline: float | None  # on `time.monotonic`
    failures: list[str]
    out_of_time: list[str]

    def runs(self, part: str) -> Iterator[dict[str, Any]]:
        """Yields each run's record. All rows run with one seed before any runs with the next."""
        options = self.options
        rows = [("fastgrpo", settings) for settings in options.settings or _OURS[part]]
        rows += [("trl", settings) for settings in self._trl_rows(part)]
        if part == "learning":
            shared = {"steps": options.steps or learning.STEPS, "target": options.target}
            shared["max_seconds"] = options.run_minutes and 60 * options.run_minutes
            shared |= {"gym": options.gym} if options.gym else {}
            cases = [
                shared | {"task": task, "seed": seed}
                for task in options.task
                for seed in range(options.seeds)
            ]
        elif part == "agents":
            folders = {"model": options.model, "folder": str(self.folder / "agent")}
            shared = {
                "model": in_own_process(agents.teach_the_tool, folders, self.deadline, strict=True)
            }
            shared |= {"steps": options.steps or agents.STEPS, "tool_seconds": options.tool_seconds}
            cases = [shared | {"kind": kind} for kind in agents.KINDS]
        elif part == "images":
            tokens = options.completion_tokens or images.MAX_TOKENS
            cases = [{"steps": options.steps or images.STEPS, "max_tokens": tokens}]
        else:
            shared = {
                "steps": options.steps or ahead.STEPS,
                "max_tokens": options.completion_tokens or ahead.MAX_TOKENS,
            }
            cases = [shared | {"data": options.data, "judge_seconds": options.judge_seconds}]
        function: Any = {"learning": learning, "ahead": ahead, "agents": agents, "images": images}[
            part
        ].run_once
        for case, (contender, settings) in itertools.product(cases, rows):
            name = f"{contender}'s {part} run with {json.dumps(settings)}"
            name += f" on {case['task']}, seed {case['seed']}," if part == "learning" else ""
            print(f"Timing {name.rstrip(',')}", file=sys.stderr, flush=True)
            arguments = {
                "contender": contender,
                "settings": settings,
                "model": options.model,
            } | case
            try:
                result = in_own_process(
                    function, arguments, self.deadline, strict=contender == "fastgrpo"
                )
            except TrialError as error:
                notes = self.out_of_time if isinstance(error, OutOfTime) else self.failures
                notes.append(f"{name} {error}")
                result = {"error": str(error)}
            yield {"arguments": arguments} | result

    def _trl_rows(self, part: str) -> list[Settings]:
        rows = self.options.trl_settings or _THEIRS[part] if "trl" in self.options.peers else []
        if all(_MICRO_BATCH in settings for settings in rows):
            return rows
        fastest = {_MICRO_BATCH: self._fastest_micro_batch(part)}
        return [fastest | settings for settings in rows]

    def _fastest_micro_batch(self, part: str) -> int:
        """The micro-batch changes only the time of an update, so it is chosen once, on fixed rollouts."""
        rows, prompt_tokens, completion_tokens, usual = _UPDATES[part]
        sizes = list(dict.fromkeys(min(size, rows) for size in self.options.micro_batches or usual))
        if len(sizes) == 1:
            return sizes[0]
        work = prepare(self.folder, self.options.model, None, prompt_tokens, completion_tokens)
        sweep = Sweep(work, 1, self.deadline, failures=self.failures, out_of_time=self.out_of_time)
        best = sweep.search(Setting("update", "trl", rows=rows), sizes)
        return best.micro_batch if best else min(sizes)
