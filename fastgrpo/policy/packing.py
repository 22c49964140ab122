"""Lays completions out for the model: packed with each common prefix once, or padded into rows."""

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

# Packed attention repeats a prefix's keys and values for each branch, which takes about a fifth of
# a token's memory. A repeated query, with its result, takes as much again.
_REPEATED_SHARE = 5


@dataclass(frozen=True)
class TokenSequence:
    """A completion to score. The model reads tokens where `mask` is False, and gives no score."""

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


def lay_out(sequences: Sequence[TokenSequence], device: torch.device, *, packed: bool) -> Batch:
    if packed:
        return pack(sequences, device)
    return pad(sequences, device)


def pack(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """One row. Each sequence adds the tokens after its longest prefix that is there already.

    A sequence's last token predicts nothing, so it is left out.
    """
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    paths: list[list[int]] = []  # the places of each sequence's tokens
    scored: list[tuple[int, int]] = []  # the place that predicts each scored token, and that token
    halves: list[tuple[Places, Places]] = []  # each path, cut where its prompt ends
    pieces: list[tuple[TokenIds, range, int]] = []  # as `after_images` takes them
    tree = PrefixTree()
    for sequence in sequences:
        ids = sequence.prompt_ids + sequence.completion_ids[:-1]
        prompt_length = len(sequence.prompt_ids)
        shared, other = tree.add(ids)
        path = paths[other][:shared] if shared else []
        for new, overlap in _branches(prompt_length, len(ids), shared):
            own = range(len(tokens), len(tokens) + len(new))
            segments.append(Segment(own, tuple(path), overlap))
            pieces.append((ids, new, own.start))
            tokens += ids[new.start : new.stop]
            positions += new
            path += own
        paths.append(path)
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
    target_of = None
    if len(distinct) < len(scored):
        target_of = torch.tensor([distinct[pair] for pair in scored], device=device)
    return Batch(inputs, targets, target_of, paths)


def _branches(prompt_length: int, length: int, shared: int) -> Iterator[tuple[range, int]]:
    """The new positions in a sequence's prompt and in its completion, with `Segment.overlap`.

    Completions that part within their first few tokens all overlap back to the prompt's end, and so
    stay in one block.
    """
    for start, stop in ((0, prompt_length), (prompt_length, length)):
        new = range(max(start, shared), stop)
        if new:
            yield new, (new.start - start) % SHORT


def pad(sequences: Sequence[TokenSequence], device: torch.device) -> Batch:
    """A row for each sequence. The padding comes last, where a causal model needs no mask."""
    rows = [sequence.prompt_ids + sequence.completion_ids[:-1] for sequence in sequences]
    width = max(map(len, rows))
    predictors: list[int] = []
    targets: list[int] = []
    paths: list[range] = []
    pieces: list[tuple[TokenIds, range, int]] = []  # as `after_images` takes them
    for index, (sequence, row) in enumerate(zip(sequences, rows, strict=True)):
        start = index * width
        prompt_end = start + len(sequence.prompt_ids) - 1
        predictors += itertools.compress(itertools.count(prompt_end), sequence.mask)
        targets += itertools.compress(sequence.completion_ids, sequence.mask)
        paths.append(range(start, start + len(row)))
        pieces.append((row, range(len(row)), start))

    padded = [row + row[-1:] * (width - len(row)) for row in rows]
    inputs = ModelInput(
        input_ids=torch.tensor(padded, device=device),
        keep=torch.tensor(predictors, dtype=torch.long, device=device),
        images=after_images(pieces),
    )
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
            self.sequences += 1
            self._longest = max(self._longest, len(ids))
            if not self.packed:
                self.tokens = self.sequences * self._longest
                continue
            shared, _ = self._tree.add(ids)
            for new, overlap in _branches(len(sequence.prompt_ids), len(ids), shared):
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
    """Cut sequences, in order, into micro-batches of at most `budget` tokens.

    A sequence that is larger gets a micro-batch of its own. A group is cut only if it is over the
    budget alone, since each of its parts needs the prompt again. Whole groups are joined only up to
    `enough` tokens, unless they share most of their tokens, as under a long system prompt.
    """
    batches: list[list[AnySequence]] = []
    last = _Tally(packed)
    for _, members in itertools.groupby(sequences, attrgetter("prompt_ids")):
        group = list(members)
        alone = _Tally(packed).add(group)
        is_whole = alone.cost <= budget
        parts = [group]
        if not is_whole:
            parts = [[sequence] for sequence in group]
        for part in parts:
            before = last.tokens
            last.add(part)
            shares_most = 2 * (last.tokens - before) < alone.tokens
            limit = budget
            if enough and is_whole and not shares_most:
                limit = min(budget, enough)
            if batches and last.cost <= limit:
                batches[-1] += part
            else:
                batches.append(part)
                last = alone if is_whole else _Tally(packed).add(part)
    return batches
