"""The rows of a reasoning-gym task, named as in `reasoning-gym:basic_arithmetic:size=500,max_terms=3`."""

import difflib
import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import yaml

from fastgrpo.data.files import Record

PREFIX = "reasoning-gym:"
COLUMN = "reasoning_gym"  # holds the task's name and options, with which its scorer is found again
_TRAINING_ROWS, _HELD_OUT_ROWS = 2000, 200
_HELD_OUT_SEEDS = (
    10**9
)  # A task seeds each problem with the sum of its own seed and the problem's number.


def records(source: str, split: str) -> Iterator[Record]:
    """Any split but `train` has other seeds, and leaves out each problem that `train` has too."""
    options = _options(source)
    size, seed = options.get("size", _TRAINING_ROWS), options.get("seed", 0)
    entries = iter(task(source, size, seed))
    if split != "train":
        seen, wanted = {entry["question"] for entry in entries}, min(size, _HELD_OUT_ROWS)
        candidates = task(source, 10 * wanted, seed + _HELD_OUT_SEEDS)
        entries = itertools.islice(
            (entry for entry in candidates if entry["question"] not in seen), wanted
        )
    number = 0
    for number, entry in enumerate(entries, 1):
        row = {
            "prompt": entry["question"],
            "answer": entry["answer"],
            "metadata": entry["metadata"],
            COLUMN: source,
        }
        yield f"{source}, problem {number}", row
    if not number:
        raise ValueError(
            f"{source} has so few problems that training has them all. Lower its size, as in :size=50."
        )


@functools.cache
def task(source: str, size: int = 1, seed: int = 0) -> Any:
    try:
        library = importlib.import_module("reasoning_gym")
    except ImportError:
        raise ImportError(
            f"{source} needs reasoning-gym. Run `pip install reasoning-gym`."
        ) from None
    name, known = source.split(":")[1], library.factory.DATASETS
    if name not in known:
        similar = difflib.get_close_matches(name, known, cutoff=0.5) or sorted(known)
        raise ValueError(f"reasoning-gym has no task {name!r}. It has {', '.join(similar)}.")
    try:
        return library.create_dataset(name, **_options(source) | {"size": size, "seed": seed})
    except (AssertionError, TypeError) as error:
        names = ", ".join(known[name][1].__dataclass_fields__)
        raise ValueError(
            f"The options in {source} are not valid: {error}. The task takes {names}."
        ) from None


def _options(source: str) -> dict[str, Any]:
    text = source.removeprefix(PREFIX).partition(":")[2]
    try:
        options = yaml.safe_load("{" + text.replace("=", ": ") + "}")
    except yaml.YAMLError:
        options = {"size": None}
    if None in options.values() or not all(
        isinstance(options.get(name, 0), int) for name in ("size", "seed")
    ):
        raise ValueError(
            f"The options in {source} cannot be read. Write them as in {PREFIX}gcd:size=500,max_value=99."
        )
    return options
