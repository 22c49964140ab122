"""Chooses the layers that get a LoRA adapter. A layer's part of the model is told by its place and by its name."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fastgrpo.layers.experts import experts_in
from fastgrpo.patches.architecture import towers
from fastgrpo.patches.experts import projection_names

logger = logging.getLogger(__name__)

ALL = "all-linear"
NARROWING = ("layers_to_transform", "layers_pattern", "exclude_modules")
_ATTENTION = re.compile(
    r"attn|attention|\.(mamba|conv|mixer)\."
)  # or what a hybrid has in its place
_MLP = re.compile(r"mlp|feed_forward|ffn|expert|moe")
_ROUTER = re.compile(r"(mlp|moe|feed_forward)\.gate$|\.router(\.|$)")


@dataclass(frozen=True)
class Parts:
    """The parts of the model to train. Each field is the keyword `finetune_NAME` of `get_peft_model`."""

    vision_layers: bool = False
    language_layers: bool = True
    attention_modules: bool = True
    mlp_modules: bool = True
    experts: bool = False


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """All but the head, named as they were before PEFT wrapped them."""
    left_out = set(model.get_output_embeddings().modules())
    left_out |= {
        module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)
    }
    return {
        name.removesuffix(".base_layer"): module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and ".lora_" not in name
        and module not in left_out
    }


def choose(model: PreTrainedModel, settings: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """The fields of `LoraConfig` that make plain PEFT adapt the same layers, now and when the adapter is opened."""
    layers, asked, beside = (
        linear_layers(model),
        settings["target_modules"] or ALL,
        tuple(f"{x}." for x in towers(model)),
    )
    if parts.vision_layers and not beside:
        logger.warning(
            "fastgrpo: this model has no vision tower, so finetune_vision_layers has no effect."
        )

    def is_wanted(name: str) -> bool:
        if not (
            parts.vision_layers and "audio" not in name
            if name.startswith(beside)
            else parts.language_layers
        ):
            return False
        if _ATTENTION.search(name):
            return parts.attention_modules
        return parts.mlp_modules and (parts.attention_modules or bool(_MLP.search(name)))

    wanted = [name for name in layers if is_wanted(name) and not _ROUTER.search(name)]
    names = sorted({name.rpartition(".")[2] for name in layers}) if asked == ALL else asked
    pattern = peft.LoraConfig(
        target_modules=names, **{name: settings[name] for name in NARROWING if name in settings}
    )
    chosen = _expert_parameters(model, settings) if parts.experts else {}
    if asked == ALL:
        found = [name for name in wanted if _matches(pattern, name)]
        chosen |= {"target_modules": found, "layers_to_transform": None, "layers_pattern": None}
    else:
        modules = [
            name
            for name, _ in model.named_modules()
            if ".lora_" not in name and ".base_layer" not in name
        ]
        matched = [name for name in modules if _matches(pattern, name)]
        # A pattern, or a name with a dot in it, says where its layers are. Only a bare name is kept out of the tower.
        is_placed = isinstance(asked, str) or any("." in name for name in asked)
        kept = [
            x
            for x in matched
            if is_wanted(x) or (is_placed and x.startswith(beside) and parts == Parts())
        ]
        # Gemma 4's tower wraps each linear layer in a module of the usual name.
        inner = {name: f"{name}.linear" for name in kept if f"{name}.linear" in layers}
        found = [inner.get(name, name) for name in kept]
        if found != matched:
            chosen |= {"target_modules": found, "layers_to_transform": None, "layers_pattern": None}
        _warn_of_missed_kinds(
            [name for name in wanted if not name.startswith(beside)], found, asked
        )
    if chosen.get("target_modules") == [] and not (
        chosen.get("target_parameters") or settings.get("target_parameters")
    ):
        raise ValueError(
            "No layer is left for the adapter. Leave out target_modules, or set more of the "
            "finetune_ keywords to True."
        )
    return chosen


def _matches(pattern: peft.LoraConfig, name: str) -> bool:
    return bool(check_target_module_exists(pattern, name))


def _expert_parameters(model: PreTrainedModel, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Before transformers 5, each expert is made of linear layers, which are chosen as any others are."""
    if not any("expert" in name for name, _ in model.named_modules()):
        raise ValueError(
            "finetune_experts=True needs a mixture of experts, and this model is none. Leave it "
            "out."
        )
    names = {
        f"{x.rpartition('.')[2]}.{own}"
        for x, module in experts_in(model).items()
        for own in projection_names(module)
    }
    return (
        {"target_parameters": sorted({*names, *(settings.get("target_parameters") or ())})}
        if names
        else {}
    )


def _warn_of_missed_kinds(wanted: list[str], found: list[str], asked: object) -> None:
    def kinds(names: list[str]) -> set[str]:
        return {re.split(r"\.\d+\.", name)[-1] for name in names if re.search(r"\.\d+\.", name)}

    if found and (missed := sorted(kinds(wanted) - kinds(found))):
        logger.warning(
            "fastgrpo: target_modules=%.200r leaves these kinds of layer without an adapter: %s. "
            "A model usually learns faster with one on every layer, which you get by leaving "
            "target_modules out.",
            asked,
            ", ".join(missed),
        )
