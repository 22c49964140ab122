"""Describes a trainer's job in the names of the command line's settings, for the file that its folder keeps."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fastgrpo import rewards as ready_made
from fastgrpo.data.rows import Rows, findable
from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.job_file import FROM_PYTHON
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.late_changes import READ_ONCE

# Of transformers' hundred settings, those that change what is learned. None of them is a secret.
_OF_TRANSFORMERS = (
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "weight_decay",
    "max_grad_norm",
    "optim",
    "adam_beta1",
    "adam_beta2",
    "seed",
)
_OF_ONE_CALL = ("overwrite_output_dir",)
_ROWS_LOOKED_AT = 16


def changed_settings(args: GRPOConfig) -> dict[str, Any]:
    """The fields that do not have their default."""
    changed = {}
    for field in dataclasses.fields(GRPOConfig):
        if (
            field.name in (*GRPOConfig.__annotations__, *_OF_TRANSFORMERS)
            and field.name not in _OF_ONE_CALL
        ):
            value = getattr(args, field.name)
            if value not in (field.default, None, {}):
                changed[field.name] = value.value if isinstance(value, enum.Enum) else value
    return changed


def settings_now(given: Mapping[str, Any], args: GRPOConfig) -> dict[str, Any]:
    """The settings that shape the trainer as they were `given`, and the others as they are now."""
    now = {name: value for name, value in changed_settings(args).items() if name not in READ_ONCE}
    return {name: value for name, value in given.items() if name in READ_ONCE} | now


def of_a_program(
    model: nn.Module,
    rewards: Mapping[str, Any],
    train_rows: Any,
    held_out: Any,
    agent: Mapping[str, Any],
) -> dict[str, Any]:
    """What can be told of a run from Python. Its own functions and classes are only named, under `from_python`."""
    policy, config = Policy.of(model), getattr(model, "active_peft_config", None)
    job: dict[str, Any] = {
        "model": findable(policy.model.name_or_path),
        "max_seq_length": policy.max_seq_length,
    }
    job |= (
        {"lora_rank": config.r, "lora_alpha": config.lora_alpha}
        if hasattr(config, "lora_alpha") and config
        else {}
    )
    job |= {"load_in_4bit": getattr(policy.model, "is_loaded_in_4bit", False)}
    job |= _origin(train_rows) | _prompting(train_rows)
    if (origin := _origin(held_out)) and "eval_share" not in origin:
        job |= {"eval_data": origin["data"], "eval_split": origin["split"]}
    own: dict[str, Any] = {name: _names(value) for name, value in agent.items() if value}
    if all(function is getattr(ready_made, name, None) for name, function in rewards.items()):
        job["reward"] = list(rewards)
    else:
        own["reward"] = list(rewards)
    return job | {FROM_PYTHON: own}


def _origin(rows: Any) -> dict[str, Any]:
    return dict(rows.origin) if isinstance(rows, Rows) else {}


def _prompting(rows: Any) -> dict[str, Any]:
    """Whether the prompts are chats, and the system prompt if a sample of them all have the same."""
    if not (size := number_of_rows(rows)) or hasattr(rows, "iloc"):
        return {}
    sample = (rows[index] for index in range(0, size, max(size // _ROWS_LOOKED_AT, 1)))
    prompts = [row.get("prompt") if isinstance(row, Mapping) else None for row in sample]
    if all(isinstance(prompt, str) and prompt for prompt in prompts):
        return {"chat": False}
    firsts = [prompt[0] if isinstance(prompt, list) and prompt else None for prompt in prompts]
    texts = [
        x.get("content") if isinstance(x, Mapping) and x.get("role") == "system" else None
        for x in firsts
    ]
    return (
        {"system_prompt": texts[0]}
        if isinstance(texts[0], str) and texts.count(texts[0]) == len(texts)
        else {}
    )


def _names(value: Any) -> list[str]:
    objects = (
        value
        if isinstance(value, Sequence)
        else value.values()
        if isinstance(value, Mapping)
        else [value]
    )
    return [
        getattr(getattr(each, "func", each), "__name__", type(each).__name__) for each in objects
    ]
