"""Lays completions out for the model: packed, with each prompt once, or padded, with a row for each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor

from fastgrpo.kernels.attention import PackedAttention, Segment
from fastgrpo.modeling.forward import ModelInput
from fastgrpo.rollout.types import TokenIds

# Packed attention repeats a prompt's keys and values for each completion: about a fifth of a token's memory.
_REPEATED_PROMPT_SHARE = 5


@dataclass(frozen=True)
class TokenSequence:
    """A completion to score. Tokens where `mask` is False are context: the model reads them, and they get no score."""

    prompt_ids: TokenIds
    completion_ids: TokenIds
    mask: tuple[bool, ...]

    @property
    def scored(self) -> int:
        return sum(self.mask)


AnySequence = TypeVar("AnySequence", bound=TokenSequence)


@dataclass(frozen=True)
class Batch:
    """One forward pass. `inputs.keep` are the places that predict `targets`, each sequence's scored tokens in order."""

    inputs: ModelInput
    targets: Tensor


def pack(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """One row: each prompt, then its completions without their last tokens, at positions that go on from its end."""
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    predictors: list[int] = []

    def append(ids: TokenIds, prefix: range) -> range:
        own = range(len(tokens), len(tokens) + len(ids))
        tokens.extend(ids)
        positions.extend(range(len(prefix), len(prefix) + len(ids)))
        segments.append(Segment(own, prefix))
        return own

    for prompt_ids, group in itertools.groupby(sequences, attrgetter("prompt_ids")):
        prompt = append(prompt_ids, range(0))
        for sequence in group:
            predictors += itertools.compress([prompt[-1], *append(sequence.completion_ids[:-1], prompt)], sequence.mask)

    inputs = ModelInput(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.tensor([positions], device=device),
        attention=PackedAttention(segments, device),
        keep=torch.tensor(predictors, dtype=torch.long, device=device),
    )
    return Batch(inputs, _targets(sequences, device))


def pad(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """A row for each sequence. The padding comes last, where a causal model needs no mask for it."""
    rows = [sequence.prompt_ids + sequence.completion_ids[:-1] for sequence in sequences]
    width = max(map(len, rows))
    predictors = [
        place
        for index, sequence in enumerate(sequences)
        for place in itertools.compress(itertools.count(index * width + len(sequence.prompt_ids) - 1), sequence.mask)
    ]
    inputs = ModelInput(
        input_ids=torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=device),
        keep=torch.tensor(predictors, dtype=torch.long, device=device),
    )
    return Batch(inputs, _targets(sequences, device))


def token_cost(sequences: Sequence[TokenSequence], *, packed: bool) -> int:
    """The memory that these sequences take in one pass, in tokens."""
    if not packed:
        return len(sequences) * max(len(e.prompt_ids) + len(e.completion_ids) for e in sequences)
    prompts = sum(len(prompt) for prompt, _ in itertools.groupby(e.prompt_ids for e in sequences))
    return prompts + sum(len(e.completion_ids) + len(e.prompt_ids) // _REPEATED_PROMPT_SHARE for e in sequences)


def split(
    sequences: Sequence[AnySequence], budget: int, *, packed: bool, enough: int | None = None
) -> list[list[AnySequence]]:
    """Cut sequences, in order, into micro-batches of at most `budget` tokens, or of one sequence that is larger.

    A group is cut only if it is over the budget alone, since each of its parts needs the prompt again. Whole
    groups are joined only up to `enough` tokens.
    """
    batches: list[list[AnySequence]] = []
    for _, members in itertools.groupby(sequences, attrgetter("prompt_ids")):
        group = list(members)
        is_whole = token_cost(group, packed=packed) <= budget
        limit = min(budget, enough or budget) if is_whole else budget
        for part in [group] if is_whole else [[sequence] for sequence in group]:
            if batches and token_cost(batches[-1] + part, packed=packed) <= limit:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


def _targets(sequences: Sequence[TokenSequence], device: torch.device) -> Tensor:
    ids = [token for sequence in sequences for token in itertools.compress(sequence.completion_ids, sequence.mask)]
    return torch.tensor(ids, dtype=torch.long, device=device)
