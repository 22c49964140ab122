"""Attention for a row that holds many sequences, in which a common prefix stands once for all of them.

No mask over the whole row is ever built, and memory is linear in the tokens. Each segment sees its prefix and itself.
The prefix's keys and values are repeated. xformers takes the segments as they are. For SDPA, those of a similar shape
are gathered into a padded block.
"""

import functools
import importlib
import importlib.util
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils.checkpoint import checkpoint

from fastgrpo.kernels.selfcheck import verified, with_own_graph
from fastgrpo.kernels.torch_settings import without_cudnn_attention

# Up to this length, padding a segment costs less than the launches of another block.
SHORT = 64
# The most pairs of a query and a key under one mask.
MASKED_PAIRS = 2**19


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer asks of its attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = (
        None  # For each head, the score of one more key, whose value is zero. gpt-oss has them.
    )
    two_way: Sequence[
        range
    ] = ()  # stretches of the row whose tokens see each other both ways, as Gemma's images do


class Segment(NamedTuple):
    """Consecutive places in the packed row, and the earlier places that they see besides themselves, in order.

    The rows of an SDPA block need prefixes of one length. To line up with others, a segment runs the last `overlap`
    places of its prefix as queries too, and drops their results.
    """

    own: range
    prefix: Sequence[int] = range(0)
    overlap: int = 0


class PackedAttention:
    """Causal attention over one packed row, which `segments` cover once and in order."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = [segment for segment in segments if segment.own], device
        self._longest = max(len(own) + len(prefix) for own, prefix, _ in self._segments)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """From [1, heads, tokens, size] each to [1, tokens, heads, size]. Keys and values may have fewer heads."""
        is_plain = _has_plain_scores(options) and (options.window or self._longest) >= self._longest
        uses_xformers = is_plain and _xformers_works(
            query.device, query.dtype, query.shape[3], value.shape[3]
        )
        result = (self.by_xformers if uses_xformers else self.by_sdpa)(query, key, value, options)
        for stretch in options.two_way:
            again = self._both_ways(query, key, value, options, stretch).to(result.dtype)
            result = result.slice_scatter(again, 1, stretch.start, stretch.stop)
        return result

    def by_xformers(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        places, mask = self._diagonal
        key, value = (_gather(x, places, query.shape[1])[None] for x in (key, value))
        attention = importlib.import_module("xformers.ops").memory_efficient_attention
        return attention(query.transpose(1, 2), key, value, mask, options.dropout, options.scale)

    def by_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        shapes, query_places, key_places, results = self._blocks

        def in_blocks(
            packed: Tensor, places: Tensor, lengths: list[tuple[int, int]]
        ) -> list[Tensor]:
            blocks = _gather(packed, places, query.shape[1]).split(
                [rows * length for rows, length in lengths]
            )
            return [
                block.unflatten(0, shape).transpose(1, 2)
                for block, shape in zip(blocks, lengths, strict=True)
            ]

        query_shapes, key_shapes = [(r, q) for r, q, _ in shapes], [(r, k) for r, _, k in shapes]
        blocks = zip(
            in_blocks(query, query_places, query_shapes),
            in_blocks(key, key_places, key_shapes),
            in_blocks(value, key_places, key_shapes),
            strict=True,
        )
        outputs = [
            _attend_causally(*block, options).transpose(1, 2).flatten(0, 1) for block in blocks
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, results)[
            None
        ]

    def _both_ways(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, stretch: range
    ) -> Tensor:
        """A window still limits how far a token looks back."""
        own, prefix, _ = next(segment for segment in self._segments if stretch.start in segment.own)
        seen = torch.tensor([*prefix, *range(own.start, stretch.stop)], device=self._device)
        key, value = (_gather(x, seen, query.shape[1]).transpose(0, 1)[None] for x in (key, value))
        visible = torch.ones(len(stretch), len(seen), dtype=torch.bool, device=self._device)
        visible.triu_(len(seen) - len(stretch) - (options.window or len(seen)) + 1)
        return attend(
            query[:, :, stretch.start : stretch.stop], key, value, visible, options
        ).transpose(1, 2)

    @functools.cached_property
    def _diagonal(self) -> tuple[Tensor, Any]:
        """The places of each segment's keys, and the mask that pairs them with its queries."""
        masks = importlib.import_module("xformers.ops.fmha.attn_bias")
        mask = masks.BlockDiagonalCausalFromBottomRightMask.from_seqlens(
            [len(own) for own, *_ in self._segments],
            [len(prefix) + len(own) for own, prefix, _ in self._segments],
        )
        places = [place for own, prefix, _ in self._segments for place in (*prefix, *own)]
        return torch.tensor(places, device=self._device), mask

    @functools.cached_property
    def _blocks(self) -> tuple[list[tuple[int, int, int]], Tensor, Tensor, Tensor]:
        """Each block's rows, queries and keys. Then the places of all queries, of all keys, and of the results."""
        blocks: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in self._segments:
            own, prefix, overlap = segment
            blocks[len(prefix) - overlap, (max(overlap + len(own), SHORT) - 1).bit_length()].append(
                segment
            )

        shapes, queries, keys = [], list[int](), list[int]()
        results = [0] * sum(len(segment.own) for segment in self._segments)
        for (prefix_length, _), members in blocks.items():
            longest = max(overlap + len(own) for own, _, overlap in members)
            for own, prefix, overlap in members:
                first = len(queries) + overlap
                results[own.start : own.stop] = range(first, first + len(own))
                padding = [own[-1]] * (
                    longest - overlap - len(own)
                )  # Causality hides whatever pads the end.
                keys += [*prefix, *own, *padding]
                queries += keys[-longest:]
            shapes.append((len(members), longest, prefix_length + longest))
        of_queries, of_keys, of_results = (
            torch.tensor(ids, device=self._device) for ids in (queries, keys, results)
        )
        return shapes, of_queries, of_keys, of_results


