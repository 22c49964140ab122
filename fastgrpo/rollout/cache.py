"""The built-in engine's KV cache: one slot for each running row, allocated once."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions, attend
from fastgrpo.patches.attention import Attention

# Each layer's keys and then its values, each [heads, tokens, size].
States = Sequence[Tensor]

# SDPA's fused kernels want aligned masks, and some plan anew for each length.
_LENGTH_STEP = 32


class KVCache:
    """The running rows fill the first slots, so attention reads a view of the cache and gathers nothing."""

    def __init__(self, like: States, slots: int, length: int) -> None:
        # Zeros, because a masked NaN would still spread.
        self.tensors = [x.new_zeros(slots, x.shape[0], _rounded(length), x.shape[2]) for x in like]
        self.slots = slots

    @staticmethod
    def slot_bytes(like: States, length: int) -> int:
        return _rounded(length) * sum(x[:, 0].nbytes for x in like)

    def load(self, slots: slice, prompt: States) -> None:
        for tensor, states in zip(self.tensors, prompt, strict=True):
            tensor[slots, :, : states.shape[1]] = states

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in self.tensors:
            tensor[target, :, :length] = tensor[source, :, :length]

    def decoding(self, positions: Tensor, longest: int) -> Attention:
        """The attention for one forward pass in which slot i adds one token at `positions[i]`."""
        count, length = len(positions), _rounded(longest)
        slots = torch.arange(count, device=positions.device)
        distance = (positions[:, None] - torch.arange(length, device=positions.device))[:, None, None]
        masks: dict[int | None, Tensor] = {}
        layer = itertools.count(step=2)

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            first = next(layer)
            keys, values = self.tensors[first : first + 2]
            keys[slots, :, positions] = key[:, :, 0]
            values[slots, :, positions] = value[:, :, 0]
            if options.window not in masks:
                masks[options.window] = (distance >= 0) & (distance < (options.window or length))
            # The query heads that share a key head act as its queries, so no key is repeated.
            grouped = query.reshape(count, key.shape[1], -1, query.shape[3])
            output = attend(
                grouped, keys[:count, :, :length], values[:count, :, :length], masks[options.window], options
            )
            return output.reshape(count, 1, query.shape[1], -1)

        return attention


def _rounded(length: int) -> int:
    return length + -length % _LENGTH_STEP
