"""Attention for one new token per row, in torch. It copies the keys and values that `decode_triton` reads in place."""

import torch
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions, attend


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, rows: Tensor, longest: int,
    options: AttentionOptions,
) -> Tensor:  # fmt: skip
    """Store each row's new `key` and `value` in the KV cache, and attend over its prompt and its completion so far.

    `query`, `key` and `value` are [rows, heads, size], and the cache's `keys` and `values` are [slots, heads, size].
    `rows` is [4, rows]: the first slot of the prompt (which a group shares), the prompt's length, the first slot of the
    completion, and the new token's position. Every position is less than `longest`.
    """
    prompt_start, prompt_length, own_start, position = rows[:, :, None]
    own_offset = own_start - prompt_length
    keys.index_copy_(0, (own_offset + position)[:, 0], key)
    values.index_copy_(0, (own_offset + position)[:, 0], value)

    width = min(longest, options.window or longest)
    seen = position - torch.arange(width, device=query.device)
    visible, seen = seen >= 0, seen.clamp(min=0)
    places = (seen + torch.where(seen < prompt_length, prompt_start, own_offset)).flatten()
    gathered = (x.index_select(0, places).unflatten(0, (-1, width)).transpose(1, 2) for x in (keys, values))
    # The query heads that share a key head act as its queries, so no key is repeated.
    grouped = query.unflatten(1, (key.shape[1], -1))
    return attend(grouped, next(gathered), next(gathered), visible[:, None, None], options).flatten(1, 2)
