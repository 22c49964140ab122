"""A row is a request under way: its tokens so far, its random numbers and its stop rules. Every engine uses it."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.engine.sampler import sample, seen_mask, suppressed_ids
from fastgrpo.engine.types import Completion, Request, TokenIds

MOST_STOP_TOKENS = 16  # that the device looks for itself


class Row:
    def __init__(
        self, request: Request, limit: int, tokenizer: PreTrainedTokenizerBase, eos_ids: set[int]
    ) -> None:
        self.request, self.params, self.limit, self.eos_ids = (
            request,
            request.params,
            limit,
            eos_ids,
        )
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []  # of the weights behind each token
        self.seen = set(request.prompt_ids if self.params.repetition_penalty != 1 else ())
        self.stop_tokens = sorted({*eos_ids, *(self.params.stop_token_ids or ())})[
            :MOST_STOP_TOKENS
        ]
        self.position_shift: int | None = (
            None  # Qwen gives an image fewer positions than it has tokens.
        )
        self.completion: Completion | None = None  # set when the row has ended
        self._tokenizer, self._generator = tokenizer, random.Random(request.seed)
        self._uniforms: list[float] = []

    @property
    def all_ids(self) -> TokenIds:
        return (*self.request.prompt_ids, *self.token_ids)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.token_ids)

    @property
    def last_token(self) -> int:
        return (self.token_ids or self.request.prompt_ids)[-1]

    @property
    def remaining(self) -> int:
        return self.limit - len(self.token_ids)

    def uniforms(self, count: int) -> list[float]:
        """The random numbers that choose the next `count` tokens. Asking again gives the same ones."""
        end = len(self.token_ids) + count
        self._uniforms += [self._generator.random() for _ in range(end - len(self._uniforms))]
        return self._uniforms[end - count : end]

    def extend(self, tokens: Iterable[tuple[int, float]]) -> None:
        """Add tokens with their log-probs. Any that come after the row's end are dropped."""
        for token, logprob in tokens:
            if self.completion:
                return
            if math.isnan(logprob):
                raise FloatingPointError(
                    "The model's logits are not finite. If it runs in float16, load it with dtype=torch.float32; "
                    "if training led here, lower the learning rate."
                )
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            self.seen.add(token)
            self._apply_stop_rules()

    def mark_new_tokens(self, weights_version: int) -> None:
        """Record which weights chose the tokens that were added since the last call."""
        new_tokens = len(self.token_ids) - len(self.versions)
        self.versions += [weights_version] * new_tokens

    def end(
        self, why: Literal["stop", "length"], text: str | None = None, stop: int | str | None = None
    ) -> None:
        text = self._decode(self._message) if text is None else text
        self.completion = Completion(
            self.request.id, tuple(self.token_ids), text, tuple(self.logprobs), why, stop
        )

    @property
    def _message(self) -> list[int]:
        begun = self.request.begun
        return [*self.request.prompt_ids[-begun:], *self.token_ids] if begun else self.token_ids

    def _apply_stop_rules(self) -> None:
        ids, keep_stop = self._message, self.params.include_stop_str_in_output
        if ids[-1] in self.eos_ids or ids[-1] in (self.params.stop_token_ids or ()):
            self.end(
                "stop",
                self._decode(ids if keep_stop else ids[:-1]),
                None if ids[-1] in self.eos_ids else ids[-1],
            )
        elif found := self._stop_string():
            text, start, stop = found
            self.end("stop", text[: start + len(stop) * keep_stop], stop)
        elif not self.remaining:
            self.end("length")

    def _stop_string(self) -> tuple[str, int, str] | None:
        """The text, and the place and value of its first stop string. Only the tail is decoded until one appears."""
        if not (stops := self.params.stop_strings):
            return None
        # A token holds at least one byte. The spare ones keep the leading space that a decoder would strip.
        tail = self._decode(self._message[-max(len(stop.encode()) for stop in stops) - 4 :])
        if not any(stop in tail for stop in stops):
            return None
        text = self._decode(self._message)
        return min(((text, text.index(stop), stop) for stop in stops if stop in text), default=None)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self.params.skip_special_tokens)


def sample_next(rows: Sequence[Row], logits: Tensor) -> None:
    """Give each row its next token, from `logits` [rows, vocabulary]."""
    uniforms = logits.new_tensor([row.uniforms(1)[0] for row in rows], dtype=torch.float64)
    penalises = rows[0].params.repetition_penalty != 1
    seen = (
        seen_mask([row.seen for row in rows], logits.shape[1], logits.device) if penalises else None
    )
    tokens, logprobs = sample(
        logits, rows[0].params, uniforms, seen, suppressed_ids(rows[0].params, logits.device)
    )
    for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
        row.extend([(token, logprob)])


def eos_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokenizer's EOS, and those in the model's generation config."""
    configured = getattr(model.generation_config, "eos_token_id", None)
    ids = [
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list | tuple) else [configured]),
    ]
    return {token for token in ids if token is not None}
