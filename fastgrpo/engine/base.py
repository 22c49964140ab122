"""The interface that the built-in, padded and vLLM engines share, and `generate` on top of it."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import Row, eos_token_ids
from fastgrpo.engine.sampler import sample_alike
from fastgrpo.engine.types import Completion, Request, TokenIds
from fastgrpo.patches import rotary

MAX_ROWS = 256


@dataclass(eq=False)
class Engine(AbstractContextManager["Engine"]):
    """Samples completions from the model's current weights.

    A `with` block releases the engine's memory at its end.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    # The most rows that run at once. It is set after running out of memory.
    max_rows: int | None = field(default=None, kw_only=True)
    # Whoever changes the weights sets this. Each new token is marked with it.
    weights_version: int = field(default=0, init=False)
    # The unfinished requests by id, running or waiting, with the oldest first.
    rows: dict[int, Row] = field(default_factory=dict, init=False)

    def submit(self, request: Request) -> None:
        """Queue a request.

        Requests run together only if they have the same temperature, penalty and filters.
        Requests with other settings wait for their turn.
        """
        self._check(request)
        params = request.params
        room = self.max_seq_length - len(request.prompt_ids)
        limit = min(params.max_tokens or room, room)
        eos_ids = set() if params.ignore_eos else eos_token_ids(self.model, self.tokenizer)
        self.rows[request.id] = Row(request, limit, self.tokenizer, eos_ids)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Add some tokens to the running requests, and return those that ended."""
        if not self.rows:
            return []
        self._admit_waiting_rows()
        rows = [row for row in self.rows.values() if not row.is_waiting]
        try:
            self.advance(rows)
        finally:  # Rows keep the tokens that they got before an error.
            for row in rows:
                row.mark_new_tokens(self.weights_version)
        ended = [row.to_completion() for row in self.rows.values() if row.has_ended]
        self.rows = {number: row for number, row in self.rows.items() if not row.has_ended}
        return ended

    def cancel(self, request_id: int) -> None:
        """Drop a request, if it has not ended yet. Its place goes to another at the next step."""
        self.rows.pop(request_id, None)

    def pause(self) -> None:
        """Let other code use the model until the next step. The cache stays."""

    def weights_changed(self) -> None:
        """Use the model's new weights from the next step on.

        Unfinished requests go on from the tokens that they have.
        """
        self.release()

    @property
    def held_bytes(self) -> int:
        """The memory that `release` would give back."""
        return 0

    def release(self) -> None:
        """Give the cache's memory back.

        Unfinished requests keep their tokens, which the next step prefills again.
        """
        self.free_memory()

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def advance(self, rows: list[Row]) -> None:
        """Add tokens to as many of `rows` as fit. They all have the same sampling settings.

        A row that is no longer among them has ended or was cancelled.
        """

    def free_memory(self) -> None:
        """Drop all that `advance` keeps between calls."""

    def is_long(self, row: Row) -> bool:
        """Whether the row's next token gets LongRoPE's long frequencies.

        Long and short rows cannot run in the same batch.
        """
        return row.length > self.longest_short_row

    @cached_property
    def longest_short_row(self) -> int:
        return rotary.longest_short_row(self.model.config) or sys.maxsize

    def new_seed(self) -> int:
        """A seed for requests that have none.

        It comes from torch's generator, so `torch.manual_seed` covers sampling.
        """
        return int(torch.randint(2**62, ()))

    def requests(self, prompts: Sequence[TokenIds], params: SamplingParams) -> list[Request]:
        """`params.n` requests for each prompt, numbered from 0."""
        seed = self.new_seed() if params.seed is None else params.seed
        requests: list[Request] = []
        for index, prompt in enumerate(prompts):
            # With the user's seed, a prompt gets the same completions wherever it is in the list.
            group_seed = (seed, index) if params.seed is None else (seed, prompt)
            for member in range(params.n):
                requests.append(Request(len(requests), prompt, params, f"{group_seed}/{member}"))
        return requests

    def _admit_waiting_rows(self) -> None:
        """Sampling settings take turns, so that no request waits for ever.

        When nothing runs, the oldest request starts, with all that have its settings. A later
        request may join them, but never ahead of an older one that has to wait.
        """
        waiting = [row for row in self.rows.values() if row.is_waiting]
        if not waiting:
            return
        running = [row for row in self.rows.values() if not row.is_waiting]
        oldest = running[0] if running else waiting[0]
        for row in waiting:
            if sample_alike(row.params, oldest.params):
                row.is_waiting = False
            elif running:
                break

    def _check(self, request: Request) -> None:
        prompt = request.prompt_ids
        name = f"Prompt {request.id // request.params.n}"
        if not prompt:
            raise ValueError(f"{name} is empty. Give the model at least one token to continue.")
        if len(prompt) >= self.max_seq_length:
            raise ValueError(
                f"{name} has {len(prompt)} tokens, which leaves no room in "
                f"max_seq_length={self.max_seq_length}. Shorten it, or load the model with a "
                "larger max_seq_length."
            )
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            raise ValueError(
                f"{name} has a token id outside the model's {vocabulary} embeddings. Use the "
                "model's own tokenizer, or call model.resize_token_embeddings after adding tokens."
            )
        if max(request.params.suppress_tokens or [0]) >= vocabulary:
            raise ValueError(
                f"suppress_tokens has an id outside the model's {vocabulary} tokens. Remove it."
            )


def generate(
    engine: Engine, prompts: Sequence[TokenIds], params: SamplingParams
) -> list[list[Completion]]:
    """`params.n` completions of each prompt, in order. Afterwards the engine is released."""
    with engine:
        return finish_requests(engine, prompts, params)


def finish_requests(
    engine: Engine, prompts: Sequence[TokenIds], params: SamplingParams
) -> list[list[Completion]]:
    """The same as `generate`, but the engine keeps its memory."""
    for request in engine.requests(prompts, params):
        engine.submit(request)
    ended: list[Completion] = []
    while engine.rows:
        ended += engine.step()
    ended.sort(key=lambda completion: completion.request_id)
    return [ended[start : start + params.n] for start in range(0, len(ended), params.n)]
