"""Attention for one new token per row, in torch. It gathers the cached keys and values."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions, attend


@dataclass(frozen=True, eq=False)
class Contexts:
    """Where each row's tokens are in the KV cache, for one forward pass. A page holds one token.

    `table` is the page table, in int32: it lists the pages of each prompt, and those of each row's
    own tokens. `rows` is [4, rows]: where in the table the prompt starts (a group shares it), the
    prompt's length, where the row's own tokens start, and the new token's position.
    """

    table: Tensor
    rows: Tensor
    longest: int  # Every position is less than this.
    # Indices that the first layer works out, and the other layers reuse.
    derived: dict[object, Any] = field(default_factory=dict, init=False)

    def pages(self, positions: Tensor) -> Tensor:
        """The page of each of `positions`, which is [rows, any number]."""
        prompt_start, prompt_length, own_start, _ = self.rows[:, :, None]
        offsets = torch.where(positions < prompt_length, prompt_start, own_start - prompt_length)
        entries = positions + offsets
        return self.table.index_select(0, entries.flatten()).view_as(entries).long()

    @cached_property
    def new_pages(self) -> Tensor:
        return self.pages(self.rows[3, :, None])[:, 0]


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    contexts: Contexts,
    options: AttentionOptions,
) -> Tensor:
    """Store each row's new `key` and `value` in the KV cache, and attend over the row's tokens.

    `query`, `key` and `value` are [rows, heads, size]. The cache's `keys` and `values` are
    [pages, heads, size].
    """
    keys.index_copy_(0, contexts.new_pages, key)
    values.index_copy_(0, contexts.new_pages, value)

    width = min(contexts.longest, options.window or contexts.longest)
    if width not in contexts.derived:
        seen = contexts.rows[3, :, None] - torch.arange(width, device=query.device)
        pages = contexts.pages(seen.clamp(min=0)).flatten()
        visible = (seen >= 0)[:, None, None]
        contexts.derived[width] = (pages, visible)
    pages, visible = contexts.derived[width]

    def gather(cache: Tensor) -> Tensor:
        return cache.index_select(0, pages).view(-1, width, *cache.shape[1:]).transpose(1, 2)

    # The query heads that share a key head act as its queries, so no key is repeated.
    grouped = query.reshape(*key.shape[:2], -1, query.shape[2])
    return attend(grouped, gather(keys), gather(values), visible, options).flatten(1, 2)
