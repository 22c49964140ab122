"""Decodes a few tokens for each running row, with all its state in tensors of fixed shapes.

So decoding never waits for the host, and a CUDA graph can capture it. The host reads the tokens
only afterwards, and drops those that a row wrote after its end.
"""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.graphs import Capture, Work, captured_size
from fastgrpo.engine.pages import SPARE_PAGE
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import MOST_STOP_TOKENS, Row
from fastgrpo.engine.sampler import sample, seen_mask, suppressed_ids
from fastgrpo.engine.scheduler import TOKENS_PER_STEP, RunningRow
from fastgrpo.engine.slots import StateCache
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.layers.decoding import Logits
from fastgrpo.layers.forward import ModelInput

# Rows with the same state. Their next input is run once, and each samples from its logits.
Lane = list[RunningRow]

# An input has seven fields. The first four are those of `Contexts.rows`: where the prompt starts
# in the page table, the prompt's length, where the row's own pages start, and the position.
_CONTEXT = slice(0, 4)
_POSITION = 3
_TOKEN = 4
_SLOT = 5
_POSITION_SHIFT = 6
_FIELDS = 7


class Shape(NamedTuple):
    """All that a graph of the decode step fixes."""

    inputs: int  # tokens that go through the model
    longest: int  # Every position is less than this.
    draws: int | None = None  # tokens that are sampled, unless that is one for each input


class DecodeBatch:
    """What the device needs to decode `count` tokens. If a lane has several rows, `count` is 1."""

    def __init__(self, lanes: Sequence[Lane], count: int) -> None:
        self.lanes = lanes
        self.count = count
        # The page table begins with the pages of the dummy rows.
        self.table = array("i", [SPARE_PAGE] * TOKENS_PER_STEP)
        self.inputs: list[tuple[int, ...]] = []  # one for each lane
        self.rows: list[Row] = []
        self.sources: list[int] = []  # for each row, the input whose logits it samples from
        self._prompt_starts: dict[int, int] = {}  # in the table, by the prompt's last page
        for index, lane in enumerate(lanes):
            self._add_input(lane[0])
            for running in lane:
                self.rows.append(running.row)
                self.sources.append(index)

    def _add_input(self, running: RunningRow) -> None:
        row, pages, shared, slot = running
        last_prompt_page = pages[shared - 1] if shared else SPARE_PAGE
        if last_prompt_page not in self._prompt_starts:
            self._prompt_starts[last_prompt_page] = len(self.table)
            self.table += pages[:shared]
        context = (self._prompt_starts[last_prompt_page], shared, len(self.table), row.length - 1)
        self.inputs.append((*context, row.last_token, slot, row.position_shift or 0))
        self.table += pages[shared:]


