"""Describes a model's language model, which is all that vLLM is given.

A vision tower stays with the trainer.
"""

import copy
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PretrainedConfig, PreTrainedModel

from fastgrpo.patches.architecture import has_towers, language_model, towers
from fastgrpo.patches.wrappers import adaptable_layers, base_parameters

Value = TypeVar("Value")

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# These have no class of their own for text. Their positions have three axes, which for text are all
# the same.
_TEXT_TWINS = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def config(model: PreTrainedModel) -> PretrainedConfig:
    """A copy of the model's config, as if the model had been saved without its towers."""
    text = copy.deepcopy(model.config.get_text_config())
    rope = getattr(text, "rope_parameters", None) or {}
    beta = rope.get("llama_4_scaling_beta")
    if beta:
        # Ministral 3 scales its queries in long contexts. vLLM reads that only in Mistral's format.
        text.llama_4_scaling = {"beta": beta, _ORIGINAL_CONTEXT: rope[_ORIGINAL_CONTEXT]}
    if not has_towers(model.config):
        text.architectures = [type(model).__name__]
        return text
    if text.model_type in _TEXT_TWINS:
        text = _text_twin(text)
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__]
    head = model.get_output_embeddings()
    text.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    if hasattr(model.config, "quantization_config"):
        text.quantization_config = copy.deepcopy(model.config.quantization_config)
    return text


def _text_twin(text: PretrainedConfig) -> PretrainedConfig:
    """The same settings in the config of the matching text model, without those for M-RoPE."""
    settings = {name: value for name, value in text.to_dict().items() if name != "model_type"}
    for name in settings.keys() & {"rope_parameters", "rope_scaling"}:
        rope = settings[name] or {}
        plain_rope = {key: value for key, value in rope.items() if "mrope" not in key}
        settings[name] = plain_rope or None
    return AutoConfig.for_model(_TEXT_TWINS[text.model_type], **settings)


def without_towers(model: PreTrainedModel, named: Mapping[str, Value]) -> dict[str, Value]:
    beside = tuple(f"{name}." for name in towers(model))
    return {name: value for name, value in named.items() if not name.startswith(beside)}


def renamed(model: PreTrainedModel, named: Mapping[str, Value]) -> dict[str, Value]:
    """The entries for the language model and its head, named as they are in a text model."""
    if not has_towers(model.config):
        return dict(named)
    paths = {module: name for name, module in model.named_modules()}
    path = paths[language_model(model)]
    return {
        name.replace(f"{path}.", "model.", 1): value
        for name, value in without_towers(model, named).items()
    }


def layers(model: PreTrainedModel) -> dict[str, nn.Linear]:
    return renamed(model, adaptable_layers(model))


def lora_targets(model: PreTrainedModel) -> tuple[str, ...]:
    return tuple(sorted({name.rpartition(".")[2] for name in layers(model)}))


def tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The base weights, and the buffers that a checkpoint holds, such as Gemma 4's layer scales."""
    buffers = {}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                buffers[f"{path}.{name}"] = buffer
    return renamed(model, {**base_parameters(model), **buffers})
