"""The built-in engine: continuous batching over a paged KV cache, on the training model itself.

The scheduler decides which rows run, the planner decides what goes through the model for them,
and the runner runs it. The cache, the graphs and any copies of weights live until `release`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fastgrpo.engine.base import MAX_ROWS, Engine
from fastgrpo.engine.costs import costs_of
from fastgrpo.engine.decoder import DecodeBatch
from fastgrpo.engine.graphs import Capture
from fastgrpo.engine.planner import Planner
from fastgrpo.engine.rows import Row, sample_next
from fastgrpo.engine.runner import Runner
from fastgrpo.engine.scheduler import TOKENS_PER_STEP, Prefill, RunningRow, Scheduler
from fastgrpo.layers import vision
from fastgrpo.layers.products import Race
from fastgrpo.patches import rotary

PREFILL_TOKENS = 2048  # in one forward pass, unless a single prompt has more
# Attention copies a cached prefix for each prompt, so this many cached tokens count as one new one.
PREFIX_TOKENS_PER_TOKEN = 8


class Parts(NamedTuple):
    scheduler: Scheduler
    planner: Planner
    runner: Runner


@dataclass(eq=False)
class BuiltinEngine(Engine):
    # Gives the memory that is free. It is asked again after a pause, since training takes some.
    cache_bytes: Callable[[], int]
    fused_dtype: torch.dtype | None = None  # None leaves the model's layers as they are
    graphs: Callable[[], AbstractContextManager[Capture]] | None = None
    race: Race | None = None  # chooses between bitsandbytes' fused kernel and a dequantised copy
    _parts: Parts | None = field(default=None, init=False)
    _paused: bool = field(default=False, init=False)
    _trained: bool = field(default=False, init=False)  # since the last step
    _runs_long_rows: bool = field(default=False, init=False)  # see `is_long`

    def advance(self, rows: list[Row]) -> None:
        if not any(self._can_run(row) for row in rows):
            self.free_memory()  # The cached keys were rotated by the other frequencies.
            self._runs_long_rows = not self._runs_long_rows
        rows = [row for row in rows if self._can_run(row)]
        try:
            parts = self._ready_parts()
            prefills = self._schedule(rows, parts)
            _prefill(prefills, parts.runner)
            self._decode(parts)
        except BaseException:
            self.free_memory()  # The scheduler may count on pages that were never written.
            raise

    def pause(self) -> None:
        self._paused = True

    def weights_changed(self) -> None:
        """Running rows go on from their old keys and values. Later rows share none of those."""
        self._paused = True
        self._trained = True
        if self._parts:
            self._parts.scheduler.pool.forget()

    @property
    def held_bytes(self) -> int:
        return self._parts.runner.nbytes if self._parts else 0

    def free_memory(self) -> None:
        parts = self._parts
        self._parts = None
        if parts:
            parts.runner.end_graphs()

    def new_runner(self) -> Runner:
        # One row at a time is the last resort after running out of memory, so then no weights are
        # copied either.
        room = 0 if self.max_rows == 1 else self.cache_bytes()
        # Any sequence length will do that makes LongRoPE choose the frequencies that we need.
        length = self.longest_short_row + 1 if self._runs_long_rows else 2
        return Runner(
            self.model,
            room=room,
            fused_dtype=self.fused_dtype,
            graphs=self.graphs,
            rotations=rotary.with_fixed_frequencies(self.model, length),
            race=self.race,
        )

    def _can_run(self, row: Row) -> bool:
        """Whether the row needs the rotary frequencies that the cache was made with."""
        return self.is_long(row) == self._runs_long_rows

    def _ready_parts(self) -> Parts:
        if self._parts is None:
            runner = self.new_runner()
            has_states = bool(runner.states.tensors)
            planner = Planner(costs_of(self.model, runner.cache), has_states=has_states)
            self._parts = Parts(Scheduler(has_states=has_states), planner, runner)
        elif self._paused:
            self._parts.runner.resume(self.cache_bytes(), trained=self._trained)
        self._paused = False
        self._trained = False
        return self._parts

    def _schedule(self, rows: list[Row], parts: Parts) -> list[Prefill]:
        """Start as many of the oldest rows as fit, and grow the caches for them."""
        scheduler, _, runner = parts
        scheduler.keep_only(rows)
        most_rows = min(self.max_rows or MAX_ROWS, runner.most_rows)
        oldest = rows[: max(most_rows, len(scheduler.running))]
        # One row may always run to its end, whatever the budget, so that none starves.
        pages_for_one_row = 1 + max(row.length + row.remaining for row in oldest)
        scheduler.pool.limit = max(runner.most_pages(len(oldest)), pages_for_one_row)
        scheduler.slots.limit = 1 + runner.most_rows
        prefills = scheduler.schedule(oldest)
        runner.reserve_slots(scheduler.slots.size)
        runner.reserve(scheduler.pool.size, oldest, scheduler.pool.limit)
        return prefills

    def _decode(self, parts: Parts) -> None:
        scheduler, planner, runner = parts
        running = []
        for each in scheduler.running.values():
            row = each.row
            if row.has_ended or not self._can_run(row):
                continue
            if row.position_shift is None:
                row.position_shift = vision.position_shift(self.model, row.request.prompt_ids)
            running.append(each)
        if not running:
            return

        lanes, count = planner.plan(running, self._most_tokens(running))
        for lane in lanes:
            scheduler.merge(lane)
        batch = DecodeBatch(lanes, count)
        for row, tokens in runner.decoder(batch).run(batch):
            row.extend(tokens)

    def _most_tokens(self, running: Sequence[RunningRow]) -> int:
        """The most that a row may get in this step. No row may turn long in the middle of it."""
        if self._runs_long_rows:
            return TOKENS_PER_STEP
        longest = max(each.row.length for each in running)
        return min(TOKENS_PER_STEP, self.longest_short_row + 1 - longest)


def _prefill(prefills: Sequence[Prefill], runner: Runner) -> None:
    """Cache the prompts, and give each of their rows a token."""
    for batch in _forward_passes(prefills):
        rows = []
        sources = []  # for each row, the prefill whose logits it samples from
        for index, prefill in enumerate(batch):
            rows += prefill.rows
            sources += [index] * len(prefill.rows)
        logits = runner.prefill(batch)
        logits = logits.index_select(0, torch.tensor(sources, device=logits.device))
        sample_next(rows, logits)


def _forward_passes(prefills: Sequence[Prefill]) -> Iterator[list[Prefill]]:
    """Cut `prefills` into batches of about `PREFILL_TOKENS` tokens."""
    batch: list[Prefill] = []
    tokens = 0
    for prefill in prefills:
        size = prefill.new_tokens + prefill.start // PREFIX_TOKENS_PER_TOKEN
        if batch and tokens + size > PREFILL_TOKENS:
            yield batch
            batch = []
            tokens = 0
        batch.append(prefill)
        tokens += size
    if batch:
        yield batch
