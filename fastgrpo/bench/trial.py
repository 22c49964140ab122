"""Runs each trial in a fresh process, so that its patches and caches cannot affect another."""

import dataclasses
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgrpo.bench.contenders import CONTENDERS, Setting
from fastgrpo.bench.meter import Meter, peak_bytes
from fastgrpo.bench.work import Work


@dataclass(frozen=True)
class Trial:
    setting: Setting
    step_seconds: list[float]  # without the warm-up
    peak_bytes: int
    gradient: Tensor | None

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


class TrialError(RuntimeError):
    """The trial did not finish, for example because it ran out of memory."""


class OutOfTime(TrialError):
    """The benchmark's time limit came first, which says nothing about the trial."""


def run_trial(
    work: Work, setting: Setting, steps: int, deadline: float | None, *, strict: bool
) -> Trial:
    arguments = {
        "work": dataclasses.asdict(work),
        "setting": dataclasses.asdict(setting),
        "steps": steps,
    }
    # Unsloth must be imported before transformers.
    prelude = "import unsloth; " if setting.contender == "unsloth" else ""
    measured = in_own_process(_measure, arguments, deadline, strict=strict, prelude=prelude)
    return Trial(setting, *measured)


def _measure(
    work: dict[str, Any], setting: dict[str, Any], steps: int
) -> tuple[list[float], int, Tensor | None]:
    meter = Meter(steps + 1)
    with tempfile.TemporaryDirectory() as output_dir:
        run = CONTENDERS[setting["contender"]]
        run(Work(**work), Setting(**setting), meter, output_dir)
    return meter.seconds[1:], peak_bytes(), meter.gradient


def in_own_process(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    deadline: float | None,
    *,
    strict: bool,
    prelude: str = "",
) -> Any:
    """Calls `function` in a new process, which is ended at `deadline`, a time on `time.monotonic`.

    With `strict`, a fast path that fails its self-check ends the process, so that its fallback is
    not timed. `prelude` is Python code that runs before any import.
    """
    timeout = None
    if deadline is not None:
        timeout = deadline - time.monotonic()
        if timeout <= 0:
            raise OutOfTime("was not run, because time ran out. Raise --minutes.")
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        call = [function.__module__, function.__name__, arguments]
        (Path(folder) / "call.json").write_text(json.dumps(call))
        program = f"{prelude}import {__name__} as trial; trial.main({folder!r})"
        # Its temporary files go into our folder, so that they are removed even if it is killed.
        environment = os.environ | {"TMPDIR": folder}
        if strict:
            environment["FASTGRPO_STRICT"] = "1"
        try:
            process = subprocess.run(
                [sys.executable, "-c", program],
                env=environment,
                timeout=timeout,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise OutOfTime("was stopped, because time ran out. Raise --minutes.") from None
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise TrialError(f"ended with status {process.returncode}: {last_line}")
        return torch.load(Path(folder) / "result.pt", weights_only=True)


def main(folder: str) -> None:
    module, name, arguments = json.loads((Path(folder) / "call.json").read_text())
    function = getattr(importlib.import_module(module), name)
    torch.save(function(**arguments), Path(folder) / "result.pt")
