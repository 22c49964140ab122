"""`RunFolder`: all that a run keeps on disk. Both trainers and every command go through it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastgrpo.runs import drive, model_files
from fastgrpo.runs.checkpoints import TRAINER_STATE, Checkpoints, Resume, step_in_name
from fastgrpo.runs.evaluations import Evaluations
from fastgrpo.runs.history import History
from fastgrpo.runs.lock import RunLock, locked
from fastgrpo.runs.records import or_none
from fastgrpo.settings.job_file import JOB, read_job, write_job
from fastgrpo.util import staging

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
NOTES = "notes.jsonl"
REPORT = "report.html"
_EVALUATIONS = "evaluations"
LOGS = (JOB, METRICS, SAMPLES, NOTES, REPORT, f"{_EVALUATIONS}/*")
_CHECKPOINTS_HISTORY = "fastgrpo_history.jsonl"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self.evaluations = Evaluations(path / _EVALUATIONS)
        self.last_good = path / "last-good"  # the weights from before a collapse
        self._lock: RunLock | None = None

    @classmethod
    def around(cls, path: Path) -> "RunFolder":
        """The run's folder, given either that or one of its checkpoints."""
        if step_in_name(path.resolve()) is None:
            return cls(path)
        return cls(path.resolve().parent)

    @property
    def is_on_drive(self) -> bool:
        return drive.holds(self.path)

    @property
    def has_history(self) -> bool:
        return (self.path / METRICS).exists()

    @property
    def is_a_run(self) -> bool:
        """Other programs write a metrics.jsonl beside their models too."""
        return self.has_history and any((self.path / name).exists() for name in (JOB, REPORT))

    def job(self) -> dict[str, Any]:
        """In the names of the settings of `fastgrpo train`. It is empty if there is none."""
        return read_job(self.path)

    def history(self) -> History:
        return History(self.read_log(METRICS))

    def planned_steps(self) -> int | None:
        newest = self.checkpoints.newest()
        if newest and (newest / TRAINER_STATE).exists():
            return json.loads((newest / TRAINER_STATE).read_bytes())["max_steps"]
        return self.job().get("max_steps")

    def read_log(self, name: str, last_step: int | None = None) -> list[Any]:
        records = _read_lines(self.path / name)
        return [record for record in records if last_step is None or record["step"] <= last_step]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out of the folder for the length of the block."""
        with locked(self.path) as self._lock:
            yield

    def starting_point(self, resume: Resume, *, overwrite: bool) -> Path | None:
        """The checkpoint to resume from, if any. It raises if others would be lost unasked."""
        start = self.checkpoints.starting_point(resume, overwrite=overwrite)
        are_a_runs = self.is_a_run or self.checkpoints.all()
        if model_files.weights_in(self.path) and not (are_a_runs or overwrite):
            raise FileExistsError(
                f"{self.path} holds an adapter or a model, which this run would replace. Choose "
                "another output_dir, or replace it by overwrite_output_dir=True."
            )
        return start

    def clear_leftovers(self) -> None:
        """Deletes what a run that was killed had half written."""
        staging.clear_leftovers(self.path)

    def start_logs(self, job: Mapping[str, Any], history: History, first_step: int) -> None:
        """Replaces an earlier run's logs, or cuts those of a resumed run back to its checkpoint."""
        samples = self.read_log(SAMPLES, first_step) if first_step else []
        notes = self.read_log(NOTES, first_step) if first_step else []
        with staging.staged(self.path, replacing=[NOTES, JOB]) as stage:
            if job:
                write_job(stage, job)
            _append_lines(stage / METRICS, history)
            _append_lines(stage / SAMPLES, samples)
            if notes:
                _append_lines(stage / NOTES, notes)
        self.evaluations.cut_back_to(first_step)

    def append_to_log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        self.check_lock()
        _append_lines(self.path / name, records)

    def write_report(self, page: str) -> None:
        self.check_lock()
        with staging.staged(self.path) as stage:
            (stage / REPORT).write_text(page, encoding="utf-8")

    def check_lock(self) -> None:
        """Call it after each step, and before writing. It raises if another run has the lock."""
        if self._lock is not None:
            self._lock.check()


def save_history(history: History, checkpoint: Path) -> None:
    _append_lines(checkpoint / _CHECKPOINTS_HISTORY, history)


def saved_history(checkpoint: Path) -> History:
    """In formats 1 and 2, only transformers' own state has the log."""
    if (checkpoint / _CHECKPOINTS_HISTORY).exists():
        return History(_read_lines(checkpoint / _CHECKPOINTS_HISTORY))
    if (checkpoint / TRAINER_STATE).exists():
        return History(json.loads((checkpoint / TRAINER_STATE).read_bytes())["log_history"])
    return History()


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # A kill may have cut the line short.
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def _append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        for record in records:
            finite = {name: or_none(value) for name, value in record.items()}
            print(json.dumps(finite, default=float), file=file)
