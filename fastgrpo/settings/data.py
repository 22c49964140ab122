"""Where a command finds its prompts, and how it puts them to the model."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.data.files import MAX_CHARACTERS
from fastgrpo.settings.declaring import Trait, option

_FILE = Trait.PATH | Trait.DATA_SOURCE | Trait.CARD
_READING = Trait.EVAL | Trait.DATA_SOURCE
_ASKING = Trait.EVAL | Trait.PROMPTING


@dataclass
class DataSettings:
    data: Annotated[str | None, _FILE | Trait.TASK] = option(
        None,
        "A JSONL, CSV, Parquet or other file, a Hub NAME[:SUBSET] or reasoning-gym:TASK. Omit for "
        "a demo.",
    )
    eval_data: Annotated[str | None, _FILE] = option(
        None, "Held-out prompts, scored before and after training."
    )
    eval_share: Annotated[float | None, Trait.DATA_SOURCE | Trait.CARD] = option(
        None, "Hold out about this share of the prompts in --data instead, such as 0.1."
    )
    exact_eval_share: Annotated[bool, Trait.DATA_SOURCE] = option(
        False, "Hold out exactly that share, though more data then moves prompts across."
    )
    split: Annotated[str, Trait.DATA_SOURCE] = option(
        "train", "The split of a Hub data set to train on."
    )
    eval_split: Annotated[str | None, Trait.DATA_SOURCE] = option(
        None, "The split of the data set in --eval-data (default: test, if it has splits)."
    )
    prompt_column: Annotated[str | None, _READING] = option(
        None, "The column of prompts, if it has an unusual name."
    )
    answer_column: Annotated[str | None, _READING] = option(
        None, "The column of answers, if it has an unusual name."
    )
    allow_unseen_columns: Annotated[bool, _READING] = option(
        False, "Go on though a column with a passage or options is not in the prompt."
    )
    encoding: Annotated[str, _READING] = option(
        "utf-8", "The encoding of the data files, such as cp1252 for a CSV from Excel on Windows."
    )
    max_row_characters: Annotated[int, Field(ge=1), _READING] = option(
        MAX_CHARACTERS, "A longer row of the data is refused."
    )
    prompt_template: Annotated[str | None, _ASKING | Trait.CARD] = option(
        None, "Makes each prompt from several columns, as in '{context} {question}'."
    )
    system_prompt: Annotated[str | None, _ASKING | Trait.CHAT | Trait.CARD] = option(
        None, "A system message for each prompt that has none."
    )
    chat: Annotated[bool, _ASKING] = option(
        True, "Send plain prompts as chat messages, if the model has a chat template."
    )
