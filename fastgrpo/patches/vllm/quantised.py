"""Tells vLLM which layers of a 4-bit model are not quantised.

vLLM fuses some layers, and looks the fused layer's name up in a skip list that was written for the
parts. It also matches names by other rules than transformers does. So it gets a list made from the
model as it was loaded.
"""

from transformers import PretrainedConfig, PreTrainedModel

from fastgrpo.patches.vllm import text_model

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def obstacle(model: PreTrainedModel) -> str | None:
    """Why vLLM cannot lay out this model's weights, or None."""
    if hasattr(model.get_output_embeddings().weight, "quant_state"):
        return (
            "it has no 4-bit output layer. "
            "Quantise the model with 'lm_head' in llm_int8_skip_modules"
        )
    is_quantised = _quantised_layers(model)
    for parts in _parts_by_layer(model).values():
        skipped = [part for part in parts if not is_quantised[part]]
        if 0 < len(skipped) < len(parts):
            names = ", ".join(part.rpartition(".")[2] for part in parts)
            return (
                f"it fuses {names} into one layer, which must be quantised as a whole, and "
                f"{skipped[0]} is not quantised. Quantise the model with all of those layers in "
                "llm_int8_skip_modules, or with none"
            )
    return None


def list_skipped_layers(model: PreTrainedModel, config: PretrainedConfig) -> None:
    """Writes the skip list into `config`, which is vLLM's copy."""
    is_quantised = _quantised_layers(model)
    for layer, parts in _parts_by_layer(model).items():
        is_quantised[layer] = is_quantised[parts[0]]
    skipped = {name for name in is_quantised if not is_quantised[name]}
    # The oldest releases know a layer only by the last part of its name.
    everywhere = _last_parts(skipped) - _last_parts(is_quantised.keys() - skipped)
    skip_list = sorted({"lm_head", *skipped, *everywhere})
    settings = config.quantization_config
    if not isinstance(settings, dict):
        settings = settings.to_dict()
    config.quantization_config = settings | {"llm_int8_skip_modules": skip_list}


def _quantised_layers(model: PreTrainedModel) -> dict[str, bool]:
    return {
        name: hasattr(layer.weight, "quant_state")
        for name, layer in text_model.layers(model).items()
    }


def _parts_by_layer(model: PreTrainedModel) -> dict[str, list[str]]:
    """For each of vLLM's linear layers, the names of transformers' layers that it is made of."""
    fused_name: dict[str, str] = {}
    for fused, parts in _FUSED.items():
        fused_name |= dict.fromkeys(parts, fused)
    layers: dict[str, list[str]] = {}
    for name in text_model.layers(model):
        parent, _, part = name.rpartition(".")
        layers.setdefault(f"{parent}.{fused_name.get(part, part)}", []).append(name)
    return layers


def _last_parts(names: set[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
