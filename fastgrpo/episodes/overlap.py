"""Tells which prompts a model was trained on, so that none of them counts as held out."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from fastgrpo.data import chats, frames, images
from fastgrpo.data.keys import prompt_key, system_text
from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.types import Prompt

_BYTES = 8  # of a digest that a run's folder keeps


class Keys(NamedTuple):
    question: str
    with_system: str


def as_row(prompt: Prompt) -> dict[str, Any]:
    return {**prompt.columns, "prompt": prompt.content}


def keys_of(row: object) -> Keys | None:
    """None for a row that cannot be read. Whoever samples it will say why."""
    if not isinstance(row, Mapping):
        return None
    try:
        row = {**row, "prompt": chats.as_messages(row.get("prompt"))}
        if _is_blank(row["prompt"]) and not images.column_names(row):
            return _keys_of_columns(row)
        if not (isinstance(row["prompt"], str) or chats.is_chat(row["prompt"])):
            return None
        question = prompt_key(row)
    except (ValueError, OSError):
        return None
    with_system = hashlib.blake2b(question + system_text(row), digest_size=_BYTES)
    return Keys(question[:_BYTES].hex(), with_system.hexdigest())


def _is_blank(prompt: object) -> bool:
    if isinstance(prompt, list) and chats.is_chat(prompt):
        return not any(each.get("content") for each in prompt if each["role"] != "system")
    return prompt is None or (isinstance(prompt, str) and not prompt)


def _keys_of_columns(row: Mapping[str, Any]) -> Keys | None:
    """An agent makes its prompts from the other columns or, if there are none, from a new seed."""
    columns = sorted(f"{name}={value}" for name, value in row.items() if name != "prompt")
    if not columns:
        return None
    key = hashlib.blake2b(ascii(columns).encode(), digest_size=_BYTES).hexdigest()
    return Keys(key, key)


def all_keys(rows: Iterable[object]) -> set[str]:
    return {key for row in rows for key in keys_of(row) or ()}


def keys_of_groups(groups: Sequence[ScoredGroup]) -> set[str]:
    return all_keys(as_row(group.trajectories[0].prompt) for group in groups)


def among(keys: Sequence[Keys | None], *trained: Set[str]) -> list[int]:
    """The places of those held-out prompts that are in any of the sets.

    A question is the same one under another system prompt. But where the held-out rows have several
    system prompts for one question, those are what tells the rows apart.
    """
    known = {each for each in keys if each}
    by_system = len(known) > len({each.question for each in known})
    places = []
    for place, each in enumerate(keys):
        if each is None:
            continue
        key = each.with_system if by_system else each.question
        if any(key in one for one in trained):
            places.append(place)
    return places


def rows_of(dataset: Any) -> Iterator[object]:
    """A stream gives none, since reading may use it up."""
    if frames.is_frame(dataset):
        return iter(frames.records(dataset))
    size = number_of_rows(dataset)
    if not size or isinstance(dataset, Mapping | str):
        return iter(())
    names = getattr(dataset, "column_names", None) or ()
    if "prompt" in names and dataset.format["type"] != "custom":
        needed = ["prompt", *images.column_names(names)]
        return iter(dataset.with_format(None).select_columns(needed))
    return (dataset[index] for index in range(size))
