"""Estimates a model's memory use in bytes from its config, or from what `measuring` has found.

Tests check that it is within 15% of a real step.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from transformers import PretrainedConfig

from fastgrpo.kernels.lora import SLICE_ELEMENTS
from fastgrpo.kernels.tiling import SCRATCH_BYTES
from fastgrpo.kernels.transform import TILE_WIDTH
from fastgrpo.layers.activations import Keep
from fastgrpo.patches.architecture import attends, head_size, layer_configs, logit_transform

_FP32_BYTES = 4


class Measured(NamedTuple):
    """Bytes for each token, and for each row's recurrent states."""

    all_activations: int
    block_inputs: int
    largest_layer: int  # with only its blocks' inputs kept
    largest_attention_layer: int
    layer_input: int
    cache_token: int | None
    state_row: int


@dataclass(frozen=True)
class Footprint:
    """Sizes are cached: a step's plan asks for them hundreds of times, and a config is slow."""

    config: PretrainedConfig
    dtype: torch.dtype
    lean_layers: bool = True  # whether our LoRA layers run, which keep only their inputs
    fused_head: bool = True
    uses_triton: bool = True  # The kernels' torch fallbacks allocate extra intermediates.
    measured: Measured | None = None

    @cached_property
    def cache_token(self) -> int:
        if self.measured and self.measured.cache_token:
            return self.measured.cache_token
        return 2 * self._attention_layers * self._key_width * self.dtype.itemsize

    @property
    def state_row(self) -> int:
        return self._sizes.state_row

    @cached_property
    def host_token(self) -> int:
        """The bytes per token that offloading keeps in CPU memory."""
        return self._text.num_hidden_layers * self._sizes.layer_input

    def update(self, tokens: int, keep: Keep, repeated: int = 0, scored: int | None = None) -> int:
        """The peak of one forward and backward pass, above the weights.

        `repeated` counts prompt tokens whose keys attention gathers again. Omit it if `tokens` came
        from `token_cost`. `scored` counts the tokens that go through the head, by default all.
        """
        if scored is None:
            scored = tokens
        # The keys and values that one layer gathers again. Their gradient takes as much.
        gathered = repeated * 2 * self._query_width * self.dtype.itemsize
        stored = tokens * self._kept_token(keep)
        if not keep.recomputes:
            stored += self._attention_layers * gathered
        at_the_head = self._head_peak(tokens, scored)
        return stored + max(at_the_head, self._layer_peak(tokens, keep, gathered))

    def _kept_token(self, keep: Keep) -> int:
        """The bytes per token that stay on the device from the forward pass to the backward."""
        if keep is Keep.ALL:
            return self._sizes.all_activations
        if keep is Keep.BLOCK_INPUTS:
            return self._sizes.block_inputs
        if keep is Keep.INPUT:
            return self.host_token
        return self._sizes.layer_input

    def _head_peak(self, tokens: int, scored: int) -> int:
        config = self._text
        if not self.fused_head:
            return scored * 4 * config.vocab_size * _FP32_BYTES
        tiles = 2
        if not self.uses_triton and self._is_capped:
            tiles = 4
        tile_bytes = tiles * min(TILE_WIDTH, config.vocab_size) * _FP32_BYTES
        scratch = min(scored * tile_bytes, SCRATCH_BYTES)
        state = self._sizes.layer_input
        return tokens * state + scored * (state + _FP32_BYTES * config.hidden_size) + scratch

    def _layer_peak(self, tokens: int, keep: Keep, gathered: int) -> int:
        """The most that the backward pass needs inside one layer, beside what was stored."""
        sizes = self._sizes
        size = self.dtype.itemsize
        # By the time that the gathered keys get their gradient, a mixture's experts and a plain MLP
        # have freed what they had stored.
        if self._is_mixture:
            freed = gathered
        elif self.lean_layers:
            freed = 0
        else:
            freed = 4 * tokens * self._inner_width * size

        at_the_mlp = self._mlp_peak(tokens, keep)
        at_attention = max(at_the_mlp, tokens * 3 * self._query_width * size)
        at_attention += tokens * 2 * sizes.layer_input + max(gathered - freed, 0)
        if keep.recomputes:
            at_the_mlp += tokens * sizes.largest_layer
            at_attention += tokens * sizes.largest_attention_layer + gathered
        return max(at_the_mlp, at_attention)

    def _mlp_peak(self, tokens: int, keep: Keep) -> int:
        size = self.dtype.itemsize
        if not self.lean_layers:
            # A plain MLP frees what it has stored as its gradients come.
            return tokens * self._inner_width * size
        at_once = tokens * self._lean_width
        if keep is not Keep.ALL:
            at_once = min(at_once, SLICE_ELEMENTS)
        element_bytes = 3 * size
        if not self.uses_triton:
            element_bytes += 2 * _FP32_BYTES
        return at_once * element_bytes

    def most_tokens(self, room: int, keep: Keep) -> int:
        """The most tokens whose forward and backward pass fits in `room` bytes."""
        return bisect_right(range(1, 2**24), room, key=lambda tokens: self.update(tokens, keep))

    @cached_property
    def _sizes(self) -> Measured:
        if self.measured:
            return self.measured
        layers = self._text.num_hidden_layers
        layer = self._layer_token
        size = self.dtype.itemsize
        inner = 2 * self._inner_width * size if self.lean_layers else 0
        return Measured(
            all_activations=layers * (layer + inner),
            block_inputs=layers * layer,
            largest_layer=layer,
            largest_attention_layer=layer,
            layer_input=self._text.hidden_size * size,
            cache_token=None,
            state_row=0,
        )

    @cached_property
    def _is_mixture(self) -> bool:
        return bool(getattr(self._text, "num_experts_per_tok", None))

    @cached_property
    def _attention_layers(self) -> int:
        return max(1, sum(attends(self._text)))

    @cached_property
    def _layer_token(self) -> int:
        """A layer's bytes for each token.

        They are the inputs of two norms and two blocks, and attention's inputs and result twice.
        """
        config = self._text
        values = 4 * config.hidden_size + 5 * self._query_width
        if config.model_type.startswith(("qwen3", "gemma3", "olmo2")):  # They norm Q and K.
            values += self._query_width + self._key_width
        if config.model_type.startswith(("gemma2", "gemma3")):  # They norm each block's result.
            values += 2 * config.hidden_size
        if not self.lean_layers:
            values += 7 * config.hidden_size + 4 * self._inner_width
        return values * self.dtype.itemsize

    @cached_property
    def _is_capped(self) -> bool:
        return logit_transform(self.config)[1] is not None

    @cached_property
    def _text(self) -> PretrainedConfig:
        return self.config.get_text_config()

    @cached_property
    def _query_width(self) -> int:
        return self._text.num_attention_heads * head_size(self._text)

    @cached_property
    def _key_width(self) -> int:
        first_layer = layer_configs(self._text)[0]
        heads = getattr(first_layer, "num_key_value_heads", None) or self._text.num_attention_heads
        return heads * head_size(self._text)

    @cached_property
    def _lean_width(self) -> int:
        """In a mixture, only a shared expert runs as a fused MLP."""
        return getattr(self._text, "shared_expert_intermediate_size", None) or self._inner_width

    @cached_property
    def _inner_width(self) -> int:
        config = self._text
        experts = getattr(config, "num_experts_per_tok", None) or 1
        width = (
            getattr(config, "moe_intermediate_size", None)
            or getattr(config, "intermediate_size", None)
            or 4 * config.hidden_size
        )
        return experts * width
