"""Finds out what a model's layers remember of earlier tokens, by watching one go through them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.scans import Scan
from fastgrpo.layers import forward
from fastgrpo.patches.attention import UnsupportedAttention, is_marked_as_plain_attention

# How many states each of transformers' kinds of layer carries: a convolution's, and perhaps a
# recurrence's too.
_STATES = {
    "full_attention": 0,
    "sliding_attention": 0,
    "attention": 0,
    "conv": 1,
    "linear_attention": 2,
    "mamba": 2,
}


class LayerStates(NamedTuple):
    """Tensors with the shapes and dtypes that a cache needs, in the order of the layers."""

    options: list[AttentionOptions]  # what each attention layer asks for
    per_token: list[Tensor]  # each attention layer's key, and then its value
    per_row: list[Tensor]  # the state of each convolution and recurrence
    vocabulary: int


@torch.no_grad()
def observe(model: PreTrainedModel) -> LayerStates:
    options: list[AttentionOptions] = []
    per_token: list[Tensor] = []
    per_row: list[Tensor] = []

    def attention(query: Tensor, key: Tensor, value: Tensor, asked: AttentionOptions) -> Tensor:
        per_token.extend((key[0, :, 0], value[0, :, 0]))
        options.append(asked)
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])

    def recurrence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs, state = scan(inputs, None, True)
        per_row.append(state[0])
        return outputs

    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    # It has no positions. With them, older transformers would get a stand-in for the mask, which a
    # model's own attention cannot read.
    inputs = forward.ModelInput(token, attention=attention, recurrence=recurrence)
    logits = forward.logits(model, inputs)
    return LayerStates(options, per_token, per_row, logits.shape[1])


def has_known_layers(model: PreTrainedModel) -> bool:
    """Whether the model mixes tokens only in ways that we can lay out.

    Packing and the built-in engine need that.
    """
    config = model.config.get_text_config()
    kinds = list(getattr(config, "layer_types", None) or ())
    if set(kinds) - _STATES.keys():
        return False
    expected = sum(_STATES[kind] for kind in kinds)
    if not expected and not is_marked_as_plain_attention(model):
        return False
    try:
        states = observe(model)
    except UnsupportedAttention:
        return False
    if len(states.per_row) != expected or not states.options:
        return False
    # A model that puts its window only in the mask would pass a self-check shorter than the window.
    asks_for_window = any(options.window for options in states.options)
    return asks_for_window or not _has_sliding_window(config, kinds)


def _has_sliding_window(config: PretrainedConfig, kinds: Sequence[str]) -> bool:
    if kinds:
        return "sliding_attention" in kinds
    if not getattr(config, "use_sliding_window", True):
        return False
    return bool(getattr(config, "sliding_window", None))
