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


def lora_config(
    model: nn.Module, settings: Mapping[str, Any], parts: targets.Parts
) -> peft.LoraConfig:
    base = base_model(model)
    is_transposed = any(isinstance(layer, Conv1D) for layer in base.modules())
    defaults = {"task_type": "CAUSAL_LM", "fan_in_fan_out": is_transposed}
    return peft.LoraConfig(**defaults | dict(settings) | targets.choose(base, settings, parts))


def attach(model: nn.Module, config: peft.LoraConfig) -> peft.PeftModel:
    asked = config.target_modules
    adapted = peft.get_peft_model(model, config)
    if experts_in(model) and not isinstance(asked, str) and all("." in name for name in asked):
        # PEFT has shortened the names. When the adapter is opened, it would take a bare down_proj to mean the experts.
        adapted.active_peft_config.target_modules = asked
    return adapted


def differences(
    model: peft.PeftModel,
    asked: peft.LoraConfig,
    given: Mapping[str, Any],
    *,
    allows_more_layers: bool,
) -> Iterator[str]:
    """How the model's adapter differs from `asked`, which was made from the settings in `given`."""
    config, base = model.active_peft_config, base_model(model)
    for name in dict.fromkeys([*given, *_ALWAYS_COMPARED]):
        own, other = getattr(config, name, None), getattr(asked, name)
        if name.endswith("_pattern") and isinstance(own, dict) and experts_in(base):
            own = {
                key: x for key, x in own.items() if key in other or "gate_up_proj" not in key
            }  # PEFT adds that.
        if name not in _CHOOSE_LAYERS and own != other and (own or other):
            yield f"{name}={own!r}"
    wrappers = {
        name: module for name, module in base.named_modules() if isinstance(module, LoraLayer)
    }
    adapted = {name for name, module in wrappers.items() if not hasattr(module, "parameter_name")}
    layers = {
        name
        for name in {*targets.linear_layers(base), *adapted}
        if check_target_module_exists(asked, name)
    }
    parameters = [set(getattr(each, "target_parameters", None) or ()) for each in (asked, config)]
    if (
        not (layers <= adapted if allows_more_layers else layers == adapted)
        or parameters[0] - parameters[1]
    ):
        yield "other target_modules"


def change_of_base(config: object) -> tuple[object, ...] | None:
    """PiSSA, OLoRA and their kind first move part of each weight into the adapter. This tells such starts apart."""
    start = getattr(config, "init_lora_weights", None)
    if not (
        isinstance(start, str)
        and start.lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
    ):
        return None
    return start, *(
        getattr(config, name) for name in ("r", "lora_alpha", "use_rslora", "target_modules")
    )


def warn_if_base_is_changed(model: nn.Module) -> None:
    if change := change_of_base(getattr(model, "active_peft_config", None)):
        logger.warning(
            "fastgrpo: init_lora_weights=%r has changed the base weights, so the model without its adapter is not the "
            "base model. Load the base model anew to compare with it.",
            change[0],
        )
