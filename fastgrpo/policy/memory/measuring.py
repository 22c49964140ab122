"""Measures what a model keeps for each token, by running a few through it. That works on `meta` too.

`Footprint` has a formula for models like Llama. Hybrids, mixtures and the rest differ too much for one.
"""

import weakref
from contextlib import ExitStack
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
    """Call it in eval mode and under the model's autocast. Two lengths are run, so that what is constant drops out."""

    def per_token(*, stores: bool) -> list[int]:
        short, long = (_kept(model, count * SHORT, packed, fused, stores) for count in (1, 2))
        return [(more - less) // SHORT for less, more in zip(short, long, strict=True)]

    (inputs, *lean), (_, *stored) = per_token(stores=False), per_token(stores=True)
    try:
        states = observe(model) if packed else None
    except UnsupportedAttention:
        states = None
    return Measured(
        all_activations=sum(stored),
        block_inputs=sum(lean),
        largest_layer=max(lean),
        largest_attention_layer=max(
            compress(lean, attends(model.config.get_text_config())), default=0
        ),
        layer_input=inputs,
        cache_token=states and sum(x.nbytes for x in states.per_token),
        state_row=sum(x.nbytes for x in states.per_row) if states else 0,
    )


@dataclass(eq=False)
class _Saved:
    """Stands in the autograd graph for one storage, so it lives as long as that would."""

    size: int
    layer: int


def _kept(
    model: PreTrainedModel, tokens: int, packed: bool, fused: bool, stores: bool
) -> list[int]:
    """The bytes of a layer's input, and those that are saved for the backward pass from each layer to the next."""
    by_storage: weakref.WeakKeyDictionary[Any, weakref.ref[_Saved]] = weakref.WeakKeyDictionary()
    alive: weakref.WeakSet[_Saved] = weakref.WeakSet()
    inputs: list[int] = []

    def save(tensor: Tensor) -> _Saved:
        storage = tensor.untyped_storage()
        if (saved := by_storage[storage]() if storage in by_storage else None) is None:
            alive.add(saved := _Saved(storage.nbytes(), max(len(inputs) - 1, 0)))
            by_storage[storage] = weakref.ref(saved)
        return saved

    def enter(_: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs.append((args[0] if args else keywords["hidden_states"]).nbytes)

    sequence = packing.TokenSequence((1,) * tokens, (1,), (True,))
    batch = (packing.pack if packed else packing.pad)([sequence], model.device)
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        stack.enter_context(
            fusing.swapped(fusing.for_sequences(model, stores=stores) if fused else {})
        )
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, _never_needed))
        for layer in decoder_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        result = forward.hidden_states(model, batch.inputs)
    sizes = [
        sum(saved.size for saved in alive if saved.layer == layer) for layer in range(len(inputs))
    ]
    del result  # It has held the graph until now.
    return [max(inputs), *sizes]


def _never_needed(_: _Saved) -> Tensor:
    raise AssertionError("This graph is only measured.")
