"""Runs the layers that carry a state from token to token, such as a convolution or a recurrence, over a packed row.

Attention can look a shared prompt up. These layers cannot, so each prompt is scanned once, and its last state is
handed to each of its completions. The state stays in the autograd graph, so the gradient reaches the prompt through it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.attention import SHORT
from fastgrpo.kernels.selfcheck import with_own_graph

# Takes a layer's inputs, each [rows, tokens, ...], the state before them, and whether the state after them is needed.
# Returns the outputs and that state. A state of None is empty, and inputs of zero leave it so.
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


class Runs:
    """Scans runs of places in a packed row. Those of a similar length go through the layer together.

    Padding on the left suits runs from an empty state, and padding on the right those whose last state is not needed.
    """

    def __init__(
        self,
        runs: Sequence[Sequence[int]],
        padding: Literal["left", "right"] | None,
        device: torch.device,
    ):
        members_by_length: dict[int, list[int]] = defaultdict(list)
        for number, run in enumerate(runs):
            members_by_length[
                (max(len(run), SHORT) - 1).bit_length() if padding else len(run)
            ].append(number)
        self.places: list[int] = []  # the place of each output, or -1 for padding
        self._blocks, self._needs_ends = list[_Block](), padding != "right"
        for members in members_by_length.values():
            width = max(len(runs[number]) for number in members)
            rows = [(runs[number], [-1] * (width - len(runs[number]))) for number in members]
            padded = [[*gap, *run] if padding == "left" else [*run, *gap] for run, gap in rows]
            places, has_gaps = (
                torch.tensor(padded, device=device),
                padding == "left" and any(gap for _, gap in rows),
            )
            numbers = torch.tensor(members, device=device)
            self._blocks.append(
                _Block(numbers, places.clamp(min=0), places < 0 if has_gaps else None)
            )
            self.places += (place for row in padded for place in row)
        order = [number for members in members_by_length.values() for number in members]
        self._order = torch.tensor(order, dtype=torch.long).argsort().to(device)

    def __call__(
        self, scan: Scan, inputs: Sequence[Tensor], starts: Tensor | None
    ) -> tuple[list[Tensor], Any]:
        """The outputs, in parts that match `places` when joined, and each run's last state if that is needed."""
        outputs, ends = [], []
        for members, places, padding in self._blocks:
            gathered = [
                x[0].index_select(0, places.flatten()).unflatten(0, places.shape) for x in inputs
            ]
            if padding is not None:
                gathered = [
                    x.masked_fill(padding.view(*padding.shape, *[1] * (x.ndim - 2)), 0)
                    for x in gathered
                ]
            output, end = scan(
                gathered,
                None if starts is None else starts.index_select(0, members),
                self._needs_ends,
            )
            outputs.append(output.flatten(0, 1))
            ends.append(end)
        return outputs, torch.cat(ends).index_select(
            0, self._order
        ) if ends and self._needs_ends else None


def in_row_order(stages: Iterable[Runs], device: torch.device) -> Tensor:
    """For each place of the packed row, where its result is among the joined outputs of `stages`."""
    found = {
        place: index
        for index, place in enumerate(place for runs in stages for place in runs.places)
    }
    return torch.tensor([found[place] for place in sorted(found.keys() - {-1})], device=device)


class PackedRecurrence:
    """The `Recurrence` for one packed row. Each of `paths` has the places of a prompt, and those of a completion."""

    def __init__(self, paths: Iterable[tuple[Places, Places]], device: torch.device) -> None:
        self._paths, self._device = paths, device

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        prompts, completions, parents, results = self._plan
        first, states = prompts(scan, inputs, None)
        second, _ = completions(scan, inputs, states.index_select(0, parents))
        return torch.cat(first + second).index_select(0, results)[None]

    @cached_property
    def _plan(self) -> tuple[Runs, Runs, Tensor, Tensor]:
        paths, device = dict.fromkeys(self._paths), self._device
        numbers = {
            prompt: number
            for number, prompt in enumerate(dict.fromkeys(prompt for prompt, _ in paths))
        }
        branches = [(numbers[prompt], own) for prompt, own in paths if own]
        stages = (
            Runs(list(numbers), "left", device),
            Runs([own for _, own in branches], "right", device),
        )
        parents = torch.tensor([parent for parent, _ in branches], dtype=torch.long, device=device)
        return *stages, parents, in_row_order(stages, device)


def check_scan(fast: Scan, plain: Scan, like: Sequence[Tensor]) -> None:
    """Two versions give the same outputs, states and, if gradients are on, the same gradient through the first state.

    The tokens come from `like`, a real call's inputs, since each kind of layer has its own ranges of valid values.
    """
    trains, (rows, tokens) = torch.is_grad_enabled(), like[0].shape[:2]
    length = _CHECKED_TOKENS if trains or tokens > 1 else 1
    with with_own_graph(), torch.set_grad_enabled(trains):
        picked = torch.arange(2 * length, device=like[0].device) % (rows * tokens)
        inputs = [
            x.detach().flatten(0, 1)[picked].unflatten(0, (2, length)).requires_grad_(trains)
            for x in like
        ]
        state = plain(inputs, None, True)[1].detach().clone().requires_grad_(trains)

        def results(scan: Scan) -> list[Tensor]:
            found = [x.float() for x in scan(inputs, state, True)]
            total = sum(
                (x * x.detach().flip(0)).mean() / x.detach().square().mean().clamp(min=1e-12)
                for x in found
            )
            return [*found, *torch.autograd.grad(total, [*inputs, state])] if trains else found  # type: ignore[arg-type]

        for ours, theirs in zip(results(fast), results(plain), strict=True):
            error = (
                (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-12)
            ).item()
            if not error <= 8 * max(
                torch.finfo(like[0].dtype).eps, 2**-10
            ):  # Kernels round fp32 to TF32.
                raise ValueError(f"a result or a gradient is off by {error:.1%}")
