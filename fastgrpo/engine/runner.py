"""Runs the model for the built-in engine, and owns its KV cache, copies of weights and graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.engine.cache import KVCache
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
# On a CPU the same copies of weights serve any batch up to this width. Starting there saves making
# them again while a small batch grows.
LEAST_CPU_WIDTH = 16


class Runner:
    """Everything is made when it is first needed, and made again only when a batch outgrows it.

    `room` is the memory that it may take. `rotations` take the place of the model's rotary
    embeddings in the decode step.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        room: int,
        fused_dtype: torch.dtype | None,
        graphs: Callable[[], AbstractContextManager[Capture]] | None,
        rotations: fusing.Forwards,
        race: Race | None,
    ) -> None:
        self._model = model
        self._fused_dtype = fused_dtype
        self._graphs = graphs
        self._rotations = rotations
        self._race = race
        self._cleanup = ExitStack()
        self._room = room
        self._first_room = room
        self._width = 0  # the most rows that the forward pass and the decoder are made for
        self._forward: DecodeForward | None = None
        self._decoder: Decoder | None = None
        with self._fused_layers():
            self._options, per_token, per_row, self._vocabulary = observe(model)
        if model.device.type == "cpu" and model.dtype == torch.float32:
            # A CPU's attention is quickest in fp32, so the cache has that type under autocast too.
            per_token = [x.float() for x in per_token]
        self.cache = KVCache(per_token, model.device)
        self.states = StateCache(per_row, model.device)

    @property
    def nbytes(self) -> int:
        parts = (self.cache, self.states, self._forward, self._decoder)
        return sum(part.nbytes for part in parts if part)

    @property
    def most_rows(self) -> int:
        """Their logits and recurrent states may take half of the room."""
        bytes_per_row = self._vocabulary * SAMPLER_BYTES_PER_LOGIT + self.states.page_bytes
        return max(1, self._room // 2 // bytes_per_row)

    def most_pages(self, rows: int) -> int:
        """The size that the cache may grow to while `rows` rows run."""
        copies = self._forward.nbytes if self._forward else 0
        room = self._room - copies - self._row_bytes(rows)
        return max(self.cache.pages, room // self.cache.page_bytes)

    def resume(self, room: int, *, trained: bool) -> None:
        """Go on after other code has used the model. `room` is what is free now."""
        self._room = min(self._first_room, self.nbytes + room)
        if self._forward is None:
            # Without copies of its own, a graph reads autocast's casts of the weights, and those
            # are gone.
            is_valid = False
        elif trained:
            is_valid = self._forward.refresh()
        else:
            is_valid = self._forward.is_reusable()
        if not is_valid:
            self.end_graphs()
            self._forward = None

    def end_graphs(self) -> None:
        self._decoder = None
        self._cleanup.close()

    def reserve(self, pages: int, rows: Sequence[Row], limit: int) -> None:
        """Make the cache at least `pages` long, with space for `rows` to grow, up to `limit`."""
        if pages <= self.cache.pages:
            return
        self.end_graphs()
        ahead = max(pages, PAGES_AHEAD * len(rows))
        wanted = min(pages + ahead, _pages_at_most(rows))
        wanted = max(wanted, self.cache.pages * 5 // 4)
        self.cache.grow(max(pages, min(limit, wanted)))

    def reserve_slots(self, slots: int) -> None:
        if self.states.tensors and slots > self.states.pages:
            self.end_graphs()
            rows = min(captured_size(slots - 1), self.most_rows)
            self.states.grow(max(slots, 1 + rows))

    def prefill(self, prefills: Sequence[Prefill]) -> Tensor:
        """Cache the tokens in one forward pass. Returns the logits that follow each prefill."""
        ids: list[int] = []
        positions: list[int] = []
        last_places = []
        pieces = []
        for prefill in prefills:
            span = range(prefill.start, len(prefill.ids))
            pieces.append((prefill.ids, span, len(ids)))
            ids += prefill.ids[prefill.start :]
            positions += span
            last_places.append(len(ids) - 1)
        tensor = partial(torch.tensor, device=self._model.device)
        inputs = forward.ModelInput(
            input_ids=tensor([ids]),
            position_ids=tensor([positions]),
            attention=self.cache.prefilling(prefills),
            keep=tensor(last_places),
            recurrence=self.states.prefilling(prefills),
            images=after_images(pieces),
        )
        with self._fused_layers():
            return forward.logits(self._model, inputs)

    def decoder(self, batch: DecodeBatch) -> Decoder:
        """A decoder that can run `batch`. If the last one can, it is kept, with its graphs."""
        self._widen(len(batch.rows))
        params = batch.rows[0].params
        last = self._decoder
        if last and sample_alike(last.params, params) and len(batch.table) <= last.entries:
            return last

        self.end_graphs()
        if self._fused_dtype and not self._forward:
            budget = self._budget_for_copies(batch.rows, self._fused_dtype)
            self._forward = decode_forward(self._model, self._options, budget)
        logits = self._forward or partial(forward.logits, self._model)
        capture = self._cleanup.enter_context(self._graphs()) if self._graphs else None
        self._decoder = Decoder(
            partial(_with_forwards, self._rotations, logits),
            self.cache,
            self.states,
            params,
            vocabulary=self._vocabulary,
            width=self._width,
            entries=2 * max(len(batch.table), self.cache.pages),
            capture=capture,
            shifts=has_towers(self._model.config),
        )
        return self._decoder

    def _widen(self, rows: int) -> None:
        """Drop the decoder and the copies of weights, if they were made for fewer rows."""
        width = captured_size(rows)
        if self.cache.device.type == "cpu":
            width = max(width, LEAST_CPU_WIDTH)
        if width > self._width:
            self.end_graphs()
            self._forward = None
            self._width = width

    def _budget_for_copies(self, rows: Sequence[Row], dtype: torch.dtype) -> Budget:
        """The cache may claim what its rows need, up to half of the room. Copies get the rest."""
        needed = _pages_at_most(rows) * self.cache.page_bytes
        for_cache = max(self.cache.nbytes, min(needed, self._room // 2))
        room = self._room - self._row_bytes(self._width) - for_cache
        batch_sizes = sorted({captured_size(size) for size in range(1, self._width + 1)})
        return Budget(dtype, batch_sizes, room, self._race)

    def _fused_layers(self) -> AbstractContextManager[None]:
        forwards = fusing.for_sequences(self._model) if self._fused_dtype else {}
        return fusing.swapped(forwards)

    def _row_bytes(self, rows: int) -> int:
        """What `rows` rows need whatever their lengths."""
        for_sampler = rows * self._vocabulary * SAMPLER_BYTES_PER_LOGIT
        for_states = max(rows, self.states.pages) * self.states.page_bytes
        return for_sampler + for_states


def _with_forwards(forwards: fusing.Forwards, logits: Logits, inputs: forward.ModelInput) -> Tensor:
    with fusing.swapped(forwards):
        return logits(inputs)


def _pages_at_most(rows: Sequence[Row]) -> int:
    """The size that the cache would need if every row ran to its limit."""
    prompts = {row.request.prompt_ids for row in rows}
    return 1 + sum(len(prompt) for prompt in prompts) + sum(row.limit for row in rows)
