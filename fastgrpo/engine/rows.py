"""A row is a request under way: its tokens so far, its random numbers and its stop rules."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.engine.sampler import sample, seen_mask, suppressed_ids
from fastgrpo.engine.types import Completion, FinishReason, Request, TokenIds

MOST_STOP_TOKENS = 16  # that the device looks for itself


class _Ending(NamedTuple):
    text: str
    finish_reason: FinishReason
    stop_reason: int | str | None


class Row:
    """`limit` is the most tokens that it may get."""

    def __init__(
        self, request: Request, limit: int, tokenizer: PreTrainedTokenizerBase, eos_ids: set[int]
    ) -> None:
        self.request = request
        self.params = request.params
        self.limit = limit
        self.eos_ids = eos_ids
        stop_tokens = {*eos_ids, *(self.params.stop_token_ids or ())}
        self.stop_tokens = sorted(stop_tokens)[:MOST_STOP_TOKENS]

        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []  # of the weights behind each token
        self.seen: set[int] = set()  # the tokens that the repetition penalty applies to
        if self.params.repetition_penalty != 1:
            self.seen.update(request.prompt_ids)
        # Added to a token's index to get its position, as Qwen gives an image fewer positions
        # than it has tokens. None until the built-in engine has worked it out.
        self.position_shift: int | None = None
        self.is_waiting = True  # for the turn of its sampling settings

        self._ending: _Ending | None = None
        self._tokenizer = tokenizer
        self._generator = random.Random(request.seed)
        self._uniforms: list[float] = []

    @property
    def all_ids(self) -> TokenIds:
        return (*self.request.prompt_ids, *self.token_ids)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.token_ids)

    @property
    def last_token(self) -> int:
        if self.token_ids:
            return self.token_ids[-1]
        return self.request.prompt_ids[-1]

    @property
    def remaining(self) -> int:
        return self.limit - len(self.token_ids)

    @property
    def has_ended(self) -> bool:
        return self._ending is not None

    def uniforms(self, count: int) -> list[float]:
        """The random numbers that choose the next `count` tokens. Asking again gives the same."""
        start = len(self.token_ids)
        while len(self._uniforms) < start + count:
            self._uniforms.append(self._generator.random())
        return self._uniforms[start : start + count]

    def extend(self, tokens: Iterable[tuple[int, float]]) -> None:
        """Add tokens with their log-probs. Any that come after the row's end are dropped."""
        for token, logprob in tokens:
            if self.has_ended:
                return
            if math.isnan(logprob):
                raise FloatingPointError(
                    "The model's logits are not finite. If it runs in float16, load it with "
                    "dtype=torch.float32; if training led here, lower the learning rate."
                )
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            self.seen.add(token)
            self._apply_stop_rules()

    def mark_new_tokens(self, weights_version: int) -> None:
        """Record which weights sampled the tokens that were added since the last call."""
        new_tokens = len(self.token_ids) - len(self.versions)
        self.versions += [weights_version] * new_tokens

    def end(
        self, reason: FinishReason, text: str | None = None, stop: int | str | None = None
    ) -> None:
        if text is None:
            text = self._decode(self._message)
        self._ending = _Ending(text, reason, stop)

    def to_completion(self) -> Completion:
        assert self._ending is not None
        return Completion(
            request_id=self.request.id,
            token_ids=tuple(self.token_ids),
            text=self._ending.text,
            logprobs=tuple(self.logprobs),
            finish_reason=self._ending.finish_reason,
            stop_reason=self._ending.stop_reason,
            versions=tuple(self.versions),
        )

    @property
    def _message(self) -> list[int]:
        """The row's tokens, after those of the prompt that begin the same message."""
        begun = self.request.begun
        if not begun:
            return self.token_ids
        return [*self.request.prompt_ids[-begun:], *self.token_ids]

    def _apply_stop_rules(self) -> None:
        token = self.token_ids[-1]
        if token in self.eos_ids:
            self.end("stop", self._text_at_stop_token())
        elif token in (self.params.stop_token_ids or ()):
            self.end("stop", self._text_at_stop_token(), token)
        elif self.params.stop:
            self._end_at_stop_string()
        if not self.remaining and not self.has_ended:
            self.end("length")

    def _text_at_stop_token(self) -> str:
        if self.params.include_stop_str_in_output:
            return self._decode(self._message)
        return self._decode(self._message[:-1])

    def _end_at_stop_string(self) -> None:
        """End the row at its first stop string, if it has one. Until then, decode only its tail."""
        stops = self.params.stop_strings
        # A token holds at least one byte. The spare tokens keep the leading space, which a
        # decoder would strip.
        tail_length = max(len(stop.encode()) for stop in stops) + 4
        tail = self._decode(self._message[-tail_length:])
        if not any(stop in tail for stop in stops):
            return
        text = self._decode(self._message)
        found = [(text.index(stop), stop) for stop in stops if stop in text]
        if not found:
            return
        end, stop = min(found)
        if self.params.include_stop_str_in_output:
            end += len(stop)
        self.end("stop", text[:end], stop)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self.params.skip_special_tokens)


def sample_next(rows: Sequence[Row], logits: Tensor) -> None:
    """Give each row its next token, from `logits` [rows, vocabulary]."""
    params = rows[0].params
    uniforms = logits.new_tensor([row.uniforms(1)[0] for row in rows], dtype=torch.float64)
    seen = None
    if params.repetition_penalty != 1:
        seen = seen_mask([row.seen for row in rows], logits.shape[1], logits.device)
    suppressed = suppressed_ids(params, logits.device)
    tokens, logprobs = sample(logits, params, uniforms, seen, suppressed)
    for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
        row.extend([(token, logprob)])


def eos_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokenizer's EOS, and those in the model's generation config."""
    configured = getattr(model.generation_config, "eos_token_id", None)
    if not isinstance(configured, list | tuple):
        configured = [configured]
    return {token for token in (tokenizer.eos_token_id, *configured) if token is not None}
