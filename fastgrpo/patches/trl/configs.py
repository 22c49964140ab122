"""Makes TRL's configs take the arguments of Unsloth's notebooks, on any device and any release."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.utils import is_torch_bf16_gpu_available

from fastgrpo.patches import launch
from fastgrpo.patches.trainer import (
    has_no_accelerator,
    keep_tokens_out_of_pickles,
    rebuilt_arguments,
    warmup_steps,
)
from fastgrpo.patches.trl import modules
from fastgrpo.patches.trl.construction import field_names

logger = logging.getLogger(__name__)

_GIVEN = "_fastgrpo_given"
_KEPT = (_GIVEN, "vllm_sampling_params", "max_prompt_length")


def build_grpo(
    config: Any, keywords: dict[str, Any], construct: Callable[..., None], overrides: dict[str, Any]
) -> None:
    """`overrides` are the sampling settings that the user gave in `vllm_sampling_params`."""
    for name, own_name in (("temperature", "temperature"), ("max_tokens", "max_completion_length")):
        if name in overrides:
            keywords[own_name] = overrides.pop(name)
    keywords = {name: value for name, value in keywords.items() if not _is_unsloths(name)}
    kept = {"vllm_sampling_params": overrides}
    if "max_prompt_length" not in field_names(config):
        kept["max_prompt_length"] = keywords.pop("max_prompt_length", None)
    _build(config, keywords | _whole_groups(config, keywords), construct)
    vars(config).update(kept)


def _is_unsloths(name: str) -> bool:
    """Unsloth adds these to TRL's config to size its chunks of work. Ours follow free memory."""
    return name.startswith("unsloth_") or name == "max_seq_length"


def build_sft(config: Any, keywords: dict[str, Any], construct: Callable[..., None]) -> None:
    _build(config, sft_spelling(config, keywords), construct)


def sft_spelling(config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """TRL renamed `max_seq_length` to `max_length`."""
    other_names = {"max_length": "max_seq_length", "max_seq_length": "max_length"}
    respelled = {}
    for name, value in keywords.items():
        if name not in field_names(config):
            name = other_names.get(name, name)
        respelled[name] = value
    return respelled


def changed(config: Any, changes: dict[str, Any]) -> Any:
    """A copy of `config` with `changes`, or `config` itself if nothing changes.

    Fields that this release lacks are skipped.
    """
    changes = {name: value for name, value in changes.items() if name in field_names(config)}
    if all(getattr(config, name) == value for name, value in changes.items()):
        return config
    if hasattr(config, "generation_batch_size"):
        # TRL derives it, and refuses it beside steps_per_generation.
        changes["generation_batch_size"] = None
    copy = rebuilt_arguments(config, **changes)
    for name, value in vars(config).items():
        if name in _KEPT or name not in vars(copy):
            vars(copy)[name] = value
    return copy


def generation_kwargs(config: Any) -> dict[str, Any]:
    """The field of that name, which early releases lack."""
    return getattr(config, "generation_kwargs", None) or {}


def was_given(config: Any, name: str) -> bool:
    """Whether the user set this field."""
    given = getattr(config, _GIVEN, None)
    if given is not None:
        return name in given
    # The config was made before the patch, so all that we can see is a changed value.
    for field in dataclasses.fields(config):
        if field.name == name:
            return field.default != getattr(config, name)
    return False


def _build(config: Any, keywords: dict[str, Any], construct: Callable[..., None]) -> None:
    given = [name for name, value in keywords.items() if value is not None]
    keywords.setdefault("output_dir", "trainer_output")  # Older transformers has no default.
    if "warmup_ratio" not in field_names(config) and "warmup_ratio" in keywords:
        ratio = keywords.pop("warmup_ratio")
        keywords["warmup_steps"] = warmup_steps(keywords.get("warmup_steps", 0), ratio)
    keywords = keywords | _supported_precision(config, keywords)
    launch.prepare(on_cpu=bool(keywords.get("use_cpu")))
    construct(**keywords)
    setattr(config, _GIVEN, given)
    keep_tokens_out_of_pickles(config)


def _supported_precision(config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Choose a precision that the device has.

    TRL defaults to bf16, and transformers raises an error if the device lacks it.
    """
    if keywords.get("use_cpu") or has_no_accelerator():
        return {"use_cpu": True, "bf16": bool(keywords.get("bf16")), "dataloader_pin_memory": False}
    wants_bf16 = keywords.get("bf16", type(config).bf16) is not False
    if wants_bf16 and torch.cuda.is_available() and not is_torch_bf16_gpu_available():
        return {"bf16": False, "fp16": True}
    return {}


def _whole_groups(config: Any, keywords: dict[str, Any]) -> dict[str, int]:
    """The changes that make the batch a multiple of `num_generations`.

    Notebooks ask for a batch of 1 with 8 generations, which TRL refuses.
    """
    if modules.is_first_release():  # In TRL 0.14, the batch size counts prompts, not completions.
        return {}

    def setting(name: str) -> Any:
        return keywords.get(name, getattr(type(config), name))

    batch = setting("per_device_train_batch_size")
    accumulation = setting("gradient_accumulation_steps")
    group = setting("num_generations")
    # Early releases sample for each micro-batch, and so need whole groups in each.
    sampled = batch
    if "steps_per_generation" in field_names(config):
        sampled = batch * accumulation
    if keywords.get("generation_batch_size") or keywords.get("steps_per_generation"):
        return {}
    if not group or group < 2 or sampled * launch.world_size() % group == 0:
        return {}
    groups = math.ceil(batch * accumulation / group)
    logger.warning(
        "fastgrpo: TRL needs a batch that is a multiple of num_generations=%d, so "
        "per_device_train_batch_size=%d and gradient_accumulation_steps=%d "
        "are changed to %d and %d.",
        group,
        batch,
        accumulation,
        group,
        groups,
    )
    return {"per_device_train_batch_size": group, "gradient_accumulation_steps": groups}
