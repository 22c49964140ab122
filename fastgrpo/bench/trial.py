"""Runs one library at one setting in a fresh process, so that its patches and caches cannot affect another trial."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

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


def run_trial(work: Work, setting: Setting, steps: int, folder: Path, *, timeout: float | None, strict: bool) -> Trial:
    """With `strict`, a fast path that fails its self-check ends the trial, so that its fallback is not timed."""
    (folder / "work.json").write_text(json.dumps(dataclasses.asdict(work)))
    code = "import unsloth; " * (setting.contender == "unsloth") + f"import {__name__} as trial; trial.main()"
    command = [sys.executable, "-c", code, str(folder), json.dumps(dataclasses.asdict(setting)), str(steps)]
    environment = os.environ | ({"FASTGRPO_STRICT": "1"} if strict else {})
    try:
        process = subprocess.run(
            command, env=environment, timeout=timeout, capture_output=True, text=True, errors="replace", check=False
        )
    except subprocess.TimeoutExpired:
        raise TrialError("was stopped, because time ran out. Raise --minutes.") from None
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise TrialError(f"ended with status {process.returncode}: {last_line}")
    return Trial(setting, *torch.load(folder / "result.pt", weights_only=True))


def main() -> None:
    folder, setting, meter = Path(sys.argv[1]), Setting(**json.loads(sys.argv[2])), Meter(int(sys.argv[3]) + 1)
    work = Work(**json.loads((folder / "work.json").read_text()))
    CONTENDERS[setting.contender](work, setting, meter, str(folder / "output"))
    torch.save((meter.seconds[1:], peak_bytes(), meter.gradient), folder / "result.pt")
