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

CHEAP_COPY_BYTES = (
    2**21
)  # of one layer's keys. A CPU copies fewer faster than it sets up to read them in place.


class Pages:
    """Tensors that grow together, each [pages, ...]. `like` has one page of each."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = [x.new_empty(0, *x.shape) for x in like]
        self.device, self.page_bytes, self.pages = device, sum(x.nbytes for x in like), 0

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes

    def grow(self, pages: int) -> None:
        """One tensor at a time, so that the old cache and the new are never both whole."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(pages, *old.shape[1:])
            self.tensors[index][: len(old)] = old
        self.pages = pages


class KVCache(Pages):
    """Each layer's keys and then its values, each [pages, heads, size]."""

    def prefilling(self, prefills: Sequence[Prefill]) -> Attention:
        """The attention for one row that holds the new tokens of each of `prefills` in turn."""
        new = [page for each in prefills for page in each.pages[each.start :]]
        earlier: list[int] = []  # The keys of these pages are put after the row's own.
        prefixes, segments, end = {}, [], 0
        for ids, pages, start, *_ in prefills:
            if start and pages[start - 1] not in prefixes:
                prefixes[pages[start - 1]] = range(
                    len(new) + len(earlier), len(new) + len(earlier) + start
                )
                earlier += pages[:start]
            own = range(end, end := end + len(ids) - start)
            segments.append(Segment(own, prefixes[pages[start - 1]]) if start else Segment(own))
        packed, tensors = PackedAttention(segments, self.device), iter(self.tensors)
        written, read = (torch.tensor(pages, device=self.device) for pages in (new, new + earlier))

        def through_the_cache(states: Tensor) -> Tensor:
            """Writing comes first, since a prompt may share the prefix of one that is earlier in this row."""
            cached = next(tensors)
            cached.index_copy_(0, written, states[0].transpose(0, 1).to(cached.dtype))
            return (
                cached.index_select(0, read).transpose(0, 1)[None].to(states.dtype)
                if earlier
                else states
            )

        return lambda query, key, value, options: packed(
            query, through_the_cache(key), through_the_cache(value), options
        )

    def decoding(self, contexts: Contexts) -> Attention:
        """The attention for one forward pass in which each row adds a token. See `decode_attention`."""
        layer = itertools.count(step=2)

        def attention(
            query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            first = next(layer)
            keys, values = self.tensors[first : first + 2]
            query, key, value = (x[:, :, 0].to(keys.dtype) for x in (query, key, value))
            code = (
                _decode_code(key, contexts, options) if key.shape == value.shape else decode_torch
            )
            with without_autocast(query):
                return code.decode_attention(query, key, value, keys, values, contexts, options)[
                    :, None
                ]

        return attention


def _decode_code(key: Tensor, contexts: Contexts, options: AttentionOptions) -> ModuleType:
    if options.sinks is not None:
        return sink_decode_code(key.device, key.dtype)
    code = decode_code(key.device, key.dtype)
    is_large = key.nbytes * contexts.longest > CHEAP_COPY_BYTES
    if (
        is_large
        and code is decode_torch
        and key.device.type == "cpu"
        and key.dtype == torch.float32
    ):
        works = verified(
            "decode attention on a CPU", _check_cpu_code, key.device, fallback="plain torch"
        )
        return decode_cpu if works else code
    return code


def _check_cpu_code() -> None:
    with torch.autocast("cpu", enabled=False):
        ours, plain = (
            probes.decode(code, torch.device("cpu"), torch.float32)
            for code in (decode_cpu, decode_torch)
        )
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
