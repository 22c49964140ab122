"""The built-in engine's decode step. All its state is on the device, in tensors of fixed shapes.

So it never waits for the host, and can be captured. The host looks at the tokens after several steps, and throws away
those that a row wrote after its end.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from fastgrpo.modeling import forward
from fastgrpo.modeling.decoding import Logits
from fastgrpo.rollout.cache import KVCache
from fastgrpo.rollout.graphs import Recorder, Step
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.sampler import sample, seen_mask

STEPS_BETWEEN_LOOKS = 8


class Seat(NamedTuple):
    """A running row, and the first places of its prompt and of its own tokens in the cache."""

    row: Row
    prompt_start: int
    own_start: int


def captured_size(rows: int, slots: int) -> int:
    """A graph is recorded for each power of two of rows, and for the full batch."""
    return min(1 << (rows - 1).bit_length(), slots)


class Decoder:
    def __init__(
        self, logits: Logits, cache: KVCache, params: SamplingParams, vocabulary: int, recorder: Recorder | None
    ) -> None:
        self._logits, self._cache, self._params, self._recorder = logits, cache, params, recorder
        self._recorded: dict[int, Step] = {}  # by batch size
        zeros, slots = partial(torch.zeros, device=cache.tensors[0].device), cache.layout.slots
        self._rows = zeros(5, slots, dtype=torch.long)  # what `decode_attention` takes, and the latest tokens
        self._turn = zeros(1, dtype=torch.long)
        self._uniforms = zeros(STEPS_BETWEEN_LOOKS, slots, dtype=torch.float64)
        self._tokens = zeros(STEPS_BETWEEN_LOOKS, slots, dtype=torch.long)
        self._logprobs = zeros(STEPS_BETWEEN_LOOKS, slots, dtype=torch.float32)
        self._seen = zeros(slots, vocabulary, dtype=torch.bool) if params.repetition_penalty != 1 else None

    def run(self, seats: Sequence[Seat]) -> list[list[tuple[int, float]]]:
        """A few more tokens for each row, with their log-probs. No row goes past its limit."""
        steps = min(STEPS_BETWEEN_LOOKS, *(seat.row.limit - len(seat.row.token_ids) for seat in seats))
        self.seat(seats, steps)
        layout, longest = self._cache.layout, max(seat.row.length for seat in seats)
        for done in range(steps):
            if self._recorder is None:
                self.step(len(seats), longest + done)
            elif (size := captured_size(len(seats), layout.slots)) in self._recorded:
                self._recorded[size]()
            else:
                self._recorded[size] = self._recorder(
                    partial(self.step, size, layout.prompt_length + layout.slot_length)
                )
        tokens, logprobs = (x[:steps, : len(seats)].T.tolist() for x in (self._tokens, self._logprobs))
        return [list(zip(*row, strict=True)) for row in zip(tokens, logprobs, strict=True)]

    def seat(self, seats: Sequence[Seat], steps: int) -> None:
        layout = self._cache.layout
        rows = [[start, len(row.prompt_ids), own, row.length - 1, row.token_ids[-1]] for row, start, own in seats]
        rows += [[0, 0, layout.places - layout.spare, 0, 0]] * (layout.slots - len(seats))
        self._rows.copy_(torch.tensor(rows).T)
        uniforms = [[seat.row.generator.random() for seat in seats] for _ in range(steps)]
        self._uniforms[:steps, : len(seats)].copy_(torch.tensor(uniforms, dtype=torch.float64))
        self._turn.zero_()
        if self._seen is not None:
            self._seen[: len(seats)] = seen_mask(
                [seat.row.seen for seat in seats], self._seen.shape[1], self._seen.device
            )

    def step(self, size: int, longest: int) -> None:
        """One more token for each of the first `size` rows."""
        rows, seen = self._rows[:, :size], None if self._seen is None else self._seen[:size]
        inputs = forward.ModelInput(rows[4, :, None], rows[3, :, None], self._cache.decoding(rows[:4], longest))
        uniforms = self._uniforms.index_select(0, self._turn)[0, :size]
        tokens, logprobs = sample(self._logits(inputs), self._params, uniforms, seen)

        self._tokens[:, :size].index_copy_(0, self._turn, tokens[None])
        self._logprobs[:, :size].index_copy_(0, self._turn, logprobs[None])
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        rows[4].copy_(tokens)
        rows[3].add_(1)
        self._turn.add_(1)
