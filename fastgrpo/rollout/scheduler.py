"""Decides which rows the built-in engine runs, and where their tokens are in its cache. It never touches the model."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.types import TokenIds

TOKENS_PER_STEP = 8  # that each running row gets before the host looks for rows that have ended


@dataclass(frozen=True)
class Layout:
    """The cache has one place for each token: first the shared prompts, then a slot for each row's own tokens."""

    prompts: int
    prompt_length: int
    slots: int
    slot_length: int

    @property
    def prompt_starts(self) -> range:
        return range(0, self.prompts * self.prompt_length, self.prompt_length)

    @property
    def slot_starts(self) -> range:
        return range(self.prompt_starts.stop, self.prompt_starts.stop + self.slots * self.slot_length, self.slot_length)

    @property
    def places(self) -> int:
        """The last few are for the dummy rows that fill a batch up to the size of a CUDA graph."""
        return self.slot_starts.stop + TOKENS_PER_STEP


def plan_layout(rows: Sequence[Row], max_slots: int, room: int, place_bytes: int, slot_bytes: int) -> Layout:
    """As many slots as fit in `room` bytes. Groups end at different times, so prompts get twice their share."""
    groups = sum(1 for _ in itertools.groupby(row.prefix for row in rows))
    prompt_length, slot_length = max(len(row.prefix) for row in rows), max(row.remaining for row in rows)
    for slots in range(min(len(rows), max_slots), 0, -1):
        layout = Layout(min(groups, slots, -(-2 * slots * groups // len(rows))), prompt_length, slots, slot_length)
        if layout.places * place_bytes + slots * slot_bytes <= room:
            break
    return layout


class RunningRow(NamedTuple):
    row: Row
    prompt_start: int  # in the cache
    slot_start: int


class Scheduler:
    """First come, first served. Rows with the same prompt share one copy of it."""

    def __init__(self, layout: Layout, rows: Sequence[Row]) -> None:
        self.layout, self._planned_for = layout, set(rows)
        self.waiting = deque(rows)
        self.running: dict[Row, RunningRow] = {}
        self.cached: dict[int, TokenIds] = {}  # the prompts in the cache, by their first place

    def update(self, rows: Sequence[Row]) -> bool:
        """Make `rows` the only ones that run or wait. Returns False if the cache is idle and should be planned anew."""
        self.running = {row: self.running[row] for row in rows if row in self.running}
        self.waiting = deque(row for row in rows if row not in self.running)
        return bool(self.running) or self._planned_for.issuperset(rows)

    def admit(self) -> tuple[list[RunningRow], bool] | None:
        """Start as many of the next group's rows as fit. Returns them, and whether their prompt must be loaded."""
        if not self.waiting or not self._fits(self.waiting[0]) or len(self.running) == self.layout.slots:
            return None
        prefix = self.waiting[0].prefix
        holding = [start for start, ids in self.cached.items() if ids == prefix]
        starts = holding or set(self.layout.prompt_starts) - {each.prompt_start for each in self.running.values()}
        if not starts:
            return None
        self.cached[start := min(starts)] = prefix
        admitted = []
        for slot in sorted(set(self.layout.slot_starts) - {each.slot_start for each in self.running.values()}):
            if self.waiting and self.waiting[0].prefix == prefix and self._fits(self.waiting[0]):
                admitted.append(RunningRow(self.waiting.popleft(), start, slot))
        self.running |= {each.row: each for each in admitted}
        return admitted, not holding

    def _fits(self, row: Row) -> bool:
        """A longer row that came after the cache was planned waits until the running rows have ended."""
        return len(row.prefix) <= self.layout.prompt_length and row.remaining <= self.layout.slot_length
