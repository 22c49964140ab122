"""Runs convolutions and recurrences, which carry a state from token to token, over a packed row.

Attention can look a shared prompt up. These layers cannot, so each prompt is scanned once, and its
last state is handed to each of its completions. The state stays in the autograd graph, so the
gradient reaches the prompt through it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.attention import SHORT, length_class
from fastgrpo.kernels.selfcheck import with_own_graph

# Takes a layer's inputs, each [rows, tokens, ...], the state before them, and whether the state
# after them is needed. Returns the outputs and that state. A state of None is empty, and inputs of
# zero leave it so.
Scan = Callable[[Sequence[Tensor], Tensor | None, bool], tuple[Tensor, Any]]
# Takes a layer's scan and inputs, decides which tokens continue which, and returns the outputs.
Recurrence = Callable[[Scan, Sequence[Tensor]], Tensor]
Places = tuple[int, ...]

_CHECKED_TOKENS = SHORT + 8  # more than one chunk of a kernel


def from_the_start(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
    """The `Recurrence` for rows that each hold one sequence."""
    return scan(inputs, None, False)[0]


class _Block(NamedTuple):
    members: Tensor  # the numbers of its runs
    places: Tensor  # [runs, tokens]
    padding: Tensor | None  # True where a zero stands before a run

    def gather(self, packed: Tensor) -> Tensor:
        """From [1, the row's tokens, ...] to [runs, tokens, ...]."""
        x = packed[0].index_select(0, self.places.flatten()).unflatten(0, self.places.shape)
        if self.padding is None:
            return x
        trailing = [1] * (x.ndim - 2)
        return x.masked_fill(self.padding.view(*self.padding.shape, *trailing), 0)

    def select(self, states: Tensor | None) -> Tensor | None:
        """The states of this block's runs, among those of all runs."""
        return None if states is None else states.index_select(0, self.members)


class Runs:
    """Scans runs of places in a packed row. Runs of a similar length are scanned together.

    Padding on the left suits runs from an empty state, and padding on the right those whose last
    state is not needed.
    """

    def __init__(
        self,
        runs: Sequence[Sequence[int]],
        padding: Literal["left", "right"] | None,
        device: torch.device,
    ) -> None:
        members_by_length: dict[int, list[int]] = defaultdict(list)
        for number, run in enumerate(runs):
            length = length_class(len(run)) if padding else len(run)
            members_by_length[length].append(number)

        self.places: list[int] = []  # the place of each output, or -1 for padding
        self._blocks: list[_Block] = []
        self._needs_ends = padding != "right"
        order = []
        for members in members_by_length.values():
            rows = _padded([runs[number] for number in members], on_the_left=padding == "left")
            places = torch.tensor(rows, device=device)
            numbers = torch.tensor(members, device=device)
            has_gaps = padding == "left" and any(-1 in row for row in rows)
            gaps = places < 0 if has_gaps else None
            self._blocks.append(_Block(numbers, places.clamp(min=0), gaps))
            for row in rows:
                self.places += row
            order += members
        self._order = torch.tensor(order, dtype=torch.long).argsort().to(device)

    def __call__(
        self, scan: Scan, inputs: Sequence[Tensor], starts: Tensor | None
    ) -> tuple[list[Tensor], Any]:
        """The outputs, in parts that match `places`, and each run's last state if it is needed."""
        outputs = []
        ends = []
        for block in self._blocks:
            gathered = [block.gather(x) for x in inputs]
            output, end = scan(gathered, block.select(starts), self._needs_ends)
            outputs.append(output.flatten(0, 1))
            ends.append(end)
        if not ends or not self._needs_ends:
            return outputs, None
        return outputs, torch.cat(ends).index_select(0, self._order)


def _padded(runs: Sequence[Sequence[int]], *, on_the_left: bool) -> list[list[int]]:
    """Makes the runs equally long, with -1 for each missing place."""
    width = max(len(run) for run in runs)
    rows = []
    for run in runs:
        gap = [-1] * (width - len(run))
        rows.append([*gap, *run] if on_the_left else [*run, *gap])
    return rows


def in_row_order(stages: Iterable[Runs], device: torch.device) -> Tensor:
    """For each place of the packed row, its index among the joined outputs of `stages`."""
    places = []
    for runs in stages:
        places += runs.places
    index_of = {place: index for index, place in enumerate(places)}
    index_of.pop(-1, None)
    return torch.tensor([index_of[place] for place in sorted(index_of)], device=device)


class PackedRecurrence:
    """The `Recurrence` for one packed row. A path has a prompt's places, and a completion's."""

    def __init__(self, paths: Iterable[tuple[Places, Places]], device: torch.device) -> None:
        self._paths = paths
        self._device = device

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        prompts, completions, parents, results = self._plan
        first, states = prompts(scan, inputs, None)
        second, _ = completions(scan, inputs, states.index_select(0, parents))
        return torch.cat(first + second).index_select(0, results)[None]

    @cached_property
    def _plan(self) -> tuple[Runs, Runs, Tensor, Tensor]:
        """The prompts, the completions, each completion's prompt, and the results' order."""
        device = self._device
        prompt_numbers: dict[Places, int] = {}
        own_places = []
        parents = []
        for prompt, own in dict.fromkeys(self._paths):
            number = prompt_numbers.setdefault(prompt, len(prompt_numbers))
            if own:
                own_places.append(own)
                parents.append(number)
        prompts = Runs(list(prompt_numbers), "left", device)
        completions = Runs(own_places, "right", device)
        parent_numbers = torch.tensor(parents, dtype=torch.long, device=device)
        return prompts, completions, parent_numbers, in_row_order([prompts, completions], device)


def check_scan(fast: Scan, plain: Scan, like: Sequence[Tensor]) -> None:
    """Raises unless two versions give the same outputs, states and, if they are on, gradients.

    The tokens come from `like`, a real call's inputs, since each kind of layer has its own ranges
    of valid values.
    """
    trains = torch.is_grad_enabled()
    rows, tokens = like[0].shape[:2]
    length = _CHECKED_TOKENS if trains or tokens > 1 else 1
    with with_own_graph(), torch.set_grad_enabled(trains):
        picked = torch.arange(2 * length, device=like[0].device) % (rows * tokens)
        inputs = [
            x.detach().flatten(0, 1)[picked].unflatten(0, (2, length)).requires_grad_(trains)
            for x in like
        ]
        state = plain(inputs, None, True)[1].detach().clone().requires_grad_(trains)

        def results(scan: Scan) -> list[Tensor]:
            output, end = (x.float() for x in scan(inputs, state, True))
            if not trains:
                return [output, end]
            loss = _test_loss(output) + _test_loss(end)
            return [output, end, *torch.autograd.grad(loss, [*inputs, state])]

        tolerance = 8 * max(torch.finfo(like[0].dtype).eps, 2**-10)  # Kernels round fp32 to TF32.
        for ours, theirs in zip(results(fast), results(plain), strict=True):
            distance = (ours.float() - theirs.float()).norm()
            error = (distance / theirs.float().norm().clamp(min=1e-12)).item()
            if not error <= tolerance:
                raise ValueError(f"a result or a gradient is off by {error:.1%}")


def _test_loss(x: Tensor) -> Tensor:
    """A loss whose gradient differs for each value, and does not grow with the scale of `x`."""
    return (x * x.detach().flip(0)).mean() / x.detach().square().mean().clamp(min=1e-12)
