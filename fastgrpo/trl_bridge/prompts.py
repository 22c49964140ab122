"""Keeps prompts that are too long out of a TRL trainer's data."""

import logging
from collections.abc import Callable, Mapping, Sized
from typing import Any

from fastgrpo.model.tokens import encode_chat, encode_text
from fastgrpo.patches.trl.construction import field_names

logger = logging.getLogger(__name__)


def without_long_prompts(trainer: Any, max_seq_length: int | None) -> None:
    """TRL has dropped `max_prompt_length`. A release that still has it cuts prompts itself, and is left to."""
    args, limits = trainer.args, []
    own_limit: Any = getattr(args, "max_prompt_length", None)
    cuts = own_limit is not None and "max_prompt_length" in field_names(args)
    if own_limit is not None and not cuts:
        limits.append((own_limit, f"max_prompt_length={own_limit}"))
    if max_seq_length is not None and not (cuts and own_limit < max_seq_length):
        limits.append((max_seq_length - 1, f"max_seq_length={max_seq_length}"))
    if not limits:
        return
    most, limit_name = min(limits)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    template_kwargs = getattr(args, "chat_template_kwargs", None) or {}

    def fits(prompt: Any) -> bool:
        if isinstance(prompt, str):
            return len(encode_text(prompt, tokenizer)) <= most
        return len(encode_chat(prompt, tokenizer, template_kwargs)) <= most

    trainer.train_dataset = _filtered(trainer.train_dataset, fits, limit_name)
    trainer.eval_dataset = _filtered(trainer.eval_dataset, fits, limit_name)


def _filtered(dataset: Any, fits: Callable[[Any], bool], limit_name: str) -> Any:
    if isinstance(dataset, Mapping):
        return {name: _filtered(part, fits, limit_name) for name, part in dataset.items()}
    if dataset is None:
        return None
    if not isinstance(dataset, Sized):
        return dataset.filter(lambda row: "prompt" not in row or fits(row["prompt"]))
    columns = getattr(dataset, "column_names", None)
    if columns is not None and "prompt" not in columns:
        return dataset
    rows: Any = dataset if columns is None else dataset.select_columns("prompt")  # type: ignore[attr-defined]
    kept = [index for index, row in enumerate(rows) if fits(row["prompt"])]
    if len(kept) == len(rows):
        return dataset
    if not kept:
        raise ValueError(f"No prompt fits {limit_name}. Raise that limit, or shorten the prompts.")
    logger.warning("fastgrpo: skipped %d of %d prompts, too long for %s.", len(rows) - len(kept), len(rows), limit_name)
    return [rows[index] for index in kept] if columns is None else dataset.select(kept)  # type: ignore[attr-defined]
