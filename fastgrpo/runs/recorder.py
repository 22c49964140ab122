"""`Recorder` writes what a trainer logs into the run's history, and keeps its report up to date."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from fastgrpo.runs import evaluations
from fastgrpo.runs.checkpoints import first_step
from fastgrpo.runs.folder import METRICS, NOTES, SAMPLES, RunFolder
from fastgrpo.runs.gains import Gains
from fastgrpo.runs.history import STOP_REASON, History, Subject, setup_checksum
from fastgrpo.runs.page import page
from fastgrpo.runs.records import Completion, Example, Noted, StepSummary
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 30


class Recorder(TrainerCallback):
    """It touches no file until a step has worked, and no failure of its own stops the run."""

    def __init__(self) -> None:
        self.history = History()
        self.job: Mapping[str, Any] = {}
        self.subject: Subject | None = None  # of the entries that are logged now
        self.latest: StepSummary | None = None  # of the latest step, if the trainer is ours
        self.saved_step = 0  # of the newest checkpoint
        self._folder: RunFolder | None = None  # on the first rank, once a step has worked
        self._runs_folder: RunFolder | None = None
        self._resumed: History | None = None
        self._has_trained = False
        self._first_step = 0
        self._max_steps = 0
        self._notes: Sequence[Noted] = ()
        self._examples: list[Example] = []
        self._unsaved: dict[str, Sequence[Completion]] = {}  # evaluations, by their file's name
        self._reported = 0.0
        self._has_warned = False

    @property
    def ending(self) -> str:
        return self.history.ending(self._max_steps)

    def prepare(self, folder: RunFolder, subject: Subject, resumed: History | None) -> None:
        """Call it before each run. `resumed` is the history that its checkpoint holds."""
        self.subject = subject
        self.latest = None
        self._resumed = resumed
        self._runs_folder = folder
        self._folder = None

    def forget_evaluations(self) -> None:
        """Call it if those before the first run were not of the weights that they claim."""
        if not self._has_trained:
            self.history = History()
            self._unsaved = {}

    def note_evaluation(self, step: int, completions: Sequence[Completion]) -> None:
        """Keeps the completions of the evaluation that is under way, of the weights of `step`."""
        assert self.subject is not None
        setup = setup_checksum(self.subject)
        name = evaluations.file_name(step, setup, warm_start=self.subject["warm_start"])
        if self._folder is None:
            self._unsaved[name] = completions
            return
        with self._harmless():
            self._folder.check_lock()
            saved = self._folder.evaluations
            base = saved.read(evaluations.file_name(0, setup))
            saved.save({name: completions}, evaluations.find_misses(step, name, completions, base))
            checkpoints = map(first_step, self._folder.checkpoints.all())
            saved.thin_out(setup, {step, *checkpoints})

    def gains_with(self, step: int, values: Mapping[str, Any]) -> Gains:
        """The run's gains, once these values have been logged."""
        history = History(self.history)
        history.add(step, values, self.subject)
        return Gains.of(history)

    def note_step(self, summary: StepSummary | None, notes: Sequence[Noted]) -> None:
        self.latest = summary
        self._notes = notes

    def note_stop(self, step: int, reason: str) -> None:
        """`reason` is a sentence on why the run ends before its last step."""
        if (step, reason) != (self.history.last_step, self.history.stop_reason):
            self._add(step, {STOP_REASON: reason})
        self.write_report()

    def note_event(self, step: int, kind: str, sentence: str) -> None:
        """`kind` is one of the history's own keys, such as `COLLAPSE`."""
        self._add(step, {kind: sentence})
        self.write_report()

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        # An evaluation before a trainer's first run belongs to that run.
        earlier = History() if self._has_trained else self.history
        self.history = (self._resumed or History()).joined(earlier)
        self._has_trained = True
        self._first_step = state.global_step
        self._max_steps = state.max_steps

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        if self._folder is None and state.is_world_process_zero:
            self._open(self._runs_folder or RunFolder(Path(args.output_dir)))
        if self._notes:
            self._append(NOTES, self._notes)
            self._notes = ()

    on_train_end = on_step_end  # for a run that resumed after its last step

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: object,
        logs: dict[str, Any],
        **_: Any,
    ) -> None:
        is_last = "train_loss" in logs
        self._add(state.global_step, (logs | kept_step(args, state)) if is_last else logs)
        if self.latest and (is_last or "loss" in logs):
            self._add_example(self.latest.example)
        is_due = time.monotonic() > self._reported + _SECONDS_BETWEEN_REPORTS
        if is_due or "loss" not in logs:
            self.write_report()

    def write_report(self) -> None:
        if self._folder is None:
            return
        self._reported = time.monotonic()
        with self._harmless():
            name = self._folder.path.resolve().name
            misses = self._folder.evaluations.misses()
            examples = self._examples
            text = page(name, self._max_steps, self.history, examples, misses, self._first_step)
            self._folder.write_report(text)

    def _open(self, folder: RunFolder) -> None:
        self._folder = folder
        self._examples = []
        with self._harmless():
            folder.start_logs(self.job, self.history, self._first_step)
            self._examples = folder.read_log(SAMPLES)
            if self._unsaved:
                folder.evaluations.save(self._unsaved, None)
        self._unsaved = {}

    def _add(self, step: int, values: Mapping[str, Any]) -> None:
        self._append(METRICS, [self.history.add(step, values, self.subject)])

    def _add_example(self, example: Example) -> None:
        if self._folder is not None and example not in self._examples[-1:]:
            self._examples.append(example)
            self._append(SAMPLES, [example])

    def _append(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        if self._folder is not None:
            with self._harmless():
                self._folder.append_to_log(name, records)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (No report is worth a run.)
            if not self._has_warned:
                cause = printable(str(error))
                logger.warning("fastgrpo: the run's report could not be written (%s).", cause)
            self._has_warned = True


def kept_step(args: TrainingArguments, state: TrainerState) -> dict[str, int]:
    """For the last log of a run: the step of its best checkpoint, if it has gone back to that."""
    best = state.best_model_checkpoint
    if args.load_best_model_at_end and best and Path(best).exists():
        return {"kept_step": first_step(Path(best))}
    return {}
