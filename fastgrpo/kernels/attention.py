"""Attention for a row that holds many sequences, which share one copy of a common prefix.

No mask over the whole row is ever built, and memory is linear in the tokens. Each segment sees its
prefix and itself. The prefix's keys and values are repeated. xformers takes the segments as they
are. For SDPA, those of a similar shape are gathered into a padded block.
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
    # For each head, the score of one more key, whose value is zero. gpt-oss has them.
    sinks: Tensor | None = None
    # Stretches of the row whose tokens see each other both ways, as Gemma's images do.
    two_way: Sequence[range] = ()


class Segment(NamedTuple):
    """Consecutive places in the packed row, and the earlier places that they see, in order.

    The rows of an SDPA block need prefixes of one length. To line up with others, a segment runs
    the last `overlap` places of its prefix as queries too, and drops their results.
    """

    own: range
    prefix: Sequence[int] = range(0)
    overlap: int = 0


class _Blocks(NamedTuple):
    """How SDPA gets the segments. All blocks are gathered at once, one after another."""

    query_shapes: list[tuple[int, int]]  # each block's rows and queries
    key_shapes: list[tuple[int, int]]  # each block's rows and keys
    query_places: Tensor  # in the packed row
    key_places: Tensor
    results: Tensor  # for each place of the packed row, its index among all the queries


class PackedAttention:
    """Causal attention over one packed row, which `segments` cover once and in order."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = [segment for segment in segments if segment.own]
        self._device = device
        self._longest = max(len(own) + len(prefix) for own, prefix, _ in self._segments)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """From [1, heads, tokens, size] each to [1, tokens, heads, size].

        Keys and values may have fewer heads.
        """
        sees_all = not options.window or options.window >= self._longest
        is_plain = _has_plain_scores(options) and sees_all
        if is_plain and _xformers_works(query.device, query.dtype, query.shape[3], value.shape[3]):
            result = self.by_xformers(query, key, value, options)
        else:
            result = self.by_sdpa(query, key, value, options)
        for stretch in options.two_way:
            again = self._both_ways(query, key, value, options, stretch).to(result.dtype)
            result = result.slice_scatter(again, 1, stretch.start, stretch.stop)
        return result

    def by_xformers(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        places, mask = self._diagonal
        key = _gather(key, places, query.shape[1])[None]
        value = _gather(value, places, query.shape[1])[None]
        attention = importlib.import_module("xformers.ops").memory_efficient_attention
        return attention(query.transpose(1, 2), key, value, mask, options.dropout, options.scale)

    def by_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        blocks = self._blocks
        heads = query.shape[1]
        queries = _in_blocks(query, blocks.query_places, blocks.query_shapes, heads)
        keys = _in_blocks(key, blocks.key_places, blocks.key_shapes, heads)
        values = _in_blocks(value, blocks.key_places, blocks.key_shapes, heads)
        outputs = [
            _attend_causally(*block, options).transpose(1, 2).flatten(0, 1)
            for block in zip(queries, keys, values, strict=True)
        ]
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, blocks.results)[None]

    def _both_ways(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, stretch: range
    ) -> Tensor:
        """A window still limits how far a token looks back."""
        own, prefix, _ = self._segment_at(stretch.start)
        seen = torch.tensor([*prefix, *range(own.start, stretch.stop)], device=self._device)
        query = query[:, :, stretch.start : stretch.stop]
        key = _gather(key, seen, query.shape[1]).transpose(0, 1)[None]
        value = _gather(value, seen, query.shape[1]).transpose(0, 1)[None]
        window = options.window or len(seen)
        visible = torch.ones(len(stretch), len(seen), dtype=torch.bool, device=self._device)
        visible.triu_(len(seen) - len(stretch) - window + 1)
        return attend(query, key, value, visible, options).transpose(1, 2)

    def _segment_at(self, place: int) -> Segment:
        for segment in self._segments:
            if place in segment.own:
                return segment
        raise IndexError(f"No segment holds place {place} of the packed row.")

    @functools.cached_property
    def _diagonal(self) -> tuple[Tensor, Any]:
        """The places of each segment's keys, and the mask that pairs them with its queries."""
        masks = importlib.import_module("xformers.ops.fmha.attn_bias")
        mask = masks.BlockDiagonalCausalFromBottomRightMask.from_seqlens(
            [len(own) for own, *_ in self._segments],
            [len(prefix) + len(own) for own, prefix, _ in self._segments],
        )
        places: list[int] = []
        for own, prefix, _ in self._segments:
            places += [*prefix, *own]
        return torch.tensor(places, device=self._device), mask

    @functools.cached_property
    def _blocks(self) -> _Blocks:
        """Segments share a block if their prefixes line up and their lengths are similar."""
        members_of: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in self._segments:
            own, prefix, overlap = segment
            members_of[len(prefix) - overlap, length_class(overlap + len(own))].append(segment)

        query_shapes = []
        key_shapes = []
        queries: list[int] = []
        keys: list[int] = []
        results = [0] * sum(len(segment.own) for segment in self._segments)
        for (prefix_length, _), members in members_of.items():
            longest = max(overlap + len(own) for own, _, overlap in members)
            for own, prefix, overlap in members:
                first = len(queries) + overlap
                results[own.start : own.stop] = range(first, first + len(own))
                # Causality hides whatever pads the end.
                padding = [own[-1]] * (longest - overlap - len(own))
                keys += [*prefix, *own, *padding]
                queries += keys[-longest:]
            query_shapes.append((len(members), longest))
            key_shapes.append((len(members), prefix_length + longest))
        return _Blocks(
            query_shapes,
            key_shapes,
            query_places=torch.tensor(queries, device=self._device),
            key_places=torch.tensor(keys, device=self._device),
            results=torch.tensor(results, device=self._device),
        )


