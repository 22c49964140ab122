"""The built-in engine: continuous batching on the training model's own modules.

It reads the weights that training uses, adapter included, so it has nothing to synchronise. Its cache, its graphs and
any copies of weights live for one call.
"""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.modeling import forward, layers
from fastgrpo.modeling.decoding import decode_forward
from fastgrpo.modeling.products import Budget
from fastgrpo.rollout.cache import KVCache, Layout, States
from fastgrpo.rollout.decoder import STEPS_BETWEEN_LOOKS, Decoder, Seat, captured_size
from fastgrpo.rollout.graphs import Recorder
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Rollout, Row
from fastgrpo.rollout.types import Group, TokenIds

MAX_ROWS = 256
PREFILL_TOKENS = 2048
SAMPLER_BYTES_PER_LOGIT = 32


class Prefilled(NamedTuple):
    """What running a prompt gives."""

    states: States
    logits: Tensor  # of the first token
    options: Sequence[AttentionOptions]  # what each layer asked of its attention


@dataclass(eq=False)
class _Waiting:
    """A group's prompt, run once, and its rows that have no slot yet."""

    rows: deque[Row]
    prompt: Prefilled
    start: int | None = None  # in the cache


@dataclass
class BuiltinEngine:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    cache_bytes: Callable[[], int]  # asked at each call, since training's use of memory changes
    fused_dtype: torch.dtype | None = None  # None leaves the model's layers as they are
    recorder: Callable[[], AbstractContextManager[Recorder]] | None = None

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
        # One row at a time is the last resort after running out of memory, so then no weights are copied either.
        room = self.cache_bytes() if most_rows > 1 else 0
        cache = KVCache(waiting.prompt.states, self._layout(groups, waiting.prompt, most_rows, room))
        seats: list[Seat] = []
        with self.decoder(cache, params, waiting.prompt.options, len(waiting.prompt.logits), room) as decoder:
            while waiting or seats:
                while waiting and _admit(waiting, seats, cache, rollout):
                    waiting = next(queue, None)
                if running := [seat for seat in seats if not seat.row.completion]:
                    for seat, tokens in zip(running, decoder.run(running), strict=True):
                        rollout.extend(seat.row, tokens)
                seats = _retire(seats, cache, waiting)
        return rollout.groups()

    @contextmanager
    def decoder(
        self, cache: KVCache, params: SamplingParams, options: Sequence[AttentionOptions], vocabulary: int, room: int
    ) -> Iterator[Decoder]:
        """Whatever the cache and the sampler leave of `room` may hold copies of weights."""
        slots = cache.layout.slots
        if self.fused_dtype:
            sizes = sorted({captured_size(rows, slots) for rows in range(1, slots + 1)})
            left = room - cache.nbytes - slots * vocabulary * SAMPLER_BYTES_PER_LOGIT
            logits = decode_forward(self.model, options, Budget(self.fused_dtype, sizes, left))
        else:
            logits = partial(forward.logits, self.model)
        with self.recorder() if self.recorder else nullcontext() as recorder:
            yield Decoder(logits, cache, params, vocabulary, recorder)

    def _layout(self, groups: list[list[Row]], example: Prefilled, most_rows: int, room: int) -> Layout:
        """As many slots as fit. Groups end at different times, so prompts get twice their share of places."""
        rows = sum(map(len, groups))
        prompt_length, limit = (
            max(map(size, groups)) for size in (lambda g: len(g[0].prompt_ids), lambda g: g[0].limit)
        )
        place_bytes = sum(x[0].nbytes for x in example.states)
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
            yield from (_Waiting(deque(group), results.popleft()) for group in batch)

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
        return [
            Prefilled([x[span.start : span.stop] for x in states], row, asked)
            for span, row in zip(spans, logits, strict=True)
        ]


def _admit(waiting: _Waiting, seats: list[Seat], cache: KVCache, rollout: Rollout) -> bool:
    """Seat as many of a group's rows as there is room for, each with its first token. Returns whether that was all."""
    if not cache.free_slots or (waiting.start is None and not cache.free_prompts):
        return False
    if waiting.start is None:
        waiting.start, waiting.prompt = cache.load(waiting.prompt.states), waiting.prompt._replace(states=())
    rows = [waiting.rows.popleft() for _ in range(min(len(waiting.rows), len(cache.free_slots)))]
    seats += (Seat(row, waiting.start, cache.free_slots.pop()) for row in rows)
    rollout.advance(rows, waiting.prompt.logits.expand(len(rows), -1))
    return not waiting.rows


def _retire(seats: list[Seat], cache: KVCache, waiting: _Waiting | None) -> list[Seat]:
    """Free the finished rows' slots, and the prompts that no row needs any more."""
    running = [seat for seat in seats if not seat.row.completion]
    needed = {seat.prompt_start for seat in running} | {waiting and waiting.start}
    cache.free_slots += (seat.own_start for seat in seats if seat.row.completion)
    cache.free_prompts += {seat.prompt_start for seat in seats} - needed
    return running
