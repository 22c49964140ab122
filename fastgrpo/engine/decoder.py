"""Decodes a few tokens for each running row. All its state is on the device, in tensors of fixed shapes.

So decoding never waits for the host, and a CUDA graph can capture it. The host reads the tokens only afterwards, and
drops those that a row wrote after its end, or after a drafted token that turned out wrong.
"""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.graphs import Capture, Work, captured_size
from fastgrpo.engine.pages import SPARE_PAGE
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import MOST_STOP_TOKENS, Row
from fastgrpo.engine.sampler import sample, seen_mask, suppressed_ids
from fastgrpo.engine.scheduler import TOKENS_PER_STEP, RunningRow
from fastgrpo.engine.slots import StateCache
from fastgrpo.engine.types import TokenIds
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.layers import forward
from fastgrpo.layers.decoding import Logits

_FIELDS = 7  # of each of `DecodeBatch.inputs`


class Lane(NamedTuple):
    """Rows with the same state, whose next input is run once. `draft` guesses the tokens that follow it."""

    twins: Sequence[RunningRow]
    draft: TokenIds = ()


class Shape(NamedTuple):
    """All that a graph of the decode step fixes."""

    inputs: int  # tokens that go through the model
    longest: int
    draws: int | None = None  # tokens that are sampled, unless that is one for each input
    has_drafts: bool = False


class DecodeBatch:
    """What the device needs to decode `count` tokens. With twins or drafts, that can only be one."""

    def __init__(self, lanes: Sequence[Lane], count: int) -> None:
        self.lanes, self.count = lanes, count
        self.table = array(
            "i", [SPARE_PAGE] * TOKENS_PER_STEP
        )  # It begins with the pages of the dummy rows.
        self.inputs: list[
            tuple[int, ...]
        ] = []  # the `rows` of `Contexts`, the token, its slot, its position's shift
        self.draws: list[
            tuple[int, Row, TokenIds]
        ] = []  # the input, the row, and the drafted tokens that come first
        prompts: dict[int, int] = {}  # where each starts in the table, by its last page
        for twins, draft in lanes:
            row, pages, shared, slot = twins[0]
            if (last := pages[shared - 1] if shared else SPARE_PAGE) not in prompts:
                prompts[last] = len(self.table)
                self.table += pages[:shared]
            steps = range(len(draft) + 1)
            self.draws += [
                (len(self.inputs) + step, twin.row, draft[:step])
                for twin in twins
                for step in steps
            ]
            tokens = enumerate((row.last_token, *draft), row.length - 1)
            context = prompts[last], shared, len(self.table)
            self.inputs += [
                (*context, position, token, slot, row.position_shift or 0)
                for position, token in tokens
            ]
            self.table += pages[shared:]