def length_class(length: int) -> int:
    """Sequences are padded to one block if their lengths round up to the same power of two."""
    return (max(length, SHORT) - 1).bit_length()


@without_cudnn_attention()
def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions
) -> Tensor:
    """Attention under a mask. SDPA has no soft cap, so with one the scores are written out."""
    if options.sinks is not None:
        without_sinks = replace(options, sinks=None)
        return _attend_with_sinks(query, key, value, visible, options.sinks, without_sinks)
    if options.softcap is None:
        return F.scaled_dot_product_attention(
            query, key, value, visible, options.dropout, scale=options.scale
        )
    scores = torch.tanh(query @ key.mT * (options.scale / options.softcap)) * options.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
    weights = weights.to(value.dtype)
    return F.dropout(weights, options.dropout) @ value


def _attend_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    sinks: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """SDPA has no sinks. So each query carries its sink in a new column, read by one new key."""
    size = query.shape[3]
    columns = 8  # Fused kernels want a multiple of 8.
    carried = (sinks / options.scale).to(query.dtype).view(query.shape[1], -1, 1)
    carried = carried.expand(*query.shape[:3], 1)
    query = F.pad(torch.cat([query, carried], 3), (0, columns - 1))
    key = F.pad(key, (0, columns, 1, 0))
    wide_value = F.pad(value, (0, columns, 1, 0))
    key[:, :, 0, size].fill_(1)
    visible = F.pad(visible, (1, 0), value=True)
    return attend(query, key, wide_value, visible, options)[..., : value.shape[3]]


def _has_plain_scores(options: AttentionOptions) -> bool:
    return options.softcap is None and options.sinks is None


