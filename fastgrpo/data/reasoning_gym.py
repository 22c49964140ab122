"""The rows of a reasoning-gym task, named as in `reasoning-gym:gcd:size=500,max_value=99`."""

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
_TRAINING_ROWS = 2000
_HELD_OUT_ROWS = 200
# A task seeds each problem with its own seed plus the problem's number, so these start far away.
_HELD_OUT_SEEDS = 10**9


def records(source: str, split: str) -> Iterator[Record]:
    """Any split but `train` has other seeds, and leaves out each problem that `train` has too."""
    options = _options(source)
    size = options.get("size", _TRAINING_ROWS)
    seed = options.get("seed", 0)
    entries = iter(task(source, size, seed))
    if split != "train":
        seen = {entry["question"] for entry in entries}
        wanted = min(size, _HELD_OUT_ROWS)
        candidates = task(source, 10 * wanted, seed + _HELD_OUT_SEEDS)
        unseen = (entry for entry in candidates if entry["question"] not in seen)
        entries = itertools.islice(unseen, wanted)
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
            f"{source} has so few problems that training has them all. "
            "Lower its size, as in :size=50."
        )


@functools.cache
def task(source: str, size: int = 1, seed: int = 0) -> Any:
    try:
        library = importlib.import_module("reasoning_gym")
    except ImportError:
        raise ImportError(
            f"{source} needs reasoning-gym. Run `pip install reasoning-gym`."
        ) from None
    name = source.split(":")[1]
    known = library.factory.DATASETS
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
        written = "{" + text.replace("=", ": ") + "}"
        has_aliases = any(isinstance(token, yaml.AliasToken) for token in yaml.scan(written))
        options = {"size": None} if has_aliases else yaml.safe_load(written)
    except yaml.YAMLError:
        options = {"size": None}
    are_whole = all(isinstance(options.get(name, 0), int) for name in ("size", "seed"))
    if None in options.values() or not are_whole:
        raise ValueError(
            f"The options in {source} cannot be read. "
            f"Write them as in {PREFIX}gcd:size=500,max_value=99."
        )
    return options
