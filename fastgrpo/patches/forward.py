"""Runs a transformers model's own forward pass, with its head applied at chosen places or not at all.

A hook on the output embeddings does it, so it needs no `logits_to_keep` and no knowledge of the model's inner layout.
"""

import importlib.util
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.patches.attention import Attention, routed_attention

# Older transformers builds a mask over the whole row for an attention function that it does not know.
_MASKS_EVERY_ATTENTION = importlib.util.find_spec("transformers.masking_utils") is None


@dataclass(frozen=True)
class ModelInput:
    """A packed row with its `attention`, or right-padded rows for the model's own."""

    input_ids: Tensor
    position_ids: Tensor | None = None
    attention: Attention | None = None
    # The places whose next token is wanted, counted through the flattened rows. None means all.
    keep: Tensor | None = None

    def kept(self, states: Tensor) -> Tensor:
        states = states.flatten(0, -2)
        return states if self.keep is None else states.index_select(0, self.keep)


def hidden_states(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """What the head would be given, [kept places, hidden size]. No logit is computed."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs.kept(args[0]))
        return args[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        _call(model, inputs)
    (states,) = captured
    return states


def logits(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """The model's own logits, [kept places, vocabulary]."""
    narrowed = False

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        nonlocal narrowed
        narrowed = True
        return inputs.kept(args[0])[None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        result = _call(model, inputs)
    return result[0] if narrowed else inputs.kept(result)


def _call(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    keywords = {} if inputs.position_ids is None else {"position_ids": inputs.position_ids}
    if inputs.attention and keywords and _MASKS_EVERY_ATTENTION:
        # A mask that is ready made is handed on as it is, and our attention never reads it.
        keywords["attention_mask"] = inputs.input_ids.new_zeros(len(inputs.input_ids), 1, 1, 1, dtype=model.dtype)
    with routed_attention(model, inputs.attention):
        return model(input_ids=inputs.input_ids, use_cache=False, **keywords).logits