class Decoder:
    """It takes batches of up to `width` draws, whose tables have up to `entries` entries.

    Adding each row's `position_shift` takes a launch, so that is done only with `shifts`.
    """

    def __init__(
        self,
        logits: Logits,
        cache: KVCache,
        states: StateCache,
        params: SamplingParams,
        vocabulary: int,
        width: int,
        entries: int,
        capture: Capture | None,
        *,
        shifts: bool = False,
    ) -> None:
        self.params, self.entries, self._cache, self._logits, self._capture = (
            params,
            entries,
            cache,
            logits,
            capture,
        )
        self._states, self._shifts = states, shifts
        self._graphs: dict[Shape, Work] = {}
        zeros = partial(torch.zeros, device=cache.device)
        self._table = zeros(entries, dtype=torch.int32)
        self._inputs, self._sources = (
            zeros(_FIELDS, width, dtype=torch.long),
            zeros(width, dtype=torch.long),
        )
        self._decoded = zeros(1, dtype=torch.long)  # tokens so far in this run
        self._uniforms = zeros(TOKENS_PER_STEP, width, dtype=torch.float64)
        self._tokens = zeros(TOKENS_PER_STEP, width, dtype=torch.long)
        self._logprobs = zeros(TOKENS_PER_STEP, width, dtype=torch.float32)
        self._seen = (
            zeros(width, vocabulary, dtype=torch.bool) if params.repetition_penalty != 1 else None
        )
        self._stop_tokens = (
            zeros(width, MOST_STOP_TOKENS, dtype=torch.long) if states.tensors else None
        )
        self._suppressed = suppressed_ids(params, cache.device)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if isinstance(x, torch.Tensor))

    def run(self, batch: DecodeBatch) -> list[tuple[Row, list[tuple[int, float]]]]:
        """Each row's next tokens, with their log-probs."""
        shape = self._shape(batch)
        self._copy_to_device(batch, shape)
        for _ in range(batch.count):
            if self._capture is None:
                self.decode_token(shape)
            elif shape in self._graphs:
                self._graphs[shape]()
            else:
                self._graphs[shape] = self._capture(partial(self.decode_token, shape))
        tokens, logprobs = (
            x[: batch.count, : len(batch.draws)].T.tolist() for x in (self._tokens, self._logprobs)
        )
        drawn: dict[Row, list[tuple[int, float]]] = {}
        for (_, row, drafted), *columns in zip(batch.draws, tokens, logprobs, strict=True):
            # A draw after a draft is the one that plain decoding would make, if the row did write that draft.
            if drafted == tuple(token for token, _ in drawn.setdefault(row, [])):
                drawn[row] += zip(*columns, strict=True)
        return list(drawn.items())

    def _shape(self, batch: DecodeBatch) -> Shape:
        """It follows from the batch alone, since the shape decides how sums are rounded."""
        inputs, draws = len(batch.inputs), len(batch.draws)
        has_twins, has_drafts = draws > inputs, inputs > len(batch.lanes)
        if self._capture is None:
            longest = max(fields[3] for fields in batch.inputs) + batch.count
            return Shape(inputs, longest, draws if has_twins else None, has_drafts)
        longest = (
            1 << (max(row.length + row.remaining for _, row, _ in batch.draws) - 1).bit_length()
        )
        return Shape(
            captured_size(inputs), longest, captured_size(draws) if has_twins else None, has_drafts
        )

    def _copy_to_device(self, batch: DecodeBatch, shape: Shape) -> None:
        draws, dummies = len(batch.draws), [(0,) * _FIELDS] * (shape.inputs - len(batch.inputs))
        self._table[: len(batch.table)].copy_(torch.frombuffer(batch.table, dtype=torch.int32))
        self._inputs[:, : shape.inputs].copy_(torch.tensor(batch.inputs + dummies).T)
        if shape.draws:
            sources = [source for source, _, _ in batch.draws] + [0] * (shape.draws - draws)
            self._sources[: shape.draws].copy_(torch.tensor(sources))
        uniforms = [
            row.uniforms(len(drafted) + batch.count)[len(drafted) :]
            for _, row, drafted in batch.draws
        ]
        self._uniforms[: batch.count, :draws].copy_(torch.tensor(uniforms, dtype=torch.float64).T)
        self._decoded.zero_()
        if self._stop_tokens is not None:
            stops = [
                (row.stop_tokens + [-1] * MOST_STOP_TOKENS)[:MOST_STOP_TOKENS]
                for _, row, _ in batch.draws
            ]
            self._stop_tokens[:draws].copy_(torch.tensor(stops))
        if self._seen is not None:
            seen = [row.seen.union(drafted) for _, row, drafted in batch.draws]
            self._seen[:draws] = seen_mask(seen, self._seen.shape[1], self._seen.device)

    def decode_token(self, shape: Shape) -> None:
        """One forward pass and its draws. The tokens that it draws are the inputs of the next."""
        rows, draws = self._inputs[:, : shape.inputs], shape.draws or shape.inputs
        attention = self._cache.decoding(
            Contexts(self._table, rows[:4], shape.longest, shape.has_drafts)
        )
        positions, recurrence = (
            rows[3] + rows[6] if self._shifts else rows[3],
            self._states.decoding(rows[5]),
        )
        logits = self._logits(
            forward.ModelInput(rows[4, :, None], positions[:, None], attention, None, recurrence)
        )
        if shape.draws:
            logits = logits.index_select(0, self._sources[:draws])
        seen = None if self._seen is None else self._seen[:draws]
        uniforms = self._uniforms.index_select(0, self._decoded)[0, :draws]
        tokens, logprobs = sample(logits, self.params, uniforms, seen, self._suppressed)

        self._tokens[:, :draws].index_copy_(0, self._decoded, tokens[None])
        self._logprobs[:, :draws].index_copy_(0, self._decoded, logprobs[None])
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        if (
            self._stop_tokens is not None
        ):  # A row that has ended leaves its states as they are, for its next turn.
            rows[5].masked_fill_((self._stop_tokens[:draws] == tokens[:, None]).any(1), SPARE_PAGE)
        rows[4].copy_(tokens[: shape.inputs])
        rows[3].add_(1)
        self._decoded.add_(1)
