"""Describes a trainer's job in the names of the command line's settings, for its folder to keep."""

import enum
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fastgrpo import rewards as ready_made
from fastgrpo.data.rows import Rows, findable
from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.declaring import Trait, having
from fastgrpo.settings.job_file import FROM_PYTHON
from fastgrpo.training.assignment import no_reward
from fastgrpo.training.config import CONFIG_SETTINGS, GRPOConfig

_ROWS_LOOKED_AT = 16


def changed_settings(args: GRPOConfig) -> dict[str, Any]:
    """The fields that a job keeps, and that do not have their default."""
    changed = {}
    for name, setting in CONFIG_SETTINGS.items():
        if setting.has(Trait.NOT_KEPT | Trait.SECRET | Trait.INCIDENTAL):
            continue
        if name == "learning_rate" and getattr(args, "chooses_learning_rate", False):
            continue
        value = getattr(args, name)
        if value not in (setting.default, None, {}):
            changed[name] = value.value if isinstance(value, enum.Enum) else value
    return changed


def settings_now(given: Mapping[str, Any], args: GRPOConfig) -> dict[str, Any]:
    """The settings that shape the trainer as they were `given`, and the others as they are now."""
    fixed = having(Trait.FIXED, CONFIG_SETTINGS)
    as_given = {name: value for name, value in given.items() if name in fixed}
    now = {name: value for name, value in changed_settings(args).items() if name not in fixed}
    return as_given | now


def of_a_program(
    model: nn.Module,
    policy: Policy | None,
    rewards: Mapping[str, Any],
    train_rows: Any,
    held_out: Any,
    agent: Mapping[str, Any],
) -> dict[str, Any]:
    """What can be told of a run from Python. Its own functions and classes are only named."""
    job = _model_settings(model, policy) | _origin(train_rows) | _prompting(train_rows)
    origin = _origin(held_out)
    if origin and "eval_share" not in origin:
        job["eval_data"] = origin["data"]
        job["eval_split"] = origin["split"]

    own = {name: _names(value) for name, value in agent.items() if value}
    functions = {name: inspect.unwrap(function) for name, function in rewards.items()}
    if list(functions.values()) == [no_reward]:
        return job | {FROM_PYTHON: own}
    if all(function is getattr(ready_made, name, None) for name, function in functions.items()):
        job["reward"] = list(rewards)
    else:
        own["reward"] = list(rewards)
    return job | {FROM_PYTHON: own}


def _model_settings(model: nn.Module, policy: Policy | None) -> dict[str, Any]:
    base = base_model(model)
    settings: dict[str, Any] = {"model": findable(base.name_or_path)}
    if policy:
        settings["max_seq_length"] = policy.max_seq_length
        if policy.origin.base_commit:
            settings["revision"] = policy.origin.base_commit
    adapter: Any = getattr(model, "active_peft_config", None)
    if hasattr(adapter, "lora_alpha"):
        settings["lora_rank"] = adapter.r
        settings["lora_alpha"] = adapter.lora_alpha
    settings["load_in_4bit"] = getattr(base, "is_loaded_in_4bit", False)
    return settings


def _origin(rows: Any) -> dict[str, Any]:
    return dict(rows.origin) if isinstance(rows, Rows) else {}


def _prompting(rows: Any) -> dict[str, Any]:
    """Whether the prompts are chats, and the system prompt if a sample of them all share one."""
    size = number_of_rows(rows)
    if not size or hasattr(rows, "iloc"):
        return {}
    stride = max(size // _ROWS_LOOKED_AT, 1)
    prompts = [_prompt_of(rows[index]) for index in range(0, size, stride)]
    if all(isinstance(prompt, str) and prompt for prompt in prompts):
        return {"chat": False}
    texts = [_system_prompt_of(prompt) for prompt in prompts]
    if isinstance(texts[0], str) and texts.count(texts[0]) == len(texts):
        return {"system_prompt": texts[0]}
    return {}


def _prompt_of(row: object) -> object:
    return row.get("prompt") if isinstance(row, Mapping) else None


def _system_prompt_of(prompt: object) -> object:
    if not (isinstance(prompt, list) and prompt):
        return None
    first = prompt[0]
    if isinstance(first, Mapping) and first.get("role") == "system":
        return first.get("content")
    return None


def _names(value: Any) -> list[str]:
    """The names of one function or class, or of a list or a dict of them."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, Sequence):
        value = [value]
    names = []
    for each in value:
        function = getattr(each, "func", each)  # inside a `partial`
        names.append(getattr(function, "__name__", type(each).__name__))
    return names
