"""`History`: a run's one log. The console, the report, the card and `compare` are views of it."""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from fastgrpo.util.text import printable

Entry = Mapping[str, Any]  # a `step`, and metrics under TRL's names
Points = list[tuple[float, float]]

ABOUT = "about"
STOP_REASON = "stop_reason"
COLLAPSE = "collapse"  # a sentence on a collapse that stands
RECOVERY = "recovery"  # a sentence on one that is over
TAKEN_BACK = "taken_back"  # a sentence on first steps that showed no learning
# No metric may have one of these names.
OWN_KEYS = ("step", ABOUT, STOP_REASON, COLLAPSE, RECOVERY, TAKEN_BACK)
_TASK = ("data", "rewards", "sampling")


class Subject(TypedDict):
    """What an entry is about, beside the step of its weights."""

    warm_start: bool  # whether the adapter had had one in this run
    data: int  # a checksum of the training data or, in an evaluation, of the held-out data
    rewards: int  # a checksum of the reward functions and their weights
    sampling: int  # a checksum of the settings that shape a completion, such as its length
    in_training: bool  # False for an evaluation before or after `train`


class Score(NamedTuple):
    step: int  # of the weights
    value: float
    warm_start: bool
    in_training: bool


class History:
    """It only grows. Entries from formats 1 and 2 do not say what they are about."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = list(entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, step: int, values: Mapping[str, Any], subject: Subject | None) -> Entry:
        entry = {"step": step, **values}
        self._entries.append(entry)
        if subject is not None:
            entry[ABOUT] = {"weights": self.kept_step or step, **subject}
        return entry

    def joined(self, other: "History") -> "History":
        """This history, and those entries of `other` that it does not repeat, in order."""
        known = [(entry["step"], entry.get(ABOUT)) for entry in self]
        new = [entry for entry in other if (entry["step"], entry.get(ABOUT)) not in known]
        return History(sorted([*self, *new], key=lambda entry: entry["step"]))

    def up_to(self, step: int) -> "History":
        """As it was when the run had these weights, with any later evaluation of them."""
        entries: list[Entry] = []
        for entry in self:
            is_evaluation = "eval_reward" in entry and _about(entry).get("weights") == step
            if is_evaluation and entry["step"] > step:
                entries.append({**entry, "step": step})
            elif entry["step"] <= step:
                entries.append(entry)
        return History(entries)

    def about_another_task(self) -> "History":
        """Marks the entries of formats 1 and 2, so that no later one is compared with them."""
        unknown = {ABOUT: dict.fromkeys(_TASK)}
        return History(entry if _about(entry) else {**entry, **unknown} for entry in self)

    @property
    def last_step(self) -> int:
        return self._entries[-1]["step"] if self._entries else 0

    @property
    def has_finished(self) -> bool:
        """Whether `train` has come to its end, early or not."""
        return self._latest("train_runtime") is not None

    def signature(self, step: int) -> int:
        """A checksum of the first steps, which tells one run from another."""
        steps = [entry for entry in self._having("loss") if entry["step"] <= step]
        figures = [History(steps).points(name) for name in ("loss", "reward", "grad_norm")]
        return zlib.crc32(json.dumps(figures, default=float).encode())

    def points(self, name: str) -> Points:
        """A metric's finite values, each with its step."""
        return [(entry["step"], entry[name]) for entry in self._having(name)]

    def values(self, name: str) -> list[float]:
        return [entry[name] for entry in self._having(name)]

    def since_the_task_changed(self) -> "History":
        """The latest steps that all had the same data, rewards and sampling."""
        steps = self._having("reward")
        for entry in reversed(steps):
            if not _is_same_task(_about(entry), _about(steps[-1])):
                return History(later for later in self if later["step"] > entry["step"])
        return self

    def scores(self, name: str, like: Sequence[Subject] | None = None) -> list[Score]:
        """A held-out metric's values that can be compared with each other.

        They are about one of the subjects in `like`, or else about that of the latest value.
        """
        entries = self._having(name)
        tasks: Sequence[Mapping[str, Any]] = like or [_about(entry) for entry in entries[-1:]]
        scores = []
        for entry, score in zip(entries, self._all_scores(name), strict=True):
            if any(_is_same_task(_about(entry), task) for task in tasks):
                scores.append(score)
        return scores

    def was_scored(self, name: str, step: int) -> bool:
        """Whether training itself evaluated the weights of this step."""
        return any(score.step == step and score.in_training for score in self._all_scores(name))

    @property
    def had_warm_start(self) -> bool | None:
        """None if the entries do not say."""
        return _about(self._entries[-1]).get("warm_start") if self._entries else None

    @property
    def kept_step(self) -> int | None:
        """The step of the weights that the run ended with, if it went back to its best ones."""
        kept = self._latest("kept_step")
        return int(kept) if _is_finite(kept) else None

    @property
    def final_step(self) -> int:
        """The step of the weights that the run had in the end."""
        return self.kept_step or self.last_step

    @property
    def stop_reason(self) -> str | None:
        """Why the run has stopped at its last step, if that was early."""
        reason = self._latest(STOP_REASON)
        return printable(reason) if isinstance(reason, str) else None

    def sentences(self, name: str) -> list[str]:
        return [printable(entry[name]) for entry in self if isinstance(entry.get(name), str)]

    @property
    def collapse(self) -> str | None:
        """What happened, if the run has collapsed and has not recovered since."""
        for entry in reversed(self._entries):
            if RECOVERY in entry:
                return None
            if isinstance(entry.get(COLLAPSE), str):
                return printable(entry[COLLAPSE])
        return None

    def ending(self, max_steps: int) -> str:
        """Whether the run collapsed or stopped early, and which checkpoint it kept. May be empty."""
        reason = self.stop_reason
        has_ended = reason is not None or self.has_finished
        sentences = [self.collapse] if self.collapse else []
        if has_ended and self.last_step < max_steps:
            sentences.append(f"The run stopped early, before step {max_steps}.")
            if reason:
                sentences.append(reason)
        if self.kept_step:
            sentences.append(
                f"It kept checkpoint-{self.kept_step}, which did best on the held-out prompts."
            )
        return " ".join(sentences)

    def _all_scores(self, name: str) -> Iterator[Score]:
        """Where an entry does not say what it is about, its place in the log does.

        Before the first step, a value unlike the first one came after the warm start. After the
        end of training, a value is that of the weights that were kept.
        """
        first = None
        final_step = None
        for entry in self:
            if "train_runtime" in entry:
                final_step = History([entry]).final_step
            if not _is_finite(entry.get(name)):
                continue
            about = _about(entry)
            if first is None:
                first = entry[name]
            step = about.get("weights")
            yield Score(
                step=step if isinstance(step, int) else final_step or entry["step"],
                value=entry[name],
                warm_start=bool(about.get("warm_start", entry[name] != first)),
                in_training=bool(about.get("in_training", final_step is None)),
            )

    def _having(self, name: str) -> list[Entry]:
        return [entry for entry in self if _is_finite(entry.get(name))]

    def _latest(self, name: str) -> Any:
        """Its last value at the last step, or None."""
        for entry in reversed(self._entries):
            if entry["step"] != self.last_step:
                break
            if name in entry:
                return entry[name]
        return None


def setup_checksum(subject: Subject) -> int:
    """It is equal for evaluations that can be compared."""
    task = [subject["data"], subject["rewards"], subject["sampling"]]
    return zlib.crc32(json.dumps(task).encode())


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _about(entry: Entry) -> Mapping[str, Any]:
    """It is empty in an old entry. A file may also have been edited, or be a stranger's."""
    about = entry.get(ABOUT)
    return about if isinstance(about, dict) else {}


def _is_same_task(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if not (first and second):
        return True
    return all(first.get(key) == second.get(key) for key in _TASK)
