"""Loads the prompts for `train` and `eval`, and formats them for the model."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.cli.settings import Job
from fastgrpo.data.rows import Rows, load_prompts
from fastgrpo.rewards.wrappers import name_of

Flags = Job | argparse.Namespace  # from `train` or from `eval`
_READING = ("prompt_column", "answer_column", "prompt_template", "encoding", "max_row_characters")


def read(source: str, split: str, flags: Flags, rewards: Sequence[Callable[..., Any]]) -> Rows:
    rows = load_prompts(source, split=split, **{name: getattr(flags, name) for name in _READING})
    if "answer_match" in map(name_of, rewards) and not any("answer" in row for row in rows):
        raise ValueError(
            f"The reward answer_match needs answers, and {source} has only the columns {list(rows[0])}. "
            "Name one with --answer-column, or choose another --reward."
        )
    return rows


def without_data(count: int) -> Rows:
    """Rows for an environment that makes up its own problems."""
    return Rows.of([{"prompt": ""}] * count)


def for_model(rows: Rows, flags: Flags, tokenizer: PreTrainedTokenizerBase) -> Rows:
    if flags.chat and tokenizer.chat_template:
        return rows.as_chat(flags.system_prompt)
    if flags.system_prompt and flags.data is not None:
        cause = f"{flags.model} has no chat template" if flags.chat else "--no-chat turns chat off"
        raise ValueError(
            f"--system-prompt needs chat messages, and {cause}. Put its text in the prompts instead."
        )
    return rows
