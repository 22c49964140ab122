"""The built-in engine's KV cache: one copy of each running group's prompt, and a slot for each row's own tokens."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from fastgrpo.kernels import decode_torch
from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.backends import decode_code
from fastgrpo.patches.attention import Attention
from fastgrpo.rollout.scheduler import Layout

# Each layer's keys and then its values, each [tokens, heads, size].
States = Sequence[Tensor]


class KVCache:
    """Allocated once. Each row records where its tokens are, so nothing moves when rows come and go."""

    def __init__(self, like: States, layout: Layout) -> None:
        self.layout = layout
        self.tensors = [x.new_empty(layout.places, *x.shape[1:]) for x in like]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def load(self, start: int, prompt: States) -> None:
        for tensor, states in zip(self.tensors, prompt, strict=True):
            tensor[start : start + len(states)] = states

    def decoding(self, rows: Tensor, longest: int) -> Attention:
        """The attention for one forward pass in which each of `rows` adds a token. See `decode_attention`."""
        layer = itertools.count(step=2)

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            first = next(layer)
            code = decode_code(query.device, query.dtype) if key.shape == value.shape else decode_torch
            new = (x[:, :, 0] for x in (query, key, value))
            return code.decode_attention(*new, *self.tensors[first : first + 2], rows, longest, options)[:, None]

        return attention
