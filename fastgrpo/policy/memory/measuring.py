"""Measures what a model keeps for each token, by running a few through it, on `meta` if need be.

`Footprint` has a formula for models like Llama. Hybrids, mixtures and others vary too much for one.
"""

import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import SHORT
from fastgrpo.layers import forward, fusing
from fastgrpo.layers.states import observe
from fastgrpo.patches.architecture import attends, decoder_layers
from fastgrpo.patches.attention import UnsupportedAttention
from fastgrpo.patches.residual import has_fp32_residual
from fastgrpo.policy import packing
from fastgrpo.policy.memory.footprint import Measured

_WITH_A_FORMULA = (
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "smollm3",
)


def has_formula(model: PreTrainedModel) -> bool:
    is_listed = model.config.get_text_config().model_type in _WITH_A_FORMULA
    return not decoder_layers(model) or (is_listed and not has_fp32_residual(model))


def measure(model: PreTrainedModel, *, packed: bool, fused: bool) -> Measured:
    """Call it in eval mode and under the model's autocast."""

    def per_token(*, stores: bool) -> list[int]:
        # What does not grow with the tokens drops out of the difference of two lengths.
        short = _kept(model, SHORT, packed=packed, fused=fused, stores=stores)
        long = _kept(model, 2 * SHORT, packed=packed, fused=fused, stores=stores)
        return [(more - less) // SHORT for less, more in zip(short, long, strict=True)]

    layer_input, *lean = per_token(stores=False)
    _, *stored = per_token(stores=True)
    cache_token = None
    state_row = 0
    if packed:
        with suppress(UnsupportedAttention):
            states = observe(model)
            cache_token = sum(state.nbytes for state in states.per_token)
            state_row = sum(state.nbytes for state in states.per_row)
    attention_layers = compress(lean, attends(model.config.get_text_config()))
    return Measured(
        all_activations=sum(stored),
        block_inputs=sum(lean),
        largest_layer=max(lean),
        largest_attention_layer=max(attention_layers, default=0),
        layer_input=layer_input,
        cache_token=cache_token,
        state_row=state_row,
    )


@dataclass(eq=False)
class _Saved:
    """Stands in the autograd graph for one storage, so it lives as long as that would."""

    size: int
    layer: int


def _kept(
    model: PreTrainedModel, tokens: int, *, packed: bool, fused: bool, stores: bool
) -> list[int]:
    """The bytes of a layer's input, and then those that each layer saves for the backward pass."""
    by_storage: weakref.WeakKeyDictionary[Any, weakref.ref[_Saved]] = weakref.WeakKeyDictionary()
    alive: weakref.WeakSet[_Saved] = weakref.WeakSet()
    inputs: list[int] = []  # the bytes of each layer's input, so far

    def save(tensor: Tensor) -> _Saved:
        storage = tensor.untyped_storage()
        saved = by_storage[storage]() if storage in by_storage else None
        if saved is None:
            saved = _Saved(storage.nbytes(), layer=max(len(inputs) - 1, 0))
            alive.add(saved)
            by_storage[storage] = weakref.ref(saved)
        return saved

    def enter(_: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        hidden_states = args[0] if args else keywords["hidden_states"]
        inputs.append(hidden_states.nbytes)

    sequence = packing.TokenSequence((1,) * tokens, (1,), (True,))
    batch = packing.lay_out([sequence], model.device, packed=packed)
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        if fused:
            stack.enter_context(fusing.swapped(fusing.for_sequences(model, stores=stores)))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, _never_needed))
        for layer in decoder_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        result = forward.hidden_states(model, batch.inputs)
    sizes = [0] * len(inputs)
    for saved in alive:
        sizes[saved.layer] += saved.size
    del result  # It has held the graph until now.
    return [max(inputs), *sizes]


def _never_needed(_: _Saved) -> Tensor:
    raise AssertionError("This graph is only measured.")
