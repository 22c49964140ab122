"""The states of a hybrid's convolutions and recurrences in the built-in engine.

Each row has one slot for them. Unlike keys and values, a state exists only for a row's latest
token. So rows share a prefill only if their whole prompts are equal.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgrpo.engine.cache import PagedTensors
from fastgrpo.engine.scheduler import Prefill
from fastgrpo.kernels.scans import Recurrence, Runs, Scan, in_row_order


class _Run(NamedTuple):
    """One prefill's places in the packed row, and the slots that get its last state."""

    places: range
    slots: list[int]


class StateCache(PagedTensors):
    """A page of this cache is a slot. Dummy rows, and rows that have ended, use the spare one."""

    def prefilling(self, prefills: Sequence[Prefill]) -> Recurrence | None:
        """The recurrence for one packed row that holds the new tokens of each of `prefills`.

        A prefill's last state goes to all its rows.
        """
        if not self.tensors:
            return None
        fresh, resumed = _fresh_and_resumed(prefills)
        scan_fresh = Runs([run.places for run in fresh], "left", self.device)
        scan_resumed = Runs([run.places for run in resumed], None, self.device)
        row_order = in_row_order([scan_fresh, scan_resumed], self.device)
        copies = []
        for number, run in enumerate(fresh + resumed):
            copies += [(number, slot) for slot in run.slots]
        sources, targets = self._indices(copies).view(-1, 2).T
        resumed_slots = self._indices([run.slots[0] for run in resumed])
        tensors = iter(self.tensors)

        def recurrence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
            states = next(tensors)
            fresh_outputs, fresh_states = scan_fresh(scan, inputs, None)
            earlier = states.index_select(0, resumed_slots)
            resumed_outputs, resumed_states = scan_resumed(scan, inputs, earlier)
            last = torch.cat([x for x in (fresh_states, resumed_states) if x is not None])
            states.index_copy_(0, targets, last.index_select(0, sources).to(states.dtype))
            outputs = torch.cat([*fresh_outputs, *resumed_outputs])
            return outputs.index_select(0, row_order)[None]

        return recurrence

    def decoding(self, slots: Tensor) -> Recurrence:
        """The recurrence for one forward pass in which each row adds a token to its state."""
        tensors = iter(self.tensors)

        def recurrence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
            states = next(tensors)
            outputs, last = scan(inputs, states.index_select(0, slots), True)
            states.index_copy_(0, slots, last.to(states.dtype))
            return outputs

        return recurrence

    def grow(self, pages: int) -> None:
        super().grow(pages)
        for states in self.tensors:
            states[0].zero_()  # The spare slot is read, so it must hold numbers.

    def _indices(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _fresh_and_resumed(prefills: Sequence[Prefill]) -> tuple[list[_Run], list[_Run]]:
    """The prefills that start a sequence, and those that go on from an earlier turn's state."""
    fresh = []
    resumed = []
    place = 0
    for prefill in prefills:
        run = _Run(range(place, place + prefill.new_tokens), prefill.slots)
        place = run.places.stop
        if prefill.start:
            resumed.append(run)
        else:
            fresh.append(run)
    return fresh, resumed
