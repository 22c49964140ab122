"""`Subjects` says what a trainer's figures are about, and which prompts are really held out."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from transformers import Trainer

from fastgrpo.data import frames
from fastgrpo.episodes import overlap
from fastgrpo.episodes.types import Prompt
from fastgrpo.runs.history import Subject
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.declaring import Trait, declared, having
from fastgrpo.training import fingerprints

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# These change no completion that ends in time.
_NOT_OF_THE_SCORE = ("tool_timeout", "tools_in_threads", "max_concurrent_episodes", "fetch_images")


@dataclass
class _ReadOnce(Generic[Value]):
    """Remembers what `read` gave for each object.

    A data set may have a random transform, and a function may fill a cache or have its file edited
    during the run. None of that makes it another one.
    """

    read: Callable[[Any], Value]
    _known: list[tuple[object, Value]] = field(default_factory=list)

    def __call__(self, thing: object) -> Value:
        for other, value in self._known:
            if other is thing:
                return value
        value = self.read(thing)
        self._known.append((thing, value))
        return value


class Subjects:
    def __init__(self, trainer: Trainer, trained: set[str], *, has_environment: bool) -> None:
        """`trained` has the keys of the prompts that the weights were trained on, and grows.

        With an environment, rows that have the same prompt are different problems.
        """
        self._trainer = trainer
        self._trained = trained
        self._has_environment = has_environment
        self._data_checksum = _ReadOnce(_data_checksum)
        self._function_checksum = _ReadOnce(_function_checksum)
        self._training_keys = _ReadOnce(lambda data: overlap.all_keys(overlap.rows_of(data)))
        self._row_keys = _ReadOnce(lambda data: list(map(overlap.keys_of, overlap.rows_of(data))))
        self._reported: set[tuple[int, int]] = set()

    def sampling(self) -> int:
        names = having(Trait.EVAL, declared(TrainingSettings)).keys() - {*_NOT_OF_THE_SCORE}
        args = self._trainer.args
        return fingerprints.checksum([getattr(args, name, None) for name in sorted(names)])

    def of(
        self,
        dataset: Any,
        functions: Mapping[str, object],
        sampling: int,
        *,
        is_held_out: bool,
        warm_start: bool,
        in_training: bool,
    ) -> Subject:
        left_out = self.trained_rows(dataset) if is_held_out else []
        definitions = {name: self._function_checksum(each) for name, each in functions.items()}
        return Subject(
            warm_start=warm_start,
            data=fingerprints.checksum([self._data_checksum(dataset), left_out]),
            rewards=fingerprints.checksum(definitions),
            sampling=sampling,
            in_training=in_training,
        )

    def note_trained(self, keys: Iterable[str]) -> None:
        if not self._has_environment:
            self._trained.update(keys)

    def check(self, held_out: Any) -> None:
        """Says now what each evaluation will leave out."""
        for dataset in parts_of(held_out):
            self.trained_rows(dataset)

    def trained_rows(self, held_out: Any) -> list[int]:
        """The places of the rows that an evaluation must leave out. It raises if that is all."""
        return self._trained_among(self._row_keys(held_out))

    def unseen(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The held-out prompts, less any that are trained on. It raises if none is left."""
        keys = [overlap.keys_of(overlap.as_row(prompt)) for prompt in prompts]
        trained = set(self._trained_among(keys))
        return [prompt for place, prompt in enumerate(prompts) if place not in trained]

    def _trained_among(self, keys: Sequence[overlap.Keys | None]) -> list[int]:
        places = self._places(keys)
        if places and len(places) == len(keys):
            raise ValueError(
                "Every held-out prompt is also one to train on, so its score would say nothing. "
                "Give other prompts, for example from rows.hold_out(0.1), or --eval-share 0.1 on "
                "the command line."
            )
        counts = (len(places), len(keys))
        if places and counts not in self._reported and self._trainer.is_world_process_zero():
            self._reported.add(counts)
            logger.warning(
                "fastgrpo: %d of the %d held-out prompts are also trained on, so evaluations leave "
                "them out.",
                *counts,
            )
        return places

    def is_unseen(self, row: object) -> bool:
        return not self._places([overlap.keys_of(row)])

    def _places(self, keys: Sequence[overlap.Keys | None]) -> list[int]:
        if self._has_environment or not keys:
            return []
        return overlap.among(keys, self._training_keys(self._trainer.train_dataset), self._trained)


def parts_of(held_out: Any) -> list[Any]:
    """An `eval_dataset` is None, one data set, or several by their names."""
    if isinstance(held_out, Mapping):
        return list(held_out.values())
    return [] if held_out is None else [held_out]


def _function_checksum(function: object) -> int:
    named = {"function": function}
    parts = [fingerprints.of_functions(named), fingerprints.of_surroundings(named)]
    return fingerprints.checksum(parts)


def _data_checksum(dataset: Any) -> int:
    if isinstance(dataset, Mapping | str):  # `Trainer` goes on to evaluate each part by itself.
        return 0
    rows = list(frames.records(dataset)) if frames.is_frame(dataset) else dataset
    return fingerprints.checksum(fingerprints.of_data(rows))