@without_cudnn_attention()
def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions
) -> Tensor:
    """Attention under the mask `visible`. SDPA has no soft cap, so with one the scores are written out."""
    if options.sinks is not None:
        return _attend_with_sinks(
            query, key, value, visible, options.sinks, replace(options, sinks=None)
        )
    if options.softcap is None:
        return F.scaled_dot_product_attention(
            query, key, value, visible, options.dropout, scale=options.scale
        )
    scores = torch.tanh(query @ key.mT * (options.scale / options.softcap)) * options.softcap
    weights = (
        scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    )
    return F.dropout(weights, options.dropout) @ value


def _attend_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    sinks: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """SDPA has no sinks either. So each query carries its sink in a new column, which only one new key reads."""
    size, columns = query.shape[3], 8  # Fused kernels want a multiple of 8.
    carried = (
        (sinks / options.scale)
        .to(query.dtype)
        .view(query.shape[1], -1, 1)
        .expand(*query.shape[:3], 1)
    )
    query = F.pad(torch.cat([query, carried], 3), (0, columns - 1))
    key, wide_value = (F.pad(x, (0, columns, 1, 0)) for x in (key, value))
    key[:, :, 0, size].fill_(1)
    return attend(query, key, wide_value, F.pad(visible, (1, 0), value=True), options)[
        ..., : value.shape[3]
    ]


def _has_plain_scores(options: AttentionOptions) -> bool:
    return options.softcap is None and options.sinks is None


@without_cudnn_attention()
def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Causal attention in which the queries belong to the last of the keys' tokens."""
    queries, keys = query.shape[2], key.shape[2]
    window = min(options.window or keys, keys)
    if window == keys and _has_plain_scores(options) and _needs_no_mask(query, key, value, options):
        if queries == keys or query.is_meta:  # There, only shapes matter.
            return F.scaled_dot_product_attention(
                query, key, value, None, options.dropout, True, scale=options.scale
            )
        # `causal_lower_right` would reserve the host's memory for queries x keys, and fails under a dispatch mode.
        corner = torch.empty(0, device="cpu").as_subclass(CausalBias)
        CausalBias.__init__(corner, CausalVariant.LOWER_RIGHT, queries, keys)
        return attend(query, key, value, corner, options)

    def under_mask(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lead = key.shape[2] - query.shape[2]
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        return attend(query, key, value, visible.tril_(lead).triu_(lead - window + 1), options)

    if queries * keys <= MASKED_PAIRS:
        return under_mask(query, key, value)
    # A few queries at a time, over the keys that they see. Masks and scores are made again for backward.
    outputs, stop = [], keys - queries
    for part in query.split(max(SHORT, MASKED_PAIRS // max(window, math.isqrt(MASKED_PAIRS))), 2):
        seen = slice(max(0, stop - window + 1), stop := stop + part.shape[2])
        outputs.append(
            checkpoint(under_mask, part, key[:, :, seen], value[:, :, seen], use_reentrant=False)
        )
    return torch.cat(outputs, 2)


def _needs_no_mask(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether a fused kernel will take the call. If not, SDPA would quietly write out every score."""
    if query.is_cuda:
        cuda = torch.backends.cuda
        return cuda.can_use_efficient_attention(
            cuda.SDPAParams(query, key, value, None, options.dropout, False, False)
        )
    return query.is_meta or (query.shape == key.shape == value.shape and not options.dropout)


def _gather(packed: Tensor, places: Tensor, heads: int) -> Tensor:
    """From [1, fewer heads, tokens, size] to [places, heads, size].

    Below sm_80, SDPA's own grouped heads force its quadratic back end, so the heads are repeated here. One head is
    copied too: at a head stride of 0, CUDA's kernel reads the wrong row of its mask (pytorch#191937).
    """
    tokens = packed.squeeze(0).transpose(0, 1).index_select(0, places)
    return (
        tokens[:, :, None].expand(-1, -1, heads // tokens.shape[1], -1).flatten(1, 2).contiguous()
    )


@functools.cache
def _xformers_applies(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("xformers") is not None


def _xformers_works(device: torch.device, dtype: torch.dtype, size: int, value_size: int) -> bool:
    def check() -> None:
        segments = [
            Segment(range(5)),
            Segment(range(5, 9), range(5)),
            Segment(range(9, 11), (0, 1, 2, 5), 1),
        ]
        packed = PackedAttention(segments, device)
        generator = torch.Generator().manual_seed(0)
        shapes = [
            (1, 4, 11, size),
            (1, 2, 11, size),
            (1, 2, 11, value_size),
            (1, 11, 4, value_size),
        ]
        with with_own_graph():
            *inputs, upstream = (
                torch.randn(s, generator=generator).to(device, dtype).requires_grad_()
                for s in shapes
            )
            outputs = [
                way(*inputs, AttentionOptions(size**-0.5))  # type: ignore[call-arg,arg-type]
                for way in (packed.by_xformers, packed.by_sdpa)
            ]
            fast, plain = (
                [output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs
            )
        tolerance = 8 * torch.finfo(dtype).eps + 1e-4
        torch.testing.assert_close(fast, plain, rtol=tolerance, atol=tolerance)

    path = f"xformers' attention for {dtype}"
    return _xformers_applies(device) and verified(
        path, check, device, size, value_size, fallback="SDPA"
    )
