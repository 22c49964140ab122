"""Makes a LoRA adapter's config, and says whether an adapter suits the model that is loaded."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from fastgrpo.patches.wrappers import base_model

logger = logging.getLogger(__name__)

_ALL = "all-linear"
_CHOOSE_LAYERS = ("target_modules", "layers_to_transform", "layers_pattern", "exclude_modules")
_ALWAYS_COMPARED = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")


def lora_config(model: nn.Module, settings: Mapping[str, Any]) -> peft.LoraConfig:
    layers = _linear_layers(model)
    defaults = {"task_type": "CAUSAL_LM", "fan_in_fan_out": any(isinstance(x, Conv1D) for x in layers.values())}
    targets = settings["target_modules"] or _ALL
    if targets == _ALL and settings.get("layers_to_transform") is not None:  # PEFT then needs a list.
        targets = sorted({name.rpartition(".")[2] for name in layers})
    return peft.LoraConfig(**defaults | dict(settings) | {"target_modules": targets})


def differences(model: peft.PeftModel, asked: peft.LoraConfig, given: Mapping[str, Any]) -> Iterator[str]:
    """How the model's adapter differs from `asked`, which was made from the settings in `given`."""
    for name in dict.fromkeys([*given, *_ALWAYS_COMPARED]):
        own, other = getattr(model.active_peft_config, name, None), getattr(asked, name)
        if name not in _CHOOSE_LAYERS and own != other and (own or other):
            yield f"{name}={own!r}"
    adapted = {name for name, module in base_model(model).named_modules() if isinstance(module, LoraLayer)}
    layers = _linear_layers(model).keys()
    if asked.target_modules != _ALL:
        layers = {name for name in {*layers, *adapted} if check_target_module_exists(asked, name)}  # type: ignore[assignment]
    if adapted != layers:
        yield "other target_modules"


def change_of_base(config: object) -> tuple[object, ...] | None:
    """PiSSA, OLoRA and their kind first move part of each weight into the adapter. This tells such starts apart."""
    start = getattr(config, "init_lora_weights", None)
    if not (isinstance(start, str) and start.lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))):
        return None
    return start, *(getattr(config, name) for name in ("r", "lora_alpha", "use_rslora", "target_modules"))


def warn_if_base_is_changed(model: nn.Module) -> None:
    if change := change_of_base(getattr(model, "active_peft_config", None)):
        logger.warning(
            "fastgrpo: init_lora_weights=%r has changed the base weights, so the model without its adapter is not the "
            "base model. Load the base model anew to compare with it.", change[0],
        )  # fmt: skip


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """All but the head, named as they were before PEFT wrapped them."""
    base = base_model(model)
    head = set(base.get_output_embeddings().modules())
    return {
        name.removesuffix(".base_layer"): module
        for name, module in base.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name and module not in head
    }