@without_cudnn_attention()
def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Causal attention in which the queries belong to the last of the keys' tokens."""
    queries = query.shape[2]
    keys = key.shape[2]
    window = min(options.window or keys, keys)
    if window == keys and _has_plain_scores(options) and _needs_no_mask(query, key, value, options):
        if queries == keys or query.is_meta:  # On `meta`, only shapes matter.
            return F.scaled_dot_product_attention(
                query, key, value, None, options.dropout, is_causal=True, scale=options.scale
            )
        # `causal_lower_right` would reserve the host's memory for queries x keys, and fails under
        # a dispatch mode.
        corner = torch.empty(0, device="cpu").as_subclass(CausalBias)
        CausalBias.__init__(corner, CausalVariant.LOWER_RIGHT, queries, keys)
        return attend(query, key, value, corner, options)

    def under_mask(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lead = key.shape[2] - query.shape[2]
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        return attend(query, key, value, visible.tril_(lead).triu_(lead - window + 1), options)

    if queries * keys <= MASKED_PAIRS:
        return under_mask(query, key, value)
    # A few queries at a time, over the keys that they see. Backward makes the masks again.
    at_once = max(SHORT, MASKED_PAIRS // max(window, math.isqrt(MASKED_PAIRS)))
    outputs = []
    start = keys - queries
    for part in query.split(at_once, 2):
        stop = start + part.shape[2]
        seen = slice(max(0, start - window + 1), stop)
        inputs = (part, key[:, :, seen], value[:, :, seen])
        outputs.append(checkpoint(under_mask, *inputs, use_reentrant=False))
        start = stop
    return torch.cat(outputs, 2)


def _needs_no_mask(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether a fused kernel will take the call. If not, SDPA would write out every score."""
    if query.is_cuda:
        cuda = torch.backends.cuda
        params = cuda.SDPAParams(query, key, value, None, options.dropout, False, False)
        return cuda.can_use_efficient_attention(params)
    if query.is_meta:  # `fastgrpo plan` wants to know what a GPU would keep.
        return True
    return query.shape == key.shape == value.shape and not options.dropout


def _in_blocks(
    packed: Tensor, places: Tensor, shapes: list[tuple[int, int]], heads: int
) -> list[Tensor]:
    """Gathers `places`, and cuts them into blocks of [rows, heads, tokens, size]."""
    blocks = _gather(packed, places, heads).split([rows * tokens for rows, tokens in shapes])
    return [
        block.unflatten(0, shape).transpose(1, 2)
        for block, shape in zip(blocks, shapes, strict=True)
    ]


def _gather(packed: Tensor, places: Tensor, heads: int) -> Tensor:
    """From [1, fewer heads, tokens, size] to [places, heads, size].

    Below sm_80, SDPA's own grouped heads force its quadratic back end, so the heads are repeated
    here. One head is copied too: at a head stride of 0, CUDA's kernel reads the wrong row of its
    mask (pytorch#191937).
    """
    tokens = packed.squeeze(0).transpose(0, 1).index_select(0, places)
    repeated = tokens[:, :, None].expand(-1, -1, heads // tokens.shape[1], -1)
    return repeated.flatten(1, 2).contiguous()


@functools.cache
def _xformers_applies(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("xformers") is not None


def _xformers_works(device: torch.device, dtype: torch.dtype, size: int, value_size: int) -> bool:
    if not _xformers_applies(device):
        return False
    check = functools.partial(_check_xformers, device, dtype, size, value_size)
    path = f"xformers' attention for {dtype}"
    return verified(path, check, device, size, value_size, fallback="SDPA")


def _check_xformers(device: torch.device, dtype: torch.dtype, size: int, value_size: int) -> None:
    segments = [
        Segment(range(5)),
        Segment(range(5, 9), prefix=range(5)),
        Segment(range(9, 11), prefix=(0, 1, 2, 5), overlap=1),
    ]
    packed = PackedAttention(segments, device)
    options = AttentionOptions(size**-0.5)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    with with_own_graph():
        inputs = (draw(1, 4, 11, size), draw(1, 2, 11, size), draw(1, 2, 11, value_size))
        upstream = draw(1, 11, 4, value_size)
        fast = packed.by_xformers(*inputs, options)
        plain = packed.by_sdpa(*inputs, options)
        actual = [fast, *torch.autograd.grad(fast, inputs, upstream)]
        expected = [plain, *torch.autograd.grad(plain, inputs, upstream)]
    tolerance = 8 * torch.finfo(dtype).eps + 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
