"""Chooses the layers that get a LoRA adapter, by their places and their names."""

import logging
import re
from collections.abc import Mapping, Sequence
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
# Attention, or what a hybrid has in its place.
_ATTENTION = re.compile(r"attn|attention|\.(mamba|conv|mixer)\.")
_MLP = re.compile(r"mlp|feed_forward|ffn|expert|moe")
_ROUTER = re.compile(r"(mlp|moe|feed_forward)\.gate$|\.router(\.|$)")


@dataclass(frozen=True)
class Parts:
    """The parts of the model to train. Each is the keyword `finetune_NAME` of `get_peft_model`."""

    vision_layers: bool = False
    language_layers: bool = True
    attention_modules: bool = True
    mlp_modules: bool = True
    experts: bool = False


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """All but the head, named as they were before PEFT wrapped them."""
    left_out = set(model.get_output_embeddings().modules())
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            left_out.add(module.out_proj)
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear | Conv1D)
        if is_linear and ".lora_" not in name and module not in left_out:
            layers[name.removesuffix(".base_layer")] = module
    return layers


def choose(model: PreTrainedModel, settings: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """The fields of `LoraConfig` with which plain PEFT adapts these layers, now and on opening."""
    layers = linear_layers(model)
    asked = settings["target_modules"] or ALL
    tower_prefixes = tuple(f"{tower}." for tower in towers(model))
    if parts.vision_layers and not tower_prefixes:
        logger.warning(
            "fastgrpo: this model has no vision tower, so finetune_vision_layers has no effect."
        )
    wanted = [
        name for name in layers if _is_in(parts, name, tower_prefixes) and not _ROUTER.search(name)
    ]
    names = asked
    if asked == ALL:
        names = sorted({name.rpartition(".")[2] for name in layers})
    narrowing = {name: settings[name] for name in NARROWING if name in settings}
    pattern = peft.LoraConfig(target_modules=names, **narrowing)

    chosen = _expert_parameters(model, settings) if parts.experts else {}
    if asked == ALL:
        chosen |= _exactly([name for name in wanted if _matches(pattern, name)])
    else:
        matched = _matching_modules(model, pattern)
        found = []
        for name in _kept(matched, asked, parts, tower_prefixes):
            # Gemma 4's tower wraps each linear layer in a module of the usual name.
            inner = f"{name}.linear"
            found.append(inner if inner in layers else name)
        if found != matched:
            chosen |= _exactly(found)
        in_language_model = [name for name in wanted if not name.startswith(tower_prefixes)]
        _warn_of_missed_kinds(in_language_model, found, asked)

    has_parameters = chosen.get("target_parameters") or settings.get("target_parameters")
    if chosen.get("target_modules") == [] and not has_parameters:
        raise ValueError(
            "No layer is left for the adapter. Leave out target_modules, or set more of the "
            "finetune_ keywords to True."
        )
    return chosen


def _is_in(parts: Parts, name: str, tower_prefixes: tuple[str, ...]) -> bool:
    """Whether the module `name` belongs to the parts that are trained."""
    if name.startswith(tower_prefixes):
        if not parts.vision_layers or "audio" in name:
            return False
    elif not parts.language_layers:
        return False
    if _ATTENTION.search(name):
        return parts.attention_modules
    if _MLP.search(name):
        return parts.mlp_modules
    return parts.attention_modules and parts.mlp_modules


def _matching_modules(model: PreTrainedModel, pattern: peft.LoraConfig) -> list[str]:
    matched = []
    for name, _ in model.named_modules():
        is_pefts_own = ".lora_" in name or ".base_layer" in name
        if not is_pefts_own and _matches(pattern, name):
            matched.append(name)
    return matched


def _kept(
    matched: list[str], asked: str | Sequence[str], parts: Parts, tower_prefixes: tuple[str, ...]
) -> list[str]:
    """Those of the modules that the user's `target_modules` matched which get an adapter."""
    # A pattern, or a name with a dot in it, says where its layers are. Only a bare name is kept
    # out of the tower.
    is_placed = isinstance(asked, str) or any("." in name for name in asked)
    allows_tower = is_placed and parts == Parts()
    kept = []
    for name in matched:
        if _is_in(parts, name, tower_prefixes) or (
            allows_tower and name.startswith(tower_prefixes)
        ):
            kept.append(name)
    return kept


def _exactly(names: list[str]) -> dict[str, Any]:
    return {"target_modules": names, "layers_to_transform": None, "layers_pattern": None}


def _matches(pattern: peft.LoraConfig, name: str) -> bool:
    return bool(check_target_module_exists(pattern, name))


def _expert_parameters(model: PreTrainedModel, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Empty before transformers 5, where experts are linear layers, and chosen as others are."""
    if not any("expert" in name for name, _ in model.named_modules()):
        raise ValueError(
            "finetune_experts=True needs a mixture of experts, and this model is none. Leave it "
            "out."
        )
    names: set[str] = set()
    for path, experts in experts_in(model).items():
        own_name = path.rpartition(".")[2]
        names.update(f"{own_name}.{projection}" for projection in projection_names(experts))
    if not names:
        return {}
    names.update(settings.get("target_parameters") or ())
    return {"target_parameters": sorted(names)}


def _warn_of_missed_kinds(wanted: list[str], found: list[str], asked: object) -> None:
    def kinds(names: list[str]) -> set[str]:
        return {re.split(r"\.\d+\.", name)[-1] for name in names if re.search(r"\.\d+\.", name)}

    missed = sorted(kinds(wanted) - kinds(found))
    if found and missed:
        logger.warning(
            "fastgrpo: target_modules=%.200r leaves these kinds of layer without an adapter: %s. "
            "A model usually learns faster with one on every layer, which you get by leaving "
            "target_modules out.",
            asked,
            ", ".join(missed),
        )
