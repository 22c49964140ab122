"""`History`: a run's one log. The console, the report, the card and `compare` are views of it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from fastgrpo.util.text import printable

Entry = Mapping[str, Any]  # a `step`, and metrics under TRL's names
Points = list[tuple[float, float]]

ABOUT = "about"
STOP_REASON = "stop_reason"
OWN_KEYS = ("step", ABOUT, STOP_REASON)  # No metric may have one of these names.


class Subject(TypedDict):
    """What an entry is about, beside the step of its weights."""

    warm_start: bool  # whether the adapter had had one
    data: int  # a checksum of the training data or, in an evaluation, of the held-out data
    rewards: int  # a checksum of the reward functions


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

    def after(self, earlier: "History") -> "History":
        """This history, after those entries of `earlier` that it does not repeat."""
        known = [(entry["step"], entry.get(ABOUT)) for entry in self if entry["step"] == 0]
        new = [entry for entry in earlier if (entry["step"], entry.get(ABOUT)) not in known]
        return History([*new, *self])

    @property
    def last_step(self) -> int:
        return self._entries[-1]["step"] if self._entries else 0

    def points(self, name: str) -> Points:
        """A metric's finite values, each with its step."""
        return [(entry["step"], entry[name]) for entry in self._having(name)]

    def values(self, name: str) -> list[float]:
        return [entry[name] for entry in self._having(name)]

    def comparable_scores(self, name: str) -> dict[int, float]:
        """A metric by the step of its weights, on the data and the rewards of its latest value."""
        entries = self._having(name)
        return {_weights(each): each[name] for each in entries if _is_same_task(each, entries[-1])}

    @property
    def kept_step(self) -> int | None:
        """The step of the weights that the run ended with, if it went back to its best ones."""
        kept = self._latest("kept_step")
        return int(kept) if _is_finite(kept) else None

    @property
    def stop_reason(self) -> str | None:
        """Why the run has stopped at its last step, if that was early."""
        reason = self._latest(STOP_REASON)
        return printable(reason) if isinstance(reason, str) else None

    @property
    def held_out(self) -> tuple[float | None, float | None]:
        """The held-out reward before training, and that of the weights that were saved."""
        scores = self.comparable_scores("eval_reward")
        if not self.last_step:
            return scores.get(0), None
        return scores.get(0), scores.get(self.kept_step or self.last_step)

    def ending(self, max_steps: int) -> str:
        """Why the run stopped early, and which checkpoint it kept. It may be empty."""
        reason = self.stop_reason
        has_ended = reason is not None or self._latest("train_loss") is not None
        sentences = []
        if has_ended and self.last_step < max_steps:
            sentences.append(f"The run stopped early, before step {max_steps}.")
            if reason:
                sentences.append(reason)
        if self.kept_step:
            sentences.append(
                f"It kept checkpoint-{self.kept_step}, which did best on the held-out prompts."
            )
        return " ".join(sentences)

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


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _about(entry: Entry) -> Mapping[str, Any]:
    """It is empty in an old entry. A file may also have been edited, or be a stranger's."""
    about = entry.get(ABOUT)
    return about if isinstance(about, dict) else {}


def _weights(entry: Entry) -> int:
    step = _about(entry).get("weights")
    return step if isinstance(step, int) else entry["step"]


def _is_same_task(first: Entry, second: Entry) -> bool:
    if not (_about(first) and _about(second)):
        return True
    return all(_about(first).get(key) == _about(second).get(key) for key in ("data", "rewards"))
