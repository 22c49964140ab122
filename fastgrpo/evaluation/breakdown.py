"""An evaluation for each value of a column."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fastgrpo.episodes.types import Prompt
from fastgrpo.evaluation.results import ByPrompt, Evaluation, estimates_of
from fastgrpo.util.text import quoted

_MOST_VALUES = 200


def places_by_value(prompts: Sequence[Prompt], column: str) -> dict[str, list[int]]:
    """The commonest value first. A name with dots reaches into a nested record."""
    places = defaultdict(list)
    for place, prompt in enumerate(prompts):
        places[str(_cell(prompt.columns, column))].append(place)
    if list(places) == ["None"]:
        raise ValueError(
            f"No row has a value in the column {quoted(column)}. Choose from "
            f"{quoted(list(prompts[0].columns))}."
        )
    if len(places) > _MOST_VALUES:
        raise ValueError(
            f"The column {quoted(column)} has {len(places):,} different values. Break the result "
            f"down by one that has at most {_MOST_VALUES}."
        )
    return dict(sorted(places.items(), key=lambda item: -len(item[1])))


def _cell(columns: Mapping[str, Any], name: str) -> Any:
    if name in columns:
        return columns[name]
    outer, _, inner = name.partition(".")
    record = columns.get(outer)
    return _cell(record, inner) if isinstance(record, Mapping) else None


def breakdown(
    measures: Mapping[str, ByPrompt], places: Mapping[str, list[int]], num_generations: int
) -> dict[str, Evaluation]:
    parts = {}
    for value, own in places.items():
        chosen = {
            model: {name: each[name][own] for name in ("reward", "pass@1")}
            for model, each in measures.items()
        }
        parts[value] = Evaluation(len(own), num_generations, **estimates_of(chosen))
    return parts
