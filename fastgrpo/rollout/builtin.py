"""The built-in engine: continuous batching on the training model's own modules.

It reads the weights that training uses, adapter included, so it has nothing to synchronise. Its cache, its graphs and
any copies of weights live until `release`.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.modeling import forward, layers
from fastgrpo.modeling.decoding import Logits, decode_forward
from fastgrpo.modeling.products import Budget
from fastgrpo.rollout.cache import KVCache, States
from fastgrpo.rollout.decoder import Decoder, captured_size
from fastgrpo.rollout.engine import MAX_ROWS, Engine
from fastgrpo.rollout.graphs import Capture
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row, sample_next
from fastgrpo.rollout.scheduler import Layout, Scheduler, plan_layout
from fastgrpo.rollout.types import TokenIds

PREFILL_TOKENS = 2048
SAMPLER_BYTES_PER_LOGIT = 32


class Prefilled(NamedTuple):
    """The result of running a prompt through the model."""

    states: States
    logits: Tensor  # of the first token
    options: Sequence[AttentionOptions]  # what each layer asked of its attention


@dataclass(eq=False)
class BuiltinEngine(Engine):
    cache_bytes: Callable[[], int]  # asked for each new cache, since training's use of memory changes
    fused_dtype: torch.dtype | None = None  # None leaves the model's layers as they are
    graphs: Callable[[], AbstractContextManager[Capture]] | None = None
    _active: tuple[Scheduler, Decoder] | None = field(default=None, init=False)
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)
    _prefilled: dict[TokenIds, Prefilled] = field(default_factory=dict, init=False)  # not yet in the cache
    _first_logits: dict[int, Tensor] = field(default_factory=dict, init=False)  # of cached prompts, by first place

    def advance(self, rows: list[Row]) -> None:
        if self._active is None or not self._active[0].update(rows):
            self.free_memory()
            self._active = self._allocate(rows)
        scheduler, decoder = self._active
        while admission := scheduler.admit():
            admitted, needs_loading = admission
            first, start, _ = admitted[0]
            if needs_loading:
                if first.prefix not in self._prefilled:
                    self._prefill_next([first, *scheduler.waiting])
                self._first_logits[start] = self._prefilled[first.prefix].logits
                decoder.cache.load(start, self._prefilled.pop(first.prefix).states)
            sample_next([each.row for each in admitted], self._first_logits[start].expand(len(admitted), -1))
        if running := [each for each in scheduler.running.values() if not each.row.completion]:
            for each, tokens in zip(running, decoder.run(running), strict=True):
                each.row.extend(tokens)

    def free_memory(self) -> None:
        self._active, self._prefilled, self._first_logits = None, {}, {}
        self._cleanup.close()

    def _allocate(self, rows: list[Row]) -> tuple[Scheduler, Decoder]:
        """The first prompt's keys and values show how much memory a token takes."""
        self._prefill_next(rows)
        example = self._prefilled[rows[0].prefix]
        # One row at a time is the last resort after running out of memory, so then no weights are copied either.
        room = 0 if self.max_rows == 1 else self.cache_bytes()
        place_bytes = sum(x[0].nbytes for x in example.states)
        slot_bytes = len(example.logits) * SAMPLER_BYTES_PER_LOGIT
        layout = plan_layout(rows, self.max_rows or MAX_ROWS, room, place_bytes, slot_bytes)
        return Scheduler(layout, rows), self.decoder(layout, rows[0].params, example, room)

    def decoder(self, layout: Layout, params: SamplingParams, example: Prefilled, room: int) -> Decoder:
        """A decoder with an empty cache. What the cache and the sampler leave of `room` may hold copies of weights."""
        cache, vocabulary = KVCache(example.states, layout), len(example.logits)
        if self.fused_dtype:
            sizes = sorted({captured_size(rows, layout.slots) for rows in range(1, layout.slots + 1)})
            left = room - cache.nbytes - layout.slots * vocabulary * SAMPLER_BYTES_PER_LOGIT
            logits: Logits = decode_forward(self.model, example.options, Budget(self.fused_dtype, sizes, left))
        else:
            logits = partial(forward.logits, self.model)
        capture = self._cleanup.enter_context(self.graphs()) if self.graphs else None
        return Decoder(logits, cache, params, vocabulary, capture)

    def _prefill_next(self, rows: Iterable[Row]) -> None:
        """Run the first few prompts in one forward pass."""
        prompts: list[TokenIds] = []
        for prompt, _ in itertools.groupby(row.prefix for row in rows):
            if prompts and (sum(map(len, prompts)) + len(prompt) > PREFILL_TOKENS or len(prompts) == self.max_rows):
                break
            prompts.append(prompt)
        self._prefilled.clear()
        self._prefilled.update(zip(prompts, self.prefill(prompts), strict=True))

    def prefill(self, prompts: list[TokenIds]) -> list[Prefilled]:
        device = self.model.device
        spans = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, prompts), initial=0))]
        packed = PackedAttention([Segment(span) for span in spans], device)
        states: list[Tensor] = []
        asked: list[AttentionOptions] = []

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            states.extend((key[0].transpose(0, 1), value[0].transpose(0, 1)))
            asked.append(options)
            return packed(query, key, value, options)

        inputs = forward.ModelInput(
            input_ids=torch.tensor([[token for prompt in prompts for token in prompt]], device=device),
            position_ids=torch.tensor([[place for prompt in prompts for place in range(len(prompt))]], device=device),
            attention=attention,
            keep=torch.tensor([span[-1] for span in spans], device=device),
        )
        with layers.swapped(layers.for_sequences(self.model) if self.fused_dtype else {}):
            logits = forward.logits(self.model, inputs)
        by_prompt = ([x[span.start : span.stop] for x in states] for span in spans)
        return [Prefilled(own, row, asked) for own, row in zip(by_prompt, logits, strict=True)]