class Decoder:
    """Runs batches of up to `width` rows, whose page tables have up to `entries` entries.

    Adding each row's `position_shift` takes a launch, so that is done only with `shifts`.
    """

    def __init__(
        self,
        logits: Logits,
        cache: KVCache,
        states: StateCache,
        params: SamplingParams,
        *,
        vocabulary: int,
        width: int,
        entries: int,
        capture: Capture | None,
        shifts: bool = False,
    ) -> None:
        self.params = params
        self.entries = entries
        self._logits = logits
        self._cache = cache
        self._states = states
        self._capture = capture
        self._shifts = shifts
        self._graphs: dict[Shape, Work] = {}

        zeros = partial(torch.zeros, device=cache.device)
        self._table = zeros(entries, dtype=torch.int32)
        self._inputs = zeros(_FIELDS, width, dtype=torch.long)
        self._sources = zeros(width, dtype=torch.long)
        self._decoded = zeros(1, dtype=torch.long)  # tokens so far in this run
        self._uniforms = zeros(TOKENS_PER_STEP, width, dtype=torch.float64)
        self._tokens = zeros(TOKENS_PER_STEP, width, dtype=torch.long)
        self._logprobs = zeros(TOKENS_PER_STEP, width, dtype=torch.float32)
        self._seen: Tensor | None = None
        if params.repetition_penalty != 1:
            self._seen = zeros(width, vocabulary, dtype=torch.bool)
        self._stop_tokens: Tensor | None = None
        if states.tensors:
            self._stop_tokens = zeros(width, MOST_STOP_TOKENS, dtype=torch.long)
        self._suppressed = suppressed_ids(params, cache.device)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    def run(self, batch: DecodeBatch) -> list[tuple[Row, list[tuple[int, float]]]]:
        """Each row's next tokens, with their log-probs."""
        shape = self._shape(batch)
        self._copy_inputs(batch, shape)
        self._copy_sampler_state(batch)
        for _ in range(batch.count):
            if self._capture is None:
                self.decode_token(shape)
            elif shape in self._graphs:
                self._graphs[shape]()
            else:
                self._graphs[shape] = self._capture(partial(self.decode_token, shape))

        tokens = self._tokens[: batch.count, : len(batch.rows)].T.tolist()
        logprobs = self._logprobs[: batch.count, : len(batch.rows)].T.tolist()
        results = []
        for row, row_tokens, row_logprobs in zip(batch.rows, tokens, logprobs, strict=True):
            results.append((row, list(zip(row_tokens, row_logprobs, strict=True))))
        return results

    def _shape(self, batch: DecodeBatch) -> Shape:
        """It follows from the batch alone, since the shape decides how sums are rounded."""
        inputs = len(batch.inputs)
        draws = len(batch.rows)
        if self._capture is None:
            longest = max(fields[_POSITION] for fields in batch.inputs) + batch.count
        else:  # Sizes are rounded up, so that few graphs are needed.
            inputs = captured_size(inputs)
            draws = captured_size(draws)
            full_length = max(row.length + row.remaining for row in batch.rows)
            longest = 1 << (full_length - 1).bit_length()
        if len(batch.rows) == len(batch.inputs):
            return Shape(inputs, longest)
        return Shape(inputs, longest, draws)

    def _copy_inputs(self, batch: DecodeBatch, shape: Shape) -> None:
        self._table[: len(batch.table)].copy_(torch.frombuffer(batch.table, dtype=torch.int32))
        dummies = [(0,) * _FIELDS] * (shape.inputs - len(batch.inputs))
        self._inputs[:, : shape.inputs].copy_(torch.tensor(batch.inputs + dummies).T)
        if shape.draws:
            sources = batch.sources + [0] * (shape.draws - len(batch.sources))
            self._sources[: shape.draws].copy_(torch.tensor(sources))

    def _copy_sampler_state(self, batch: DecodeBatch) -> None:
        rows = batch.rows
        uniforms = torch.tensor([row.uniforms(batch.count) for row in rows], dtype=torch.float64)
        self._uniforms[: batch.count, : len(rows)].copy_(uniforms.T)
        self._decoded.zero_()
        if self._stop_tokens is not None:
            stop_tokens = [_padded_stop_tokens(row) for row in rows]
            self._stop_tokens[: len(rows)].copy_(torch.tensor(stop_tokens))
        if self._seen is not None:
            seen = [row.seen for row in rows]
            self._seen[: len(rows)] = seen_mask(seen, self._seen.shape[1], self._seen.device)

    def decode_token(self, shape: Shape) -> None:
        """One forward pass and its draws. The tokens that it draws are the inputs of the next."""
        inputs = self._inputs[:, : shape.inputs]
        draws = shape.draws or shape.inputs
        logits = self._logits(self._model_input(inputs, shape.longest))
        if shape.draws:
            logits = logits.index_select(0, self._sources[:draws])
        seen = None if self._seen is None else self._seen[:draws]
        uniforms = self._uniforms.index_select(0, self._decoded)[0, :draws]
        tokens, logprobs = sample(logits, self.params, uniforms, seen, self._suppressed)

        self._tokens[:, :draws].index_copy_(0, self._decoded, tokens[None])
        self._logprobs[:, :draws].index_copy_(0, self._decoded, logprobs[None])
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        if self._stop_tokens is not None:
            # A row that has ended moves to the spare slot, to keep its states for its next turn.
            has_ended = (self._stop_tokens[:draws] == tokens[:, None]).any(1)
            inputs[_SLOT].masked_fill_(has_ended, SPARE_PAGE)
        inputs[_TOKEN].copy_(tokens[: shape.inputs])
        inputs[_POSITION].add_(1)
        self._decoded.add_(1)

    def _model_input(self, inputs: Tensor, longest: int) -> ModelInput:
        positions = inputs[_POSITION]
        if self._shifts:
            positions = positions + inputs[_POSITION_SHIFT]
        return ModelInput(
            input_ids=inputs[_TOKEN, :, None],
            position_ids=positions[:, None],
            attention=self._cache.decoding(Contexts(self._table, inputs[_CONTEXT], longest)),
            recurrence=self._states.decoding(inputs[_SLOT]),
        )


def _padded_stop_tokens(row: Row) -> list[int]:
    return row.stop_tokens + [-1] * (MOST_STOP_TOKENS - len(row.stop_tokens))
