"""The built-in engine: continuous batching over a paged KV cache, on the training model's own modules.

The scheduler decides which rows run, the planner what goes through the model for them, and the runner runs it. The
cache, the graphs and any copies of weights live until `release`.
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
PREFIX_TOKENS_PER_TOKEN = (
    8  # Attention copies a cached prefix for each prompt, so this many count as one new token.
)


class Parts(NamedTuple):
    scheduler: Scheduler
    planner: Planner
    runner: Runner


@dataclass(eq=False)
class BuiltinEngine(Engine):
    cache_bytes: Callable[
        [], int
    ]  # the room that is free; asked again after a pause, since training takes some
    fused_dtype: torch.dtype | None = None  # None leaves the model's layers as they are
    graphs: Callable[[], AbstractContextManager[Capture]] | None = None
    race: Race | None = None  # chooses between bitsandbytes' fused kernel and a dequantised copy
    _parts: Parts | None = field(default=None, init=False)
    _paused: bool = field(default=False, init=False)
    _trained: bool = field(default=False, init=False)  # since the last step
    _runs_long_rows: bool = field(default=False, init=False)  # as `is_long` has them

    def advance(self, rows: list[Row]) -> None:
        if all(self.is_long(row) != self._runs_long_rows for row in rows):
            self.free_memory()  # The cached keys were rotated by the other frequencies.
            self._runs_long_rows = not self._runs_long_rows
        rows = [row for row in rows if self.is_long(row) == self._runs_long_rows]
        try:
            self._advance(rows, *self._ready_parts())
        except BaseException:
            self.free_memory()  # The scheduler may count on pages that were never written.
            raise

    def pause(self) -> None:
        self._paused = True

    def weights_changed(self) -> None:
        """Running rows go on from their old keys and values. A row that starts later shares none of those."""
        self._paused = self._trained = True
        if self._parts:
            self._parts.scheduler.pool.forget()

    @property
    def held_bytes(self) -> int:
        return self._parts.runner.nbytes if self._parts else 0

    def free_memory(self) -> None:
        parts, self._parts = self._parts, None
        if parts:
            parts.runner.end_graphs()

    def new_runner(self) -> Runner:
        # One row at a time is the last resort after running out of memory, so then no weights are copied either.
        room = 0 if self.max_rows == 1 else self.cache_bytes()
        length = self.longest_short_row + 1 if self._runs_long_rows else 2
        rotations = rotary.with_fixed_frequencies(self.model, length)
        return Runner(self.model, room, self.fused_dtype, self.graphs, rotations, self.race)

    def _ready_parts(self) -> Parts:
        if self._parts is None:
            runner = self.new_runner()
            has_states = bool(runner.states.tensors)
            planner = Planner(costs_of(self.model, runner.cache), has_states=has_states)
            self._parts = Parts(Scheduler(has_states=has_states), planner, runner)
        elif self._paused:
            self._parts.runner.resume(self.cache_bytes(), trained=self._trained)
        self._paused = self._trained = False
        return self._parts

    def _advance(
        self, rows: list[Row], scheduler: Scheduler, planner: Planner, runner: Runner
    ) -> None:
        scheduler.keep_only(rows)
        if not scheduler.running:
            planner.start_rollout()
        most_rows = min(self.max_rows or MAX_ROWS, runner.most_rows)
        oldest = rows[: max(most_rows, len(scheduler.running))]
        one_row = 1 + max(
            row.length + row.remaining for row in oldest
        )  # It always may run, so that none starves.
        scheduler.pool.limit = max(runner.most_pages(len(oldest)), one_row)
        scheduler.slots.limit = 1 + runner.most_rows
        prefills = scheduler.schedule(oldest)
        runner.reserve_slots(scheduler.slots.size)
        runner.reserve(scheduler.pool.size, oldest, scheduler.pool.limit)

        for part in _passes(prefills):
            sources = [index for index, each in enumerate(part) for _ in each.rows]
            logits = runner.prefill(part)
            logits = logits.index_select(0, torch.tensor(sources, device=logits.device))
            sample_next([row for each in part for row in each.rows], logits)
        running = [each for each in scheduler.running.values() if not each.row.completion]
        running = [each for each in running if self.is_long(each.row) == self._runs_long_rows]
        if running:
            for row in [each.row for each in running if each.row.position_shift is None]:
                row.position_shift = vision.position_shift(self.model, row.request.prompt_ids)
            lanes, count = planner.plan(running, most_rows, self._most_tokens(running))
            for lane in lanes:
                scheduler.merge(lane.twins)
            batch = DecodeBatch(lanes, count)
            for row, tokens in runner.decoder(batch).run(batch):
                row.extend(tokens)

    def _most_tokens(self, running: Sequence[RunningRow]) -> int:
        """That a row may get in this step. None may turn long in the middle of it."""
        if self._runs_long_rows:
            return TOKENS_PER_STEP
        return min(
            TOKENS_PER_STEP, self.longest_short_row + 1 - max(each.row.length for each in running)
        )


def _passes(prefills: Sequence[Prefill]) -> Iterator[list[Prefill]]:
    """Cuts `prefills` into forward passes."""
    part: list[Prefill] = []
    tokens = 0
    for each in prefills:
        size = len(each.ids) - each.start + each.start // PREFIX_TOKENS_PER_TOKEN
        if part and tokens + size > PREFILL_TOKENS:
            yield part
            part, tokens = [], 0
        part.append(each)
        tokens += size
    if part:
        yield part
