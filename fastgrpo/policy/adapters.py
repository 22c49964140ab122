"""Makes a LoRA adapter's config, and says whether an adapter suits the model that is loaded."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from fastgrpo.layers.experts import experts_in
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import targets

logger = logging.getLogger(__name__)

_CHOOSE_LAYERS = ("target_modules", "target_parameters", *targets.NARROWING)
_ALWAYS_COMPARED = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def lora_config(
    model: nn.Module, settings: Mapping[str, Any], parts: targets.Parts
) -> peft.LoraConfig:
    base = base_model(model)
    is_transposed = any(isinstance(layer, Conv1D) for layer in base.modules())
    defaults = {"task_type": "CAUSAL_LM", "fan_in_fan_out": is_transposed}
    keywords = {**defaults, **settings, **targets.choose(base, settings, parts)}
    return peft.LoraConfig(**keywords)


def attach(model: nn.Module, config: peft.LoraConfig) -> peft.PeftModel:
    asked = config.target_modules
    adapted = peft.get_peft_model(model, config)
    if experts_in(model) and not isinstance(asked, str) and all("." in name for name in asked):
        # PEFT has shortened the names. When the adapter is opened, it would take a bare down_proj
        # to mean the experts.
        adapted.active_peft_config.target_modules = asked
    return adapted


def check_is_the_same(
    model: nn.Module, asked: peft.LoraConfig, given: Mapping[str, Any], *, allows_more_layers: bool
) -> None:
    """Raise unless the model's adapter is `asked`, which was made from the settings in `given`."""
    which = ""
    if isinstance(model, peft.PeftModel):
        differences = list(_other_settings(model, asked, given))
        if not _has_layers(model, asked, allows_more=allows_more_layers):
            differences.append("other target_modules")
        if not differences:
            return
        which = f", with {' and '.join(differences)}"
    raise ValueError(
        f"This model already has an adapter{which}. Train that one, or load the base model again "
        "for a new one."
    )


def _other_settings(
    model: peft.PeftModel, asked: peft.LoraConfig, given: Mapping[str, Any]
) -> Iterator[str]:
    for name in dict.fromkeys([*given, *_ALWAYS_COMPARED]):
        own = getattr(model.active_peft_config, name, None)
        other = getattr(asked, name)
        if name.endswith("_pattern") and isinstance(own, dict) and experts_in(base_model(model)):
            # PEFT adds an entry of its own for the experts' gate_up_proj.
            own = {key: own[key] for key in own if key in other or "gate_up_proj" not in key}
        if name not in _CHOOSE_LAYERS and own != other and (own or other):
            yield f"{name}={own!r}"


def _has_layers(model: peft.PeftModel, asked: peft.LoraConfig, *, allows_more: bool) -> bool:
    """Whether the model's adapter is on the layers and parameters that `asked` would choose."""
    base = base_model(model)
    adapted = set()
    for name, module in base.named_modules():
        if isinstance(module, LoraLayer) and not hasattr(module, "parameter_name"):
            adapted.add(name)
    candidates = {*targets.linear_layers(base), *adapted}
    layers = {name for name in candidates if check_target_module_exists(asked, name)}
    if not _target_parameters(asked) <= _target_parameters(model.active_peft_config):
        return False
    if allows_more:
        return layers <= adapted
    return layers == adapted


def _target_parameters(config: peft.PeftConfig) -> set[str]:
    return set(getattr(config, "target_parameters", None) or ())


def change_of_base(config: object) -> tuple[object, ...] | None:
    """What decides how an adapter's start changes the base weights, or None if it does not.

    PiSSA, OLoRA and their kind begin by moving part of each weight into the adapter.
    """
    start = getattr(config, "init_lora_weights", None)
    if not isinstance(start, str) or not start.lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
        return None
    names = ("r", "lora_alpha", "use_rslora", "target_modules")
    settings = [getattr(config, name) for name in names]
    return (start, *settings)


def warn_if_base_is_changed(model: nn.Module) -> None:
    change = change_of_base(getattr(model, "active_peft_config", None))
    if change:
        logger.warning(
            "fastgrpo: init_lora_weights=%r has changed the base weights, so the model without "
            "its adapter is not the base model. Load the base model anew to compare with it.",
            change[0],
        )
