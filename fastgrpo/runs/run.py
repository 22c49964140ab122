"""What a run's folder says about it: the job that it was given, and its logs."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastgrpo.runs.records import History, points
from fastgrpo.settings.job_file import JOB as JOB
from fastgrpo.settings.job_file import read_job
from fastgrpo.settings.job_file import write_job as write_job

METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class Run:
    job: Mapping[str, Any] = field(
        default_factory=dict
    )  # in the names of the settings of `fastgrpo train`
    history: History = ()

    @classmethod
    def read(cls, folder: Path) -> "Run":
        """Of a run's folder, or of a checkpoint in it. It is empty if the folder has neither job nor logs."""
        root, step = run_folder(folder), _checkpoint_step(folder)
        return cls(read_job(root), list(records(root / METRICS, step)))

    @property
    def kept_step(self) -> int | None:
        """The step of the weights that the run ended with, if it went back to its best checkpoint."""
        return next((int(step) for _, step in points(self.history, "kept_step")[-1:]), None)

    @property
    def held_out(self) -> tuple[float | None, float | None]:
        """The held-out reward before training, and that of the weights that were saved."""
        rewards, last = (
            dict(points(self.history, "eval_reward")),
            max((x["step"] for x in self.history), default=0),
        )
        return rewards.get(0), rewards.get(self.kept_step or last) if last else None


def run_folder(folder: Path) -> Path:
    return folder if _checkpoint_step(folder) is None else folder.resolve().parent


def records(path: Path, last_step: int | None = None) -> Iterator[Any]:
    """The lines of one of a run's logs."""
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, LookupError, TypeError):  # A kill may have cut the line short.
            if (record := json.loads(line))["step"] <= (
                float("inf") if last_step is None else last_step
            ):
                yield record


def _checkpoint_step(folder: Path) -> int | None:
    found = re.fullmatch(r"checkpoint-([0-9]+)", folder.resolve().name)
    return int(found[1]) if found else None
