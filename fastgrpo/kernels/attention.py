"""Attention for a row that holds many sequences, in which a prompt stands once for all of its completions.

No mask over the whole row is ever built. Segments of a similar shape are gathered into a block, where each one
sees its prefix and itself. Only the prefix's keys and values are repeated, never its queries.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

# Up to this length, padding a segment costs less than the launches of another block.
_SHORT = 64


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer asks of its attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Segment(NamedTuple):
    """Consecutive places in the packed row, and the earlier places that they see besides themselves."""

    own: range
    prefix: range = range(0)


class PackedAttention:
    """Causal attention over one packed row, which `segments` cover once."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        blocks: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments:
            if segment.own:
                blocks[len(segment.prefix), (max(len(segment.own), _SHORT) - 1).bit_length()].append(segment)

        queries: list[int] = []
        keys: list[int] = []
        results = [0] * sum(len(segment.own) for segment in segments)
        self._shapes: list[tuple[int, int, int]] = []  # rows, queries and keys of each block
        for (prefix_length, _), members in blocks.items():
            longest = max(len(segment.own) for segment in members)
            for own, prefix in members:
                results[own.start : own.stop] = range(len(queries), len(queries) + len(own))
                padded = [*own, *[own[-1]] * (longest - len(own))]  # Causality hides whatever pads the end.
                queries += padded
                keys += [*prefix, *padded]
            self._shapes.append((len(members), longest, prefix_length + longest))
        self._queries, self._keys, self._results = (
            torch.tensor(ids, device=device) for ids in (queries, keys, results)
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """From [1, heads, tokens, size] each to [1, tokens, heads, size]. Keys and values may have fewer heads."""
        query_shapes = [(rows, queries) for rows, queries, _ in self._shapes]
        key_shapes = [(rows, keys) for rows, _, keys in self._shapes]
        # Below sm_80, SDPA's own grouped heads force its quadratic back end, so the heads are repeated here.
        repeats = query.shape[1] // key.shape[1]
        blocks = zip(
            _gather(query, self._queries, query_shapes, 1),
            _gather(key, self._keys, key_shapes, repeats),
            _gather(value, self._keys, key_shapes, repeats),
            strict=True,
        )
        outputs = [_attend_causally(*block, options).transpose(1, 2).flatten(0, 1) for block in blocks]
        return torch.cat(outputs).index_select(0, self._results)[None]


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """Attention under the mask `visible`. SDPA has no soft cap, so with one the scores are written out."""
    if options.softcap is None:
        return F.scaled_dot_product_attention(query, key, value, visible, options.dropout, scale=options.scale)
    scores = torch.tanh(query @ key.mT * (options.scale / options.softcap)) * options.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, options.dropout) @ value


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """The queries are the last of the keys' places."""
    queries, keys = query.shape[2], key.shape[2]
    window = min(options.window or keys, keys)
    if window == keys and options.softcap is None:
        return attend(query, key, value, causal_lower_right(queries, keys), options)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    return attend(query, key, value, visible.tril_(keys - queries).triu_(keys - queries - window + 1), options)


def _gather(packed: Tensor, places: Tensor, shapes: list[tuple[int, int]], repeats: int) -> list[Tensor]:
    """From [1, heads, tokens, size] to a [rows, heads * repeats, length, size] for each block."""
    tokens = packed[0].transpose(0, 1).index_select(0, places)
    tokens = tokens[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
    blocks = tokens.split([rows * length for rows, length in shapes])
    return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, shapes, strict=True)]
