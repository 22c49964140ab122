"""Attention for one new token per row, on a CPU in fp32. `decode_torch` documents the arguments and the result.

A prompt is gathered once for a tile of the rows that share it, and multiplied as a matrix. A row's own keys and values
are read where they are: the keys by a sampled matrix product, and the values as a weighted bag of embeddings.
"""

import warnings
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.decode_torch import Contexts

_ROWS = 8  # in a tile


class _Indices:
    """What all layers with the same heads and window share. A query is one head of one row.

    The scores are [tiles x key heads, a tile's rows x group, the longest prompt + the most own tokens].
    """

    def __init__(
        self, contexts: Contexts, heads: int, key_heads: int, pages: int, window: int
    ) -> None:
        sharing = defaultdict(list)
        for row, span in enumerate(zip(*contexts.rows[:2].tolist(), strict=True)):
            sharing[span].append(row)
        tiles = [
            rows[start : start + _ROWS]
            for rows in sharing.values()
            for start in range(0, len(rows), _ROWS)
        ]
        height, group = max(map(len, tiles)), heads // key_heads
        members = torch.tensor([tile + tile[-1:] * (height - len(tile)) for tile in tiles])
        # Each query in the order of the scores, and the other way round. A short tile repeats its last row.
        queries = members[:, None, :, None] * heads + torch.arange(heads).view(key_heads, 1, group)
        self.queries, count = queries.flatten(), contexts.rows.shape[1] * heads
        self.places = torch.empty(count, dtype=torch.long)
        self.places.scatter_reduce_(
            0, self.queries, torch.arange(len(self.queries)), "amin", include_self=False
        )

        _, length, _, position = contexts.rows[:, :, None]
        first = (position - window + 1).clamp(min=0)
        prompt = _columns(first[:, 0].min(), length.max())[None]
        own = torch.maximum(first, length) + _columns(
            0, (position + 1 - torch.maximum(first, length)).max()
        )
        self.prompt_width, width = prompt.shape[1], prompt.shape[1] + own.shape[1]
        # Padding repeats a page that the row has written, since any other could hold a NaN.
        prompt_pages = contexts.pages(torch.minimum(prompt, position))[members[:, 0], None]
        self.prompts = (prompt_pages * key_heads + torch.arange(key_heads)[:, None]).flatten()
        hidden = F.pad((prompt < first) | (prompt >= length), (0, own.shape[1]), value=True)
        hidden[:, self.prompt_width] = (
            False  # Every row has this score, and no row's may all be hidden.
        )
        self.bias = torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[
            self.queries // heads
        ]
        self.bias = self.bias.view(len(tiles) * key_heads, height * group, width)

        # The pairs of a query and one of its row's own tokens, as the entries of a sparse matrix.
        exists = (own <= position).repeat_interleave(heads, 0)
        key_rows = contexts.pages(torch.minimum(own, position))[:, None] * key_heads
        self.own = (
            (key_rows + (torch.arange(heads) // group)[:, None]).flatten(0, 1).masked_select(exists)
        )
        self.own_scores = (
            self.places[:, None] * width + torch.arange(self.prompt_width, width)
        ).masked_select(exists)
        self.starts = F.pad(exists.sum(1).cumsum(0), (1, 0))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls its sparse tensors a beta.
            self.pairs = torch.sparse_csr_tensor(
                self.starts,
                self.own,
                torch.zeros(len(self.own)),
                (count, pages * key_heads),
                check_invariants=False,
            )


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    contexts: Contexts,
    options: AttentionOptions,
) -> Tensor:
    keys.index_copy_(0, contexts.new_pages, key)
    values.index_copy_(0, contexts.new_pages, value)
    shape = (query.shape[1], key.shape[1], len(keys), options.window or contexts.longest)
    if (at := contexts.derived.get(shape)) is None:
        at = contexts.derived[shape] = _Indices(contexts, *shape)
    size, (batch, height, _) = query.shape[2], at.bias.shape
    queries, keys, values = (
        (query * options.scale).view(-1, size),
        keys.view(-1, size),
        values.view(-1, size),
    )

    tiled = queries.index_select(0, at.queries).view(batch, height, size)
    on_prompt = tiled @ keys.index_select(0, at.prompts).view(batch, -1, size).mT
    on_own = torch.sparse.sampled_addmm(at.pairs, queries, keys.T, beta=0).values()
    if cap := options.softcap:
        on_prompt, on_own = (x.div_(cap).tanh_().mul_(cap) for x in (on_prompt, on_own))
    scores = at.bias.clone()
    scores[:, :, : at.prompt_width].add_(on_prompt)
    weights = scores.put_(at.own_scores, on_own).softmax(2)

    of_prompt = weights[:, :, : at.prompt_width] @ values.index_select(0, at.prompts).view(
        batch, -1, size
    )
    out = F.embedding_bag(
        at.own, values, at.starts[:-1], mode="sum", per_sample_weights=weights.take(at.own_scores)
    )
    return out.add_(of_prompt.view(-1, size).index_select(0, at.places)).view_as(query)


def _columns(start: Tensor | int, stop: Tensor) -> Tensor:
    """From `start` to `stop`, and at least one."""
    return torch.arange(int(start), max(int(stop), int(start) + 1))
