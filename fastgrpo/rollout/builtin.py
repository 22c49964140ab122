"""The built-in engine: continuous batching on the training model's own modules.

It shares every weight with training, adapter included, so it has nothing to synchronise. Its cache lives for one call.
"""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.patches import forward, layers
from fastgrpo.rollout.cache import KVCache, Layout, States
from fastgrpo.rollout.decoder import STEPS_BETWEEN_LOOKS, Decoder, Seat
from fastgrpo.rollout.graphs import Recorder
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Rollout, Row
from fastgrpo.rollout.types import Group, TokenIds

MAX_ROWS = 256
PREFILL_TOKENS = 2048
SAMPLER_BYTES_PER_LOGIT = 32


@dataclass(eq=False)
class _Waiting:
    """A group's prompt, run once, and its rows that have no slot yet."""

    rows: deque[Row]
    states: States
    logits: Tensor
    start: int | None = None  # in the cache


@dataclass
class BuiltinEngine:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    cache_bytes: Callable[[], int]  # asked at each call, since training's use of memory changes
    fused_dtype: torch.dtype | None = None  # None leaves the model's layers as they are
    recorder: Callable[[], Recorder] | None = None

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[TokenIds], params: SamplingParams, most_rows: int = sys.maxsize
    ) -> list[Group]:
        rollout = Rollout(prompts, params, self.model, self.tokenizer, self.max_seq_length)
        if not prompts:
            return []
        groups = [list(rows) for _, rows in itertools.groupby(rollout.rows, attrgetter("prompt_ids"))]
        queue = self._prefilled(groups, most_rows)
        waiting: _Waiting | None = next(queue)
        assert waiting is not None
        cache = KVCache(waiting.states, self._layout(groups, waiting, most_rows))
        decoder = Decoder(self.model, cache, params, len(waiting.logits), self.recorder() if self.recorder else None)
        forwards = layers.for_decoding(self.model, self.fused_dtype) if self.fused_dtype else {}
        seats: list[Seat] = []
        while waiting or seats:
            while waiting and _admit(waiting, seats, cache, rollout):
                waiting = next(queue, None)
            if running := [seat for seat in seats if not seat.row.completion]:
                with layers.swapped(forwards):
                    for seat, tokens in zip(running, decoder.run(running), strict=True):
                        rollout.extend(seat.row, tokens)
            seats = _retire(seats, cache, waiting)
        return rollout.groups()

    def _layout(self, groups: list[list[Row]], example: _Waiting, most_rows: int) -> Layout:
        """As many slots as fit. Groups end at different times, so prompts get twice their share of places."""
        rows = sum(map(len, groups))
        prompt_length, limit = (
            max(map(size, groups)) for size in (lambda g: len(g[0].prompt_ids), lambda g: g[0].limit)
        )
        place_bytes, room = sum(x[0].nbytes for x in example.states), self.cache_bytes()
        for slots in range(min(rows, MAX_ROWS, most_rows), 0, -1):
            prompts = min(len(groups), slots, -(-2 * slots * len(groups) // rows))
            layout = Layout(prompts, prompt_length, slots, limit, spare=STEPS_BETWEEN_LOOKS)
            if layout.places * place_bytes + slots * len(example.logits) * SAMPLER_BYTES_PER_LOGIT <= room:
                break
        return layout

    def _prefilled(self, groups: list[list[Row]], most_rows: int) -> Iterator[_Waiting]:
        """A few prompts are run at a time, as their rows are asked for."""
        batches: list[list[list[Row]]] = []
        room = 0
        for group in groups:
            if len(group[0].prompt_ids) > room or len(batches[-1]) == most_rows:
                batches.append([])
                room = PREFILL_TOKENS
            batches[-1].append(group)
            room -= len(group[0].prompt_ids)
        for batch in batches:
            results = deque(self.prefill([group[0].prompt_ids for group in batch]))
            yield from (_Waiting(deque(group), *results.popleft()) for group in batch)

    def prefill(self, prompts: list[TokenIds]) -> list[tuple[States, Tensor]]:
        """Each prompt's keys and values, and the logits of its first token."""
        device = self.model.device
        spans = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, prompts), initial=0))]
        packed = PackedAttention([Segment(span) for span in spans], device)
        states: list[Tensor] = []

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            states.extend((key[0].transpose(0, 1), value[0].transpose(0, 1)))
            return packed(query, key, value, options)

        inputs = forward.ModelInput(
            input_ids=torch.tensor([[token for prompt in prompts for token in prompt]], device=device),
            position_ids=torch.tensor([[place for prompt in prompts for place in range(len(prompt))]], device=device),
            attention=attention,
            keep=torch.tensor([span[-1] for span in spans], device=device),
        )
        with layers.swapped(layers.for_sequences(self.model) if self.fused_dtype else {}):
            logits = forward.logits(self.model, inputs)
        return [([x[span.start : span.stop] for x in states], row) for span, row in zip(spans, logits, strict=True)]


def _admit(waiting: _Waiting, seats: list[Seat], cache: KVCache, rollout: Rollout) -> bool:
    """Seat as many of a group's rows as there is room for, each with its first token. Returns whether that was all."""
    if not cache.free_slots or (waiting.start is None and not cache.free_prompts):
        return False
    if waiting.start is None:
        waiting.start, waiting.states = cache.load(waiting.states), ()
    rows = [waiting.rows.popleft() for _ in range(min(len(waiting.rows), len(cache.free_slots)))]
    seats += (Seat(row, waiting.start, cache.free_slots.pop()) for row in rows)
    rollout.advance(rows, waiting.logits.expand(len(rows), -1))
    return not waiting.rows


def _retire(seats: list[Seat], cache: KVCache, waiting: _Waiting | None) -> list[Seat]:
    """Free the finished rows' slots, and the prompts that no row needs any more."""
    running = [seat for seat in seats if not seat.row.completion]
    needed = {seat.prompt_start for seat in running} | {waiting and waiting.start}
    cache.free_slots += (seat.own_start for seat in seats if seat.row.completion)
    cache.free_prompts += {seat.prompt_start for seat in seats} - needed
    return running
