"""Which prompts make a batch, and how many completions each gets."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option


@dataclass
class BatchSettings:
    # `GRPOConfig` replaces None by a number.
    per_device_train_batch_size: Annotated[int, Field(ge=1), Trait.FIXED | Trait.CARD] = option(
        None,
        "Completions in a device batch, on each rank (default: those of 4 prompts, or 8 beside "
        "another setting for the batch's size).",
    )
    gradient_accumulation_steps: Annotated[int, Field(ge=1), Trait.FIXED | Trait.CARD] = option(
        1, "Device batches in an optimizer step."
    )
    per_device_eval_batch_size: Annotated[int, Field(ge=1), Trait.INCIDENTAL] = option(
        64, "Completions in a batch of an evaluation, on each rank."
    )
    num_generations: Annotated[int, Field(ge=2), Trait.FIXED | Trait.CARD] = option(
        8, "Completions for each prompt."
    )
    num_generations_trained: Annotated[int | None, Field(ge=2), Trait.CARD] = option(
        None, "Train only on this many of each prompt's completions, the best and the worst."
    )
    num_generations_eval: Annotated[int | None, Field(ge=1)] = option(
        None, "Completions for each prompt in evaluation."
    )
    generation_batch_size: Annotated[int | None, Field(ge=1), Trait.FIXED] = option(
        None, "Completions sampled at once (default: one optimizer step's)."
    )
    steps_per_generation: Annotated[int | None, Field(ge=1), Trait.FIXED] = option(
        None, "Sets generation_batch_size to this many device batches."
    )
    num_iterations: Annotated[int, Field(ge=1), Trait.FIXED] = option(
        1, "How many times each generation batch is trained on."
    )
    max_tokens_per_batch: Annotated[int | None, Field(ge=1), Trait.FIXED] = option(
        None, "Tokens in one forward pass. By default, what fits in memory."
    )
    max_prompt_length: Annotated[int | None, Field(ge=1), Trait.FIXED | Trait.EVAL] = option(
        None, "Skip prompts of more tokens than this."
    )
    shuffle_dataset: Annotated[bool, Trait.READ_AT_START] = option(
        True, "Shuffle the training prompts."
    )
    remove_unused_columns: Annotated[bool, Trait.UNLISTED] = option(False, "Must stay False.")
    max_staleness: Annotated[int, Field(ge=0), Trait.FIXED] = option(
        0, "Sample ahead, and train on completions that were begun up to this many steps ago."
    )
    flat_group_retries: Annotated[int, Field(ge=0)] = option(
        0, "How many other prompts may be tried for a group whose rewards are all equal."
    )
    skip_flat_prompts: Annotated[bool, Trait.READ_AT_START] = option(
        False, "Come back less often to prompts whose rewards were all equal."
    )
