"""Runs a transformers model's own forward pass, with the LM head applied only at chosen positions, or not at all.

A hook on the head selects the positions, so this needs no `logits_to_keep` and no knowledge of the model's layout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.patches.attention import MASKS_EVERY_ATTENTION, Attention, UnsupportedAttention, routed_attention


@dataclass(frozen=True)
class ModelInput:
    """Either one packed row with our `attention` function, or right-padded rows for the model's own attention."""

    input_ids: Tensor
    position_ids: Tensor | None = None
    attention: Attention | None = None
    # The positions at which to predict the next token, as indices into the flattened rows. None means all.
    keep: Tensor | None = None

    def kept(self, states: Tensor) -> Tensor:
        states = states.flatten(0, -2)
        return states if self.keep is None else states.index_select(0, self.keep)


def hidden_states(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """The input of the LM head, [kept positions, hidden size]. No logits are computed."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs.kept(args[0]))
        return args[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(capture), routed_attention(model, inputs.attention):
        model(**_keywords(model, inputs))
    (states,) = captured
    return states


def logits(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """The model's own logits, [kept positions, vocabulary]."""
    narrowed = False

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        nonlocal narrowed
        narrowed = True
        return inputs.kept(args[0])[None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow), routed_attention(model, inputs.attention):
        result = model(**_keywords(model, inputs)).logits
    return result[0] if narrowed else inputs.kept(result)


def _keywords(model: PreTrainedModel, inputs: ModelInput) -> dict[str, object]:
    keywords = {} if inputs.position_ids is None else {"position_ids": inputs.position_ids}
    if inputs.attention and keywords and MASKS_EVERY_ATTENTION:
        # Given a 4D mask, transformers does not build one of its own. Our attention never reads this one.
        keywords["attention_mask"] = inputs.input_ids.new_zeros(len(inputs.input_ids), 1, 1, 1, dtype=model.dtype)
    return {"input_ids": inputs.input_ids, "use_cache": False, **keywords}


def is_plain_attention(model: PreTrainedModel) -> bool:
    """Whether the model mixes tokens only through causal attention that we can replace. Packing requires that."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        kinds - {"full_attention", "sliding_attention"}
        or getattr(model, "_is_stateful", False)
        or not getattr(model, "_supports_attention_backend", True)
    ):
        return False

    windows = []

    def observe(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        windows.append(options.window)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    try:
        with torch.no_grad():
            logits(model, ModelInput(torch.ones(1, 2, dtype=torch.long, device=model.device), attention=observe))
    except UnsupportedAttention:
        return False
    # A model that puts its window only in the mask would pass a self-check shorter than the window.
    has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    slides = "sliding_attention" in kinds if kinds else has_window
    return bool(windows) and (any(windows) or not slides)
