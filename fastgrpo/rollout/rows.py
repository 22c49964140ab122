"""Completions in the making: their randomness, their length limits and their stop rules. Every engine uses them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.sampler import sample, seen_mask
from fastgrpo.rollout.types import Completion, Group, TokenIds


@dataclass
class Row:
    prompt_ids: TokenIds
    limit: int
    generator: random.Random
    seen: set[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None  # set when the row has finished

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)


class Rollout:
    """The rows of one call to an engine. The engine supplies their logits, in any order and any batches."""

    def __init__(
        self,
        prompts: Sequence[TokenIds],
        params: SamplingParams,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        entropy: int | None = None,
    ) -> None:
        self.params, self.tokenizer = params, tokenizer
        self.eos_ids = set() if params.ignore_eos else eos_token_ids(model, tokenizer)
        self.rows: list[Row] = []
        vocabulary = model.get_input_embeddings().weight.shape[0]
        # Without a seed, torch's generator supplies one, so that `torch.manual_seed` and checkpoints cover sampling.
        if params.seed is None and entropy is None:
            entropy = int(torch.randint(2**62, ()))
        for index, prompt in enumerate(prompts):
            _check_prompt(index, prompt, max_seq_length, vocabulary)
            limit = min(params.max_tokens or max_seq_length, max_seq_length - len(prompt))
            key = (entropy, index) if params.seed is None else (params.seed, prompt)
            seen = prompt if params.repetition_penalty != 1 else ()
            self.rows += [Row(prompt, limit, random.Random(f"{key}/{i}"), set(seen)) for i in range(params.n)]

    def advance(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Give each of `rows` its next token."""
        uniforms = logits.new_tensor([row.generator.random() for row in rows], dtype=torch.float64)
        penalises = self.params.repetition_penalty != 1
        seen = seen_mask([row.seen for row in rows], logits.shape[1], logits.device) if penalises else None
        tokens, logprobs = sample(logits, self.params, uniforms, seen)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            self._append(row, token, logprob)

    def extend(self, row: Row, tokens: Sequence[tuple[int, float]]) -> None:
        """Give `row` these tokens and log-probs, up to where it ends."""
        for token, logprob in tokens:
            self._append(row, token, logprob)
            if row.completion:
                return

    def replay(self, row: Row, tokens: Sequence[tuple[int, float]]) -> None:
        """Give `row` all that another sampler chose for it, and end it by the same rules."""
        self.extend(row, tokens)
        if row.completion:
            return
        # The other decoder saw a stop string where ours does not.
        row.completion = Completion(
            tuple(row.token_ids), self._decode(row.token_ids), tuple(row.logprobs), "stop", None
        )

    def _append(self, row: Row, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            raise FloatingPointError(
                "The model's logits are not finite. If it runs in float16, load it with dtype=torch.float32; "
                "if training led here, lower the learning rate."
            )
        row.token_ids.append(token)
        row.logprobs.append(logprob)
        row.seen.add(token)
        row.completion = self._finished(row)

    def groups(self) -> list[Group]:
        size = self.params.n
        members = (self.rows[start : start + size] for start in range(0, len(self.rows), size))
        return [Group(rows[0].prompt_ids, tuple(row.completion for row in rows if row.completion)) for rows in members]

    def _finished(self, row: Row) -> Completion | None:
        ids, keep_stop = row.token_ids, self.params.include_stop_str_in_output
        if ids[-1] in self.eos_ids or ids[-1] in (self.params.stop_token_ids or ()):
            text = self._decode(ids if keep_stop else ids[:-1])
            return Completion(
                tuple(ids), text, tuple(row.logprobs), "stop", None if ids[-1] in self.eos_ids else ids[-1]
            )
        if found := self._stop_string(ids):
            text, start, stop = found
            return Completion(tuple(ids), text[: start + len(stop) * keep_stop], tuple(row.logprobs), "stop", stop)
        if len(ids) >= row.limit:
            return Completion(tuple(ids), self._decode(ids), tuple(row.logprobs), "length", None)
        return None

    def _stop_string(self, ids: list[int]) -> tuple[str, int, str] | None:
        """The text, and the place and value of its first stop string. Only the tail is decoded until one appears."""
        stops = self.params.stop_strings
        if not stops:
            return None
        # A token holds at least one byte. The spare ones keep the leading space that a decoder would strip.
        tail = self._decode(ids[-max(len(stop.encode()) for stop in stops) - 4 :])
        if not any(stop in tail for stop in stops):
            return None
        text = self._decode(ids)
        return min(((text, text.index(stop), stop) for stop in stops if stop in text), default=None)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=self.params.skip_special_tokens)


def eos_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokenizer's EOS, and those in the model's generation config."""
    configured = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list | tuple) else [configured])]
    return {token for token in ids if token is not None}


def _check_prompt(index: int, prompt: TokenIds, max_seq_length: int, vocabulary: int) -> None:
    if not prompt:
        raise ValueError(f"Prompt {index} is empty. Give the model at least one token to continue.")
    if len(prompt) >= max_seq_length:
        raise ValueError(
            f"Prompt {index} has {len(prompt)} tokens, which leaves no room in max_seq_length={max_seq_length}. "
            "Shorten it, or load the model with a larger max_seq_length."
        )
    if min(prompt) < 0 or max(prompt) >= vocabulary:
        raise ValueError(
            f"Prompt {index} has a token id outside the model's {vocabulary} embeddings. Use the model's own "
            "tokenizer, or call model.resize_token_embeddings after adding tokens."
        )
