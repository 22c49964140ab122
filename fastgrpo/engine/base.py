"""The interface that the built-in, padded and vLLM engines share, and `generate` on top of it."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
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
    """Samples completions from the model's current weights. A `with` block releases its memory at the end."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    max_rows: int | None = field(
        default=None, kw_only=True
    )  # that run at once; set after running out of memory
    # Whoever changes the weights sets this. Each new token is marked with it.
    weights_version: int = field(default=0, init=False)
    rows: dict[int, Row] = field(default_factory=dict, init=False)  # the unfinished requests, by id

    def submit(self, request: Request) -> None:
        """Queue a request. Requests that run together must have the same temperature, penalty and filters."""
        self._check(request)
        params, room = request.params, self.max_seq_length - len(request.prompt_ids)
        eos_ids = set() if params.ignore_eos else eos_token_ids(self.model, self.tokenizer)
        self.rows[request.id] = Row(
            request, min(params.max_tokens or room, room), self.tokenizer, eos_ids
        )

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Add some tokens to the running requests, and return those that ended."""
        if not self.rows:
            return []
        rows = list(self.rows.values())
        try:
            self.advance(rows)
        finally:  # Rows keep the tokens that they got before an error.
            for row in rows:
                row.mark_new_tokens(self.weights_version)
        ended = []
        for row in self.rows.values():
            if row.completion:
                ended.append(replace(row.completion, versions=tuple(row.versions)))
        self.rows = {number: row for number, row in self.rows.items() if not row.completion}
        return ended

    def cancel(self, request_id: int) -> None:
        """Drop a request, if it has not ended yet. Its place goes to another at the next step."""
        self.rows.pop(request_id, None)

    def pause(self) -> None:
        """Let other code use the model until the next step. The cache stays."""

    def weights_changed(self) -> None:
        """Use the model's new weights from the next step on. Unfinished requests go on from the tokens they have."""
        self.release()

    @property
    def held_bytes(self) -> int:
        """The memory that `release` would give back."""
        return 0

    def release(self) -> None:
        """Give the cache's memory back. Unfinished requests keep their tokens, which the next step prefills again."""
        self.free_memory()

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def advance(self, rows: list[Row]) -> None:
        """Add tokens to as many of `rows` as fit. A row that is no longer among them has ended or was cancelled."""

    def free_memory(self) -> None:
        """Drop all that `advance` keeps between calls."""

    def is_long(self, row: Row) -> bool:
        """Whether the row's next token gets LongRoPE's long frequencies. If so, no short row may run beside it."""
        return row.length > self.longest_short_row

    @cached_property
    def longest_short_row(self) -> int:
        return rotary.longest_short_row(self.model.config) or sys.maxsize

    def new_seed(self) -> int:
        """For requests without a seed. It comes from torch's generator, so `torch.manual_seed` covers sampling."""
        return int(torch.randint(2**62, ()))

    def requests(self, prompts: Sequence[TokenIds], params: SamplingParams) -> list[Request]:
        """`params.n` requests for each prompt, numbered from 0."""
        seed = self.new_seed() if params.seed is None else params.seed
        keys = [
            (seed, index if params.seed is None else prompt) for index, prompt in enumerate(prompts)
        ]
        return [
            Request(index * params.n + member, prompt, params, f"{keys[index]}/{member}")
            for index, prompt in enumerate(prompts)
            for member in range(params.n)
        ]

    def _check(self, request: Request) -> None:
        prompt, name = request.prompt_ids, f"Prompt {request.id // request.params.n}"
        if not prompt:
            raise ValueError(f"{name} is empty. Give the model at least one token to continue.")
        if len(prompt) >= self.max_seq_length:
            raise ValueError(
                f"{name} has {len(prompt)} tokens, which leaves no room in max_seq_length={self.max_seq_length}. "
                "Shorten it, or load the model with a larger max_seq_length."
            )
        if min(prompt) < 0 or max(prompt) >= (
            vocabulary := self.model.get_input_embeddings().weight.shape[0]
        ):
            raise ValueError(
                f"{name} has a token id outside the model's {vocabulary} embeddings. Use the model's own "
                "tokenizer, or call model.resize_token_embeddings after adding tokens."
            )
        if max(request.params.suppress_tokens or [0]) >= vocabulary:
            raise ValueError(
                f"suppress_tokens has an id outside the model's {vocabulary} tokens. Remove it."
            )
        if self.rows and not sample_alike(request.params, next(iter(self.rows.values())).params):
            raise ValueError(
                f"{name} has other sampling settings than the running requests. Wait until those end."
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
    for request in engine.requests(prompts, params):
        engine.submit(request)
    ended: list[Completion] = []
    while engine.rows:
        ended += engine.step()
    ended.sort(key=lambda completion: completion.request_id)
    return [ended[start : start + params.n] for start in range(0, len(ended), params.n)]
