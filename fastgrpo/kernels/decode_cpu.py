"""Attention for one new token per row, on a CPU in fp32. `decode_torch` documents the call.

A prompt is gathered once for a tile of the rows that share it, and multiplied as a matrix. A row's
own keys and values are read where they are: the keys by a sampled matrix product, and the values as
a weighted bag of embeddings.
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

    The scores are [tiles x key heads, a tile's rows x group, width], where the width is the longest
    prompt plus the most own tokens.
    """

    def __init__(
        self, contexts: Contexts, heads: int, key_heads: int, pages: int, window: int
    ) -> None:
        members = _tiles(contexts)
        tile_count, height = members.shape
        group = heads // key_heads
        count = contexts.rows.shape[1] * heads
        # `queries` lists the queries in the order of the scores, and `places` is its inverse.
        queries = members[:, None, :, None] * heads + torch.arange(heads).view(key_heads, 1, group)
        self.queries = queries.flatten()
        self.places = torch.empty(count, dtype=torch.long)
        self.places.scatter_reduce_(
            0, self.queries, torch.arange(len(self.queries)), "amin", include_self=False
        )

        # The positions in the prompts, and in each row's own tokens, that the window reaches.
        _, length, _, position = contexts.rows[:, :, None]
        if height == 1:  # No two rows share a prompt, so none is worth gathering.
            length = torch.zeros_like(length)
        first = (position - window + 1).clamp(min=0)
        first_own = torch.maximum(first, length)
        prompt = _columns(first[:, 0].min(), length.max())[None]
        own = first_own + _columns(0, (position + 1 - first_own).max())
        self.prompt_width = prompt.shape[1]
        width = prompt.shape[1] + own.shape[1]

        # Padding repeats a page that the row has written, since any other could hold a NaN.
        prompt_pages = contexts.pages(torch.minimum(prompt, position))[members[:, 0], None]
        self.prompts = (prompt_pages * key_heads + torch.arange(key_heads)[:, None]).flatten()
        hidden = F.pad((prompt < first) | (prompt >= length), (0, own.shape[1]), value=True)
        # Every row has a first token of its own, and no row's scores may all be hidden.
        hidden[:, self.prompt_width] = False
        row_bias = torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        bias = row_bias[self.queries // heads]
        self.bias = bias.view(tile_count * key_heads, height * group, width)

        # The pairs of a query and one of its row's own tokens, as the entries of a sparse matrix.
        exists = (own <= position).repeat_interleave(heads, 0)
        key_rows = contexts.pages(torch.minimum(own, position))[:, None] * key_heads
        key_rows = key_rows + (torch.arange(heads) // group)[:, None]
        self.own = key_rows.flatten(0, 1).masked_select(exists)
        score_places = self.places[:, None] * width + torch.arange(self.prompt_width, width)
        self.own_scores = score_places.masked_select(exists)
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


def _tiles(contexts: Contexts) -> Tensor:
    """[tiles, height]: rows that share a prompt. A short tile repeats its last row."""
    starts, lengths = contexts.rows[:2].tolist()
    rows_by_prompt = defaultdict(list)
    for row, prompt in enumerate(zip(starts, lengths, strict=True)):
        rows_by_prompt[prompt].append(row)
    tiles = []
    for rows in rows_by_prompt.values():
        for start in range(0, len(rows), _ROWS):
            tiles.append(rows[start : start + _ROWS])
    height = max(len(tile) for tile in tiles)
    return torch.tensor([tile + tile[-1:] * (height - len(tile)) for tile in tiles])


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
    if shape not in contexts.derived:
        contexts.derived[shape] = _Indices(contexts, *shape)
    at = contexts.derived[shape]
    batch, height, _ = at.bias.shape
    size = query.shape[2]
    queries = (query * options.scale).view(-1, size)
    keys = keys.view(-1, size)
    values = values.view(-1, size)

    tiled = queries.index_select(0, at.queries).view(batch, height, size)
    on_prompt = tiled @ keys.index_select(0, at.prompts).view(batch, -1, size).mT
    on_own = torch.sparse.sampled_addmm(at.pairs, queries, keys.T, beta=0).values()
    if options.softcap:
        for products in (on_prompt, on_own):
            products.div_(options.softcap).tanh_().mul_(options.softcap)
    scores = at.bias.clone()
    scores[:, :, : at.prompt_width].add_(on_prompt)
    weights = scores.put_(at.own_scores, on_own).softmax(2)

    prompt_values = values.index_select(0, at.prompts).view(batch, -1, size)
    of_prompt = weights[:, :, : at.prompt_width] @ prompt_values
    out = F.embedding_bag(
        at.own, values, at.starts[:-1], mode="sum", per_sample_weights=weights.take(at.own_scores)
    )
    return out.add_(of_prompt.view(-1, size).index_select(0, at.places)).view_as(query)


def _columns(start: Tensor | int, stop: Tensor) -> Tensor:
    """From `start` to `stop`, and at least one."""
    return torch.arange(int(start), max(int(stop), int(start) + 1))
