"""One contender at one setting, in a fresh process, so that nothing that it patches or caches reaches another."""

import dataclasses
import json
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
    gradient: Tensor

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


class TrialError(RuntimeError):
    """The contender did not finish, for want of memory perhaps."""


def run_trial(work: Work, setting: Setting, steps: int, folder: Path) -> Trial:
    work.save(folder / "work.json")
    command = [sys.executable, "-m", __name__, str(folder), json.dumps(dataclasses.asdict(setting)), str(steps)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise TrialError(f"{setting.contender} ({setting}) ended with status {process.returncode}: {last_line}")
    return Trial(setting, *torch.load(folder / "result.pt", weights_only=True))


def _main(folder: Path, setting: Setting, steps: int) -> None:
    meter = Meter(steps + 1)
    CONTENDERS[setting.contender](Work.load(folder / "work.json"), setting, meter, str(folder / "output"))
    torch.save((meter.seconds[1:], peak_bytes(), meter.gradient), folder / "result.pt")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Setting(**json.loads(sys.argv[2])), int(sys.argv[3]))
