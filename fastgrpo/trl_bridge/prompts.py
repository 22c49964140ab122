"""Gives a TRL trainer its data in the form that it takes, without prompts that are too long."""

import logging
import pickle
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any

from fastgrpo.data import frames
from fastgrpo.data.rows import Rows
from fastgrpo.patches.trl.construction import field_names
from fastgrpo.policy.prepare import PromptLimit, prompt_limit
from fastgrpo.policy.tokens import encode

logger = logging.getLogger(__name__)


def as_dataset(data: Any) -> Any:
    """Convert our rows, or a data frame, to the `Dataset` that newer TRL requires.

    Each row is pickled into one cell, since Arrow would change its values.
    """
    if isinstance(data, dict) and any(_needs_converting(part) for part in data.values()):
        return {name: as_dataset(part) for name, part in data.items()}
    if not _needs_converting(data):
        return data
    import datasets

    rows = data if isinstance(data, Rows) else list(frames.records(data))
    blank_row: dict[str, None] = {}
    for row in rows:
        blank_row |= dict.fromkeys(row)
    cells = [pickle.dumps(blank_row | row) for row in rows]
    return datasets.Dataset.from_dict({"prompt": cells}).with_transform(_unpickled)


def _needs_converting(data: Any) -> bool:
    return isinstance(data, Rows) or frames.is_frame(data)


def _unpickled(batch: Mapping[str, list[bytes]]) -> dict[str, list[Any]]:
    rows = [pickle.loads(cell) for cell in batch["prompt"]]
    return {name: [row[name] for row in rows] for name in rows[0]}


def without_long_prompts(trainer: Any, max_seq_length: int | None) -> None:
    """Drop the prompts that are too long from the trainer's data sets.

    Newer TRL has no `max_prompt_length`. A release that still has it truncates prompts by itself.
    """
    args = trainer.args
    own_limit = getattr(args, "max_prompt_length", None)
    limit = prompt_limit(max_seq_length or sys.maxsize, own_limit)
    trl_truncates = limit.tokens == own_limit and "max_prompt_length" in field_names(args)
    if trl_truncates or (own_limit is None and max_seq_length is None):
        return
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    template_kwargs = getattr(args, "chat_template_kwargs", None) or {}

    def fits(prompt: Any) -> bool:
        return len(encode(prompt, tokenizer, template_kwargs)) <= limit.tokens

    trainer.train_dataset = _filtered(trainer.train_dataset, fits, limit)
    trainer.eval_dataset = _filtered(trainer.eval_dataset, fits, limit)


def _filtered(dataset: Any, fits: Callable[[Any], bool], limit: PromptLimit) -> Any:
    if isinstance(dataset, Mapping):
        return {name: _filtered(part, fits, limit) for name, part in dataset.items()}
    if dataset is None:
        return None
    if not isinstance(dataset, Sized):
        return dataset.filter(lambda row: "prompt" not in row or fits(row["prompt"]))
    return _filtered_now(dataset, fits, limit)


def _filtered_now(dataset: Any, fits: Callable[[Any], bool], limit: PromptLimit) -> Any:
    """Filter a `Dataset` or a list of rows, and say how many were dropped."""
    columns = getattr(dataset, "column_names", None)
    if columns is None:
        rows = dataset
    elif "prompt" in columns:
        rows = dataset.select_columns("prompt")
    else:
        return dataset
    kept = [index for index, row in enumerate(rows) if fits(row["prompt"])]
    if len(kept) == len(rows):
        return dataset
    if not kept:
        raise limit.nothing_fits()
    skipped = len(rows) - len(kept)
    logger.warning(
        "fastgrpo: skipped %d of %d prompts, too long for %s.", skipped, len(rows), limit.setting
    )
    if columns is None:
        return [rows[index] for index in kept]
    return dataset.select(kept)
