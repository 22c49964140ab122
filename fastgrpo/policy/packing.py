"""Lays completions out for the model: packed, with each common prefix once, or padded, with a row for each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor

from fastgrpo.engine.types import TokenIds
from fastgrpo.kernels.attention import SHORT, PackedAttention, Segment
from fastgrpo.kernels.scans import PackedRecurrence, Places
from fastgrpo.layers.forward import ModelInput
from fastgrpo.layers.image_tokens import after_images
from fastgrpo.policy.prefix_tree import PrefixTree

# Packed attention repeats a prefix's keys and values for each branch: about a fifth of a token's memory. A repeated
# query, with its result, takes as much again.
_REPEATED_SHARE = 5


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
    """One forward pass. `inputs.keep` are the places that predict `targets`."""

    inputs: ModelInput
    targets: Tensor
    target_of: Tensor | None = None  # for each scored token, if some tokens share a target
    paths: Sequence[Sequence[int]] = ()  # the places of each sequence's tokens

    def repeats(self) -> Tensor:
        """For each token of `inputs`, how many sequences it stands for."""
        ids = self.inputs.input_ids
        places = torch.tensor([place for path in self.paths for place in path])
        return torch.bincount(places, minlength=ids.numel()).view(ids.shape).to(ids.device)

    def per_token(self, values: Tensor) -> Tensor:
        """From a value for each target to one for each sequence's scored tokens, in order."""
        return values if self.target_of is None else values.index_select(0, self.target_of)


def pack(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """One row. Each sequence adds the tokens after its longest prefix that is there already, but not its last token."""
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    paths: list[list[int]] = []  # the places of each sequence's tokens
    scored: list[tuple[int, int]] = []  # the place that predicts each scored token, and that token
    halves: list[tuple[Places, Places]] = []  # each path, cut where its prompt ends
    pieces: list[tuple[TokenIds, range, int]] = []  # as `after_images` takes them
    tree = PrefixTree()
    for sequence in sequences:
        ids, prompt_length = (
            sequence.prompt_ids + sequence.completion_ids[:-1],
            len(sequence.prompt_ids),
        )
        shared, other = tree.add(ids)
        paths.append(path := paths[other][:shared] if shared else [])
        for new, overlap in _branches(prompt_length, len(ids), shared):
            own = range(len(tokens), len(tokens) + len(new))
            segments.append(Segment(own, tuple(path), overlap))
            pieces.append((ids, new, own.start))
            tokens += ids[new.start : new.stop]
            positions += new
            path += own
        halves.append((tuple(path[:prompt_length]), tuple(path[prompt_length:])))
        pairs = zip(path[prompt_length - 1 :], sequence.completion_ids, strict=False)
        scored += itertools.compress(pairs, sequence.mask)

    distinct = {pair: number for number, pair in enumerate(dict.fromkeys(scored))}
    inputs = ModelInput(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.tensor([positions], device=device),
        attention=PackedAttention(segments, device),
        keep=torch.tensor([place for place, _ in distinct], dtype=torch.long, device=device),
        recurrence=PackedRecurrence(halves, device),
        images=after_images(pieces),
    )
    targets = torch.tensor([token for _, token in distinct], dtype=torch.long, device=device)
    if len(distinct) == len(scored):
        return Batch(inputs, targets, paths=paths)
    return Batch(
        inputs, targets, torch.tensor([distinct[pair] for pair in scored], device=device), paths
    )


def _branches(prompt_length: int, length: int, shared: int) -> Iterator[tuple[range, int]]:
    """The positions that are new in a sequence's prompt and in its completion, each with its `Segment.overlap`.

    Completions that part within their first few tokens all overlap back to the prompt's end, and so stay in one block.
    """
    for start, stop in ((0, prompt_length), (prompt_length, length)):
        if new := range(max(start, shared), stop):
            yield new, (new.start - start) % SHORT


def pad(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """A row for each sequence. The padding comes last, where a causal model needs no mask for it."""
    rows = [sequence.prompt_ids + sequence.completion_ids[:-1] for sequence in sequences]
    width = max(map(len, rows))
    predictors = [
        place
        for index, sequence in enumerate(sequences)
        for place in itertools.compress(
            itertools.count(index * width + len(sequence.prompt_ids) - 1), sequence.mask
        )
    ]
    inputs = ModelInput(
        input_ids=torch.tensor(
            [row + row[-1:] * (width - len(row)) for row in rows], device=device
        ),
        keep=torch.tensor(predictors, dtype=torch.long, device=device),
        images=after_images(
            (row, range(len(row)), index * width) for index, row in enumerate(rows)
        ),
    )
    targets = [
        token
        for sequence in sequences
        for token in itertools.compress(sequence.completion_ids, sequence.mask)
    ]
    paths = [range(index * width, index * width + len(row)) for index, row in enumerate(rows)]
    return Batch(inputs, torch.tensor(targets, dtype=torch.long, device=device), paths=paths)


@dataclass
class _Tally:
    """The size of a micro-batch that grows."""

    packed: bool
    sequences: int = 0
    tokens: int = 0  # that the model runs
    repeated: int = 0  # the memory of what attention repeats, in tokens
    _longest: int = 0
    _tree: PrefixTree = field(default_factory=PrefixTree)

    @property
    def cost(self) -> int:
        return self.tokens + self.repeated

    def add(self, sequences: Sequence[TokenSequence]) -> "_Tally":
        for sequence in sequences:
            ids = sequence.prompt_ids + sequence.completion_ids
            self.sequences, self._longest = self.sequences + 1, max(self._longest, len(ids))
            if not self.packed:
                self.tokens = self.sequences * self._longest
                continue
            for new, overlap in _branches(
                len(sequence.prompt_ids), len(ids), self._tree.add(ids)[0]
            ):
                self.tokens += len(new)
                self.repeated += (new.start + overlap) // _REPEATED_SHARE
        return self


def token_cost(sequences: Sequence[TokenSequence], *, packed: bool) -> int:
    """The memory that these sequences take in one pass, in tokens."""
    return _Tally(packed).add(sequences).cost


LENGTH_KINDS = range(3)


def length_kind(sequence: TokenSequence, longest_short_row: int | None) -> int:
    """Under LongRoPE, only sequences of one kind may share a pass: 0 is short, and 2 is long.

    The kind in between is long only if its last token is run, as it is for a router's loss.
    """
    if longest_short_row is None:
        return 0
    excess = len(sequence.prompt_ids) + len(sequence.completion_ids) - longest_short_row
    return min(max(excess, 0), 2)


def split(
    sequences: Sequence[AnySequence], budget: int, *, packed: bool, enough: int | None = None
) -> list[list[AnySequence]]:
    """Cut sequences, in order, into micro-batches of at most `budget` tokens, or of one sequence that is larger.

    A group is cut only if it is over the budget alone, since each of its parts needs the prompt again. Whole groups
    are joined only up to `enough` tokens, unless they share most of their tokens, as under a long system prompt.
    """
    batches: list[list[AnySequence]] = []
    last = _Tally(packed)
    for _, members in itertools.groupby(sequences, attrgetter("prompt_ids")):
        group = list(members)
        alone = _Tally(packed).add(group)
        is_whole = alone.cost <= budget
        for part in [group] if is_whole else [[sequence] for sequence in group]:
            before = last.tokens
            shares_most = 2 * (last.add(part).tokens - before) < alone.tokens
            limit = min(budget, enough or budget) if is_whole and not shares_most else budget
            if batches and last.cost <= limit:
                batches[-1] += part
            else:
                batches.append(part)
                last = alone if is_whole else _Tally(packed).add(part)
    return batches
