"""Loads the prompts for `train` and `eval`, and formats them for the model."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastgrpo.data.rows import Rows, load_prompts
from fastgrpo.data.sources import is_one_saved_split
from fastgrpo.rewards.wrappers import name_of
from fastgrpo.settings.catalog import Job
from fastgrpo.settings.data import DataSettings


def read(
    source: str, split: str, settings: DataSettings, rewards: Sequence[Callable[..., Any]]
) -> Rows:
    rows = load_prompts(
        source,
        split=split,
        prompt_column=settings.prompt_column,
        answer_column=settings.answer_column,
        prompt_template=settings.prompt_template,
        allow_unseen_columns=settings.allow_unseen_columns,
        encoding=settings.encoding,
        max_row_characters=settings.max_row_characters,
    )
    if "answer_match" in map(name_of, rewards) and not any("answer" in row for row in rows):
        raise ValueError(
            f"The reward answer_match needs answers, and {source} has only the columns "
            f"{list(rows[0])}. Name one with --answer-column, or choose another --reward."
        )
    return rows


def read_held_out(
    source: str, split: str | None, settings: DataSettings, rewards: Sequence[Callable[..., Any]]
) -> Rows:
    if split is None:
        split = "train" if is_one_saved_split(source) else "test"
    return read(source, split, settings, rewards)


def without_data(count: int) -> Rows:
    """Rows for an environment that makes up its own problems."""
    return Rows.of([{"prompt": ""}] * count)


def for_model(rows: Rows, job: Job, tokenizer: PreTrainedTokenizerBase) -> Rows:
    if job.chat and tokenizer.chat_template:
        return rows.as_chat(job.system_prompt)
    if job.system_prompt and job.data is not None:
        cause = f"{job.model} has no chat template" if job.chat else "--no-chat turns chat off"
        raise ValueError(
            f"--system-prompt needs chat messages, and {cause}. Put its text in the prompts "
            "instead."
        )
    return rows
