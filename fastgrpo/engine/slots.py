"""The states of a hybrid's convolutions and recurrences in the built-in engine. Each row has one slot for them.

Unlike keys and values, a state exists only for a row's latest token. So rows share a prefill only if their whole
prompts are equal, and no token can be run on trial.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgrpo.engine.cache import Pages
from fastgrpo.engine.scheduler import Prefill
from fastgrpo.kernels.scans import Recurrence, Runs, Scan, in_row_order


class StateCache(Pages):
    """A page of this cache is a slot. Dummy rows, and rows that have ended, use the spare one."""

    def prefilling(self, prefills: Sequence[Prefill]) -> Recurrence | None:
        """For one row that holds the new tokens of each of `prefills`. Each one's last state goes to all its rows."""
        if not self.tensors:
            return None
        ends = itertools.accumulate(len(each.ids) - each.start for each in prefills)
        runs = [
            (each, range(end - len(each.ids) + each.start, end))
            for each, end in zip(prefills, ends, strict=True)
        ]
        fresh, resumed = (
            [run for run in runs if bool(run[0].start) == flag] for flag in (False, True)
        )
        first = Runs([places for _, places in fresh], "left", self.device)
        second = Runs([places for _, places in resumed], None, self.device)
        results, tensors = in_row_order([first, second], self.device), iter(self.tensors)
        copies = [
            (number, slot)
            for number, (each, _) in enumerate(fresh + resumed)
            for slot in each.slots
        ]
        sources, targets = torch.tensor(copies, dtype=torch.long, device=self.device).view(-1, 2).T
        earlier = torch.tensor(
            [each.slots[0] for each, _ in resumed], dtype=torch.long, device=self.device
        )

        def recurrence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
            states = next(tensors)
            stages = (
                first(scan, inputs, None),
                second(scan, inputs, states.index_select(0, earlier)),
            )
            last = torch.cat([states for _, states in stages if states is not None])
            states.index_copy_(0, targets, last.index_select(0, sources).to(states.dtype))
            return torch.cat([part for outputs, _ in stages for part in outputs]).index_select(
                0, results
            )[None]

        return recurrence

    def decoding(self, slots: Tensor) -> Recurrence:
        """For one forward pass in which each row adds a token to the state in its slot."""
        tensors = iter(self.tensors)

        def recurrence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
            states = next(tensors)
            outputs, last = scan(inputs, states.index_select(0, slots), True)
            states.index_copy_(0, slots, last.to(states.dtype))
            return outputs

        return recurrence

    def grow(self, pages: int) -> None:
        """The spare slot is read, so it must hold numbers."""
        super().grow(pages)
        for states in self.tensors:
            states[0].zero_()
