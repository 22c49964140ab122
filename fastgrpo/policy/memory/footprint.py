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
    """Sizes are cached, since each step's plan asks for them hundreds of times, and a config is slow to read."""

    config: PretrainedConfig
    dtype: torch.dtype
    lean_layers: bool = True  # whether our LoRA layers run, which keep only their inputs
    fused_head: bool = True
    uses_triton: bool = True  # The kernels' torch fallbacks allocate extra intermediates.
    measured: Measured | None = None

    @cached_property
    def cache_token(self) -> int:
        by_formula = 2 * self._attention_layers * self._key_width * self.dtype.itemsize
        return (self.measured and self.measured.cache_token) or by_formula

    @property
    def state_row(self) -> int:
        return self._sizes.state_row

    @cached_property
    def host_token(self) -> int:
        """The bytes per token that offloading keeps in CPU memory."""
        return self._text.num_hidden_layers * self._sizes.layer_input

    def update(self, tokens: int, keep: Keep, repeated: int = 0, scored: int | None = None) -> int:
        """The peak of one forward and backward pass, above the weights.

        `repeated` counts prompt tokens whose keys attention gathers again. Omit it if `tokens` came from `token_cost`.
        `scored` counts the tokens that go through the head, which by default is all.
        """
        config, size = self._text, self.dtype.itemsize
        sizes, state = self._sizes, self._sizes.layer_input
        kept = {
            Keep.ALL: sizes.all_activations,
            Keep.BLOCK_INPUTS: sizes.block_inputs,
            Keep.INPUT: self.host_token,
            Keep.INPUT_ON_HOST: state,
        }[keep]

        scored = tokens if scored is None else scored
        if self.fused_head:
            tile = (
                4
                * min(TILE_WIDTH, config.vocab_size)
                * (2 if self.uses_triton or not self._is_capped else 4)
            )
            at_the_head = (
                tokens * state
                + scored * (state + 4 * config.hidden_size)
                + min(scored * tile, SCRATCH_BYTES)
            )
        else:
            at_the_head = scored * 4 * config.vocab_size * 4
        wide = tokens * self._inner_width
        in_the_mlp = wide * size  # A plain MLP frees what it has stored as its gradients come.
        if self.lean_layers:
            at_once = tokens * self._lean_width
            if keep is not Keep.ALL:
                at_once = min(at_once, SLICE_ELEMENTS)
            in_the_mlp = at_once * (3 * size + 8 * (not self.uses_triton))
        in_attention = tokens * 3 * self._query_width * size
        again = (
            repeated * 2 * self._query_width * size
        )  # in one layer, and as much for its gradient
        stored = 0 if keep.recomputes else self._attention_layers * again
        # By the time that this gradient is made, a mixture's experts and a plain MLP have freed what they had stored.
        freed = (
            again
            if getattr(config, "num_experts_per_tok", None)
            else 4 * wide * size * (not self.lean_layers)
        )
        in_a_layer = max(
            tokens * sizes.largest_layer * keep.recomputes + in_the_mlp,
            tokens * (2 * state + sizes.largest_attention_layer * keep.recomputes)
            + max(in_the_mlp, in_attention)
            + again * keep.recomputes
            + max(again - freed, 0),
        )
        return tokens * kept + stored + max(at_the_head, in_a_layer)

    def most_tokens(self, room: int, keep: Keep) -> int:
        """The most tokens whose forward and backward pass fits in `room` bytes."""
        return bisect_right(range(1, 2**24), room, key=lambda tokens: self.update(tokens, keep))

    @cached_property
    def _sizes(self) -> Measured:
        if self.measured:
            return self.measured
        layers, layer, size = self._text.num_hidden_layers, self._layer_token, self.dtype.itemsize
        inner = 2 * self._inner_width * size * self.lean_layers
        return Measured(
            layers * (layer + inner),
            layers * layer,
            layer,
            layer,
            self._text.hidden_size * size,
            None,
            0,
        )

    @cached_property
    def _attention_layers(self) -> int:
        return max(1, sum(attends(self._text)))

    @cached_property
    def _layer_token(self) -> int:
        """A layer's bytes per token: the inputs of 2 norms and 2 blocks, and attention's inputs and result twice."""
        config = self._text
        values = 4 * config.hidden_size + 5 * self._query_width
        if config.model_type.startswith(
            ("qwen3", "gemma3", "olmo2")
        ):  # They norm queries and keys.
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
        heads = (
            getattr(layer_configs(self._text)[0], "num_key_value_heads", None)
            or self._text.num_attention_heads
        )
        return heads * head_size(self._text)

    @cached_property
    def _lean_width(self) -> int:
        """In a mixture, only a shared expert runs as a fused MLP."""
        return getattr(self._text, "shared_expert_intermediate_size", None) or self._inner_width

    @cached_property
    def _inner_width(self) -> int:
        config = self._text
        experts = getattr(config, "num_experts_per_tok", None) or 1
        width = getattr(config, "moe_intermediate_size", None) or getattr(
            config, "intermediate_size", None
        )
        return experts * (width or 4 * config.hidden_size)
