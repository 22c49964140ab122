"""Keeps the job, metrics.jsonl, samples.jsonl, notes.jsonl and report.html in a run's folder."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from fastgrpo.runs.page import page
from fastgrpo.runs.records import Example, Noted, StepSummary, or_none
from fastgrpo.runs.run import JOB, METRICS, Run, records, write_job
from fastgrpo.util.staging import staged
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

SAMPLES, NOTES, REPORT = "samples.jsonl", "notes.jsonl", "report.html"
_SECONDS_BETWEEN_REPORTS = 30


class RunLogger(TrainerCallback):
    """It touches no file until a step has worked, and no failure of its own stops the run."""

    def __init__(self) -> None:
        self.latest: StepSummary | None = None  # set by our trainer
        self.notes: list[Noted] = []  # of the latest step, and also set by our trainer
        self.job: Mapping[str, Any] = {}  # also set by our trainer
        self.stop_reason = ""  # a sentence, if the run ends before its last step
        self._folder: Path | None = None
        self._has_begun = False
        self._first_step = self._steps = 0
        self._history: list[Mapping[str, Any]] = []
        self._examples: list[Example] = []
        self._reported = 0.0
        self._has_warned = False

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        evaluated_before = [] if self._has_begun else self._history
        self._history = [*evaluated_before, *state.log_history]
        self._folder, self._has_begun, self._first_step = None, True, state.global_step
        self.stop_reason = ""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        if self._folder is None and state.is_world_process_zero:
            self._folder, self._steps, self._examples = Path(args.output_dir), state.max_steps, []
            self._take_over(self._folder)
        notes, self.notes = self.notes, []
        if self._folder is not None and notes:
            with self._harmless():
                _append(self._folder / NOTES, notes)

    on_train_end = on_step_end  # for a run that resumed after its last step

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: Any
    ) -> None:
        self._history.append(entry := {"step": state.global_step} | logs)
        if self._folder is None:
            return
        with self._harmless():
            _append(self._folder / METRICS, [entry])
            if (
                logs.keys() & {"loss", "train_loss"}
                and (summary := self.latest)
                and summary.example not in self._examples[-1:]
            ):
                self._examples.append(summary.example)
                _append(self._folder / SAMPLES, [summary.example])
        if "loss" not in logs or time.monotonic() > self._reported + _SECONDS_BETWEEN_REPORTS:
            self.write_report()

    @property
    def run(self) -> Run:
        return Run(self.job, list(self._history))

    @property
    def ending(self) -> str:
        """Why the run stopped early, and which checkpoint it kept. It is empty if there is nothing to say."""
        step, sentences = self._history[-1]["step"] if self._history else 0, []
        has_ended = bool(self.stop_reason) or any(
            "train_loss" in entry for entry in self._history[-2:]
        )
        if has_ended and step < self._steps:
            sentences += [f"The run stopped early, before step {self._steps}.", self.stop_reason]
        if kept := self.run.kept_step:
            sentences.append(f"It kept checkpoint-{kept}, which did best on the held-out prompts.")
        return " ".join(filter(None, sentences))

    def write_report(self) -> None:
        if self._folder is not None:
            self._reported = time.monotonic()
            with self._harmless(), staged(self._folder) as stage:
                text = page(
                    self._folder.resolve().name,
                    self._steps,
                    self._history,
                    self._examples,
                    self.ending,
                )
                (stage / REPORT).write_text(text, encoding="utf-8")

    def _take_over(self, folder: Path) -> None:
        """Replaces an earlier run's files, or cuts those of a resumed run back to its checkpoint."""
        with self._harmless():
            self._examples = (
                list(records(folder / SAMPLES, self._first_step)) if self._first_step else []
            )
            with staged(folder, [NOTES, JOB]) as stage:
                if self.job:
                    write_job(stage, self.job)
                _append(stage / METRICS, self._history)
                _append(stage / SAMPLES, self._examples)
                if self._first_step and (folder / NOTES).exists():
                    _append(stage / NOTES, records(folder / NOTES, self._first_step))

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (No report is worth a run.)
            if not self._has_warned:
                logger.warning(
                    "fastgrpo: the run's report could not be written (%s).", printable(str(error))
                )
            self._has_warned = True


def _append(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        for record in lines:
            print(
                json.dumps({name: or_none(value) for name, value in record.items()}, default=float),
                file=file,
            )
