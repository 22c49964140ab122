"""Runs the model for the built-in engine, and owns all its memory: the KV cache, copies of weights, and graphs."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.costs import CPU_DRAWS
from fastgrpo.engine.decoder import DecodeBatch, Decoder
from fastgrpo.engine.graphs import Capture, captured_size
from fastgrpo.engine.rows import Row
from fastgrpo.engine.sampler import sample_alike
from fastgrpo.engine.scheduler import Prefill
from fastgrpo.engine.slots import StateCache
from fastgrpo.layers import forward, fusing
from fastgrpo.layers.decoding import DecodeForward, Logits, decode_forward
from fastgrpo.layers.image_tokens import after_images
from fastgrpo.layers.products import Budget, Race
from fastgrpo.layers.states import observe
from fastgrpo.patches.architecture import has_towers

SAMPLER_BYTES_PER_LOGIT = 32
PAGES_AHEAD = 256  # for each row when the cache grows, since every growth ends the graphs


class Runner:
    """Everything is made when it is first needed, and made again only when a batch outgrows it."""

    def __init__(
        self,
        model: PreTrainedModel,
        room: int,
        fused_dtype: torch.dtype | None,
        graphs: Callable[[], AbstractContextManager[Capture]] | None,
        rotations: fusing.Forwards,
        race: Race | None,
    ) -> None:
        """`rotations` take the place of the model's rotary embeddings in the decode step."""
        self._model = model
        self._fused_dtype = fused_dtype
        self._graphs = graphs
        self._rotations = rotations
        self._race = race
        self._cleanup = ExitStack()
        self._room = self._first_room = room
        self._width = 0  # the most draws that the forward pass and the decoder are made for
        self._forward: DecodeForward | None = None
        self._decoder: Decoder | None = None
        with self._fused_layers():
            self._options, per_token, per_row, self._vocabulary = observe(model)
        if model.device.type == "cpu" and model.dtype == torch.float32:
            per_token = [
                x.float() for x in per_token
            ]  # Under autocast too, since attention is quickest so there.
        self.cache, self.states = (
            KVCache(per_token, model.device),
            StateCache(per_row, model.device),
        )

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.cache, self.states, self._forward, self._decoder) if part
        )

    @property
    def most_rows(self) -> int:
        """Their logits and recurrent states may take half of the room."""
        return max(
            1,
            self._room
            // 2
            // (self._vocabulary * SAMPLER_BYTES_PER_LOGIT + self.states.page_bytes),
        )

    def most_pages(self, rows: int) -> int:
        """The size that the cache may grow to while `rows` rows run."""
        copies = self._forward.nbytes if self._forward else 0
        return max(
            self.cache.pages, (self._room - copies - self._row_bytes(rows)) // self.cache.page_bytes
        )

    def resume(self, room: int, *, trained: bool) -> None:
        """Go on after other code has used the model. `room` is what is free now."""
        self._room = min(self._first_room, self.nbytes + room)
        # Without copies of its own, a graph reads autocast's casts of the weights, and those are gone.
        if not (
            self._forward and (self._forward.refresh() if trained else self._forward.is_reusable())
        ):
            self.end_graphs()
            self._forward = None

    def end_graphs(self) -> None:
        self._decoder = None
        self._cleanup.close()

    def reserve(self, pages: int, rows: Sequence[Row], limit: int) -> None:
        """Make the cache at least `pages` long, with space for `rows` to grow."""
        if pages > self.cache.pages:
            self.end_graphs()
            ahead = min(pages + max(pages, PAGES_AHEAD * len(rows)), _pages_at_most(rows))
            self.cache.grow(max(pages, min(limit, max(ahead, self.cache.pages * 5 // 4))))

    def reserve_slots(self, slots: int) -> None:
        if self.states.tensors and slots > self.states.pages:
            self.end_graphs()
            self.states.grow(max(slots, 1 + min(captured_size(slots - 1), self.most_rows)))

    def prefill(self, prefills: Sequence[Prefill]) -> Tensor:
        """Cache the tokens in one forward pass. Returns the logits that follow each of `prefills`."""
        tensor = partial(torch.tensor, device=self._model.device)
        spans = [range(each.start, len(each.ids)) for each in prefills]
        starts = list(itertools.accumulate(map(len, spans), initial=0))
        inputs = forward.ModelInput(
            input_ids=tensor([[token for each in prefills for token in each.ids[each.start :]]]),
            position_ids=tensor([[place for span in spans for place in span]]),
            attention=self.cache.prefilling(prefills),
            keep=tensor([end - 1 for end in starts[1:]]),
            recurrence=self.states.prefilling(prefills),
            images=after_images(zip((each.ids for each in prefills), spans, starts, strict=False)),
        )
        with self._fused_layers():
            return forward.logits(self._model, inputs)

    def decoder(self, batch: DecodeBatch) -> Decoder:
        """A decoder that can run `batch`: the last one, with its graphs, if that can."""
        # On a CPU a wider batch needs no more copies, so there is space for drafts from the start.
        least = CPU_DRAWS if self.cache.device.type == "cpu" else 1
        params, width = batch.draws[0][1].params, captured_size(max(len(batch.draws), least))
        if width > self._width:
            self.end_graphs()
            self._forward, self._width = None, width
        last = self._decoder
        if last and sample_alike(last.params, params) and len(batch.table) <= last.entries:
            return last
        self.end_graphs()
        if self._fused_dtype and not self._forward:
            # The cache keeps a claim to what its rows may need, up to half of the room. Copies may take the rest.
            claim = (
                _pages_at_most([twin.row for lane in batch.lanes for twin in lane.twins])
                * self.cache.page_bytes
            )
            left = (
                self._room
                - self._row_bytes(self._width)
                - max(self.cache.nbytes, min(claim, self._room // 2))
            )
            sizes = sorted({captured_size(rows) for rows in range(1, self._width + 1)})
            budget = Budget(self._fused_dtype, sizes, left, self._race)
            self._forward = decode_forward(self._model, self._options, budget)
        logits = partial(
            _with_forwards, self._rotations, self._forward or partial(forward.logits, self._model)
        )
        capture = self._cleanup.enter_context(self._graphs()) if self._graphs else None
        entries = 2 * max(len(batch.table), self.cache.pages)
        sizes_and_graphs, shifts = (
            (self._vocabulary, self._width, entries, capture),
            has_towers(self._model.config),
        )
        self._decoder = Decoder(
            logits, self.cache, self.states, params, *sizes_and_graphs, shifts=shifts
        )
        return self._decoder

    def _fused_layers(self) -> AbstractContextManager[None]:
        return fusing.swapped(fusing.for_sequences(self._model) if self._fused_dtype else {})

    def _row_bytes(self, rows: int) -> int:
        """What `rows` rows need whatever their lengths."""
        return (
            rows * self._vocabulary * SAMPLER_BYTES_PER_LOGIT
            + max(rows, self.states.pages) * self.states.page_bytes
        )


def _with_forwards(forwards: fusing.Forwards, logits: Logits, inputs: forward.ModelInput) -> Tensor:
    with fusing.swapped(forwards):
        return logits(inputs)


def _pages_at_most(rows: Sequence[Row]) -> int:
    """If every row ran to its limit."""
    return (
        1 + sum(map(len, {row.request.prompt_ids for row in rows})) + sum(row.limit for row in rows)
    )
