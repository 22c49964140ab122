"""The built-in engine's KV cache, and the attention functions that write and read it."""

import itertools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastgrpo.engine.scheduler import Prefill
from fastgrpo.kernels import decode_cpu, decode_torch, probes
from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.kernels.backends import decode_code, sink_decode_code
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.selfcheck import verified
from fastgrpo.kernels.torch_settings import without_autocast
from fastgrpo.patches.attention import Attention

# Up to this many bytes of one layer's keys, a CPU copies them faster than it can set up to read
# them in place.
CHEAP_COPY_BYTES = 2**21


class PagedTensors:
    """Tensors that grow together, each [pages, ...]. `like` has one page of each."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = [page.new_empty(0, *page.shape) for page in like]
        self.device = device
        self.page_bytes = sum(page.nbytes for page in like)
        self.pages = 0

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes

    def grow(self, pages: int) -> None:
        """One tensor at a time, so that the old cache and the new are never both whole."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(pages, *old.shape[1:])
            self.tensors[index][: len(old)] = old
        self.pages = pages


class KVCache(PagedTensors):
    """Each layer's keys and then its values, each [pages, heads, size]."""

    def prefilling(self, prefills: Sequence[Prefill]) -> Attention:
        """The attention for one packed row that holds the new tokens of each of `prefills`."""
        new_pages: list[int] = []
        for prefill in prefills:
            new_pages += prefill.pages[prefill.start :]
        segments, prefix_pages = _segments(prefills, len(new_pages))
        packed = PackedAttention(segments, self.device)
        written = torch.tensor(new_pages, device=self.device)
        read = torch.tensor(new_pages + prefix_pages, device=self.device)
        tensors = iter(self.tensors)

        def through_the_cache(states: Tensor) -> Tensor:
            cached = next(tensors)
            # Writing comes first, since a prompt may share a prefix that is earlier in this row.
            cached.index_copy_(0, written, states[0].transpose(0, 1).to(cached.dtype))
            if not prefix_pages:
                return states
            return cached.index_select(0, read).transpose(0, 1)[None].to(states.dtype)

        def attention(
            query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            return packed(query, through_the_cache(key), through_the_cache(value), options)

        return attention

    def decoding(self, contexts: Contexts) -> Attention:
        """The attention for one forward pass in which each row adds a token."""
        layer_starts = itertools.count(step=2)

        def attention(
            query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            start = next(layer_starts)
            keys, values = self.tensors[start : start + 2]
            query = query[:, :, 0].to(keys.dtype)
            key = key[:, :, 0].to(keys.dtype)
            value = value[:, :, 0].to(keys.dtype)
            code = _decode_code(key, value, contexts, options)
            with without_autocast(query):
                output = code.decode_attention(query, key, value, keys, values, contexts, options)
            return output[:, None]

        return attention


def _segments(prefills: Sequence[Prefill], row_length: int) -> tuple[list[Segment], list[int]]:
    """Each prefill's place in the packed row, and the pages of the cached prefixes.

    Attention gets the keys of those pages after the row's own, with each prefix only once.
    """
    segments = []
    prefix_pages: list[int] = []
    prefixes: dict[int, range] = {}  # the places of a prefix's keys, by its last page
    place = 0
    for prefill in prefills:
        own = range(place, place + prefill.new_tokens)
        place = own.stop
        if not prefill.start:
            segments.append(Segment(own))
            continue
        last_page = prefill.pages[prefill.start - 1]
        if last_page not in prefixes:
            first = row_length + len(prefix_pages)
            prefixes[last_page] = range(first, first + prefill.start)
            prefix_pages += prefill.pages[: prefill.start]
        segments.append(Segment(own, prefixes[last_page]))
    return segments, prefix_pages


def _decode_code(
    key: Tensor, value: Tensor, contexts: Contexts, options: AttentionOptions
) -> ModuleType:
    """The module whose `decode_attention` suits this layer and this batch."""
    if key.shape != value.shape:
        return decode_torch
    if options.sinks is not None:
        return sink_decode_code(key.device, key.dtype)
    code = decode_code(key.device, key.dtype)
    is_large = key.nbytes * contexts.longest > CHEAP_COPY_BYTES
    is_cpu_fp32 = key.device.type == "cpu" and key.dtype == torch.float32
    if code is not decode_torch or not is_large or not is_cpu_fp32:
        return code
    if verified("decode attention on a CPU", _check_cpu_code, key.device, fallback="plain torch"):
        return decode_cpu
    return decode_torch


def _check_cpu_code() -> None:
    cpu = torch.device("cpu")
    with torch.autocast("cpu", enabled=False):
        ours = probes.decode(decode_cpu, cpu, torch.float32)
        plain = probes.decode(decode_torch, cpu, torch.float32)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
