"""Estimates a model's memory use in bytes from its config. Tests check that it is within 15% of a real step."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PretrainedConfig

from fastgrpo.kernels.lora import SLICE_ELEMENTS
from fastgrpo.kernels.tiling import SCRATCH_BYTES
from fastgrpo.kernels.transform import TILE_WIDTH
from fastgrpo.modeling.activations import Keep
from fastgrpo.patches.architecture import head_size, layer_configs


@dataclass(frozen=True)
class Footprint:
    """Sizes are cached, since each step's plan asks for them hundreds of times, and a config is slow to read."""

    config: PretrainedConfig
    dtype: torch.dtype
    lean_layers: bool = True  # whether our LoRA layers run, which keep only their inputs
    fused_head: bool = True
    uses_triton: bool = True  # The kernels' torch fallbacks allocate extra intermediates.

    @cached_property
    def cache_token(self) -> int:
        return 2 * self._text.num_hidden_layers * self._key_width * self.dtype.itemsize

    @cached_property
    def host_token(self) -> int:
        """The bytes per token that offloading keeps in CPU memory."""
        return self._text.num_hidden_layers * self._text.hidden_size * self.dtype.itemsize

    def update(self, tokens: int, keep: Keep, repeated: int = 0) -> int:
        """The peak of one forward and backward pass, above the weights.

        `repeated` counts prompt tokens whose keys attention gathers again. Omit it if `tokens` came from `token_cost`.
        """
        config, size = self._text, self.dtype.itemsize
        state, layer = config.hidden_size * size, self._layer_token
        inner = 2 * self._inner_width * size * self.lean_layers
        kept = {
            Keep.ALL: config.num_hidden_layers * (layer + inner),
            Keep.BLOCK_INPUTS: config.num_hidden_layers * layer,
            Keep.INPUT: self.host_token,
            Keep.INPUT_ON_HOST: state,
        }[keep]

        if self.fused_head:
            tile = 4 * min(TILE_WIDTH, config.vocab_size) * (2 if self.uses_triton else 4)
            at_the_head = tokens * (2 * state + 4 * config.hidden_size) + min(tokens * tile, SCRATCH_BYTES)
        else:
            at_the_head = tokens * 4 * config.vocab_size * 4
        wide = tokens * self._inner_width
        in_the_mlp = (min(wide, SLICE_ELEMENTS) if self.lean_layers else wide) * (3 * size + 8 * (not self.uses_triton))
        in_attention = tokens * 3 * self._query_width * size
        in_a_layer = tokens * (2 * state + layer * keep.recomputes) + max(in_the_mlp, in_attention)
        again = repeated * 2 * self._query_width * size  # in one layer, and as much for its gradient
        stored = 0 if keep.recomputes else config.num_hidden_layers * again
        return tokens * kept + stored + max(at_the_head, in_a_layer + again * (1 + keep.recomputes))

    def most_tokens(self, room: int, keep: Keep) -> int:
        """The most tokens whose forward and backward pass fits in `room` bytes."""
        return bisect_right(range(1, 2**24), room, key=lambda tokens: self.update(tokens, keep))

    @cached_property
    def _layer_token(self) -> int:
        """A layer's bytes per token: the inputs of 2 norms and 2 blocks, and attention's inputs and result twice."""
        config = self._text
        values = 4 * config.hidden_size + 5 * self._query_width
        if config.model_type.startswith(("qwen3", "gemma3", "olmo2")):  # They norm queries and keys.
            values += self._query_width + self._key_width
        if config.model_type.startswith(("gemma2", "gemma3")):  # They norm each block's result.
            values += 2 * config.hidden_size
        if not self.lean_layers:
            values += 7 * config.hidden_size + 4 * self._inner_width
        return values * self.dtype.itemsize

    @cached_property
    def _text(self) -> PretrainedConfig:
        return self.config.get_text_config()

    @cached_property
    def _query_width(self) -> int:
        return self._text.num_attention_heads * head_size(self._text)

    @cached_property
    def _key_width(self) -> int:
        heads = getattr(layer_configs(self._text)[0], "num_key_value_heads", None) or self._text.num_attention_heads
        return heads * head_size(self._text)

    @cached_property
    def _inner_width(self) -> int:
        config = self._text
        experts = getattr(config, "num_experts_per_tok", None) or 1
        return experts * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
