"""The built-in engine: continuous batching on the training model's own modules.

It shares every weight with training, adapter included, so it has nothing to synchronise.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.kernels.attention import AttentionOptions, PackedAttention, Segment
from fastgrpo.patches import forward
from fastgrpo.rollout.cache import KVCache, States
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Rollout, Row
from fastgrpo.rollout.types import Group, TokenIds

MAX_ROWS = 256
PREFILL_TOKENS = 2048
_SAMPLER_BYTES_PER_LOGIT = 48


@dataclass(frozen=True, eq=False)
class _Prefill:
    states: States
    logits: Tensor


@dataclass
class BuiltinEngine:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int
    cache_bytes: Callable[[], int]  # asked at each call, since training's use of memory changes

    @torch.no_grad()
    def generate(self, prompts: Sequence[TokenIds], params: SamplingParams) -> list[Group]:
        rollout = Rollout(prompts, params, self.model, self.tokenizer, self.max_seq_length)
        if not prompts:
            return []
        waiting = self._prefilled(rollout.rows)
        joining = [next(waiting)]
        cache = self._allocate(rollout.rows, joining[0][1])
        running: list[Row] = []
        while True:
            logits = [self._decode(running, cache)] if running else []
            joining += itertools.islice(waiting, cache.slots - len(running) - len(joining))
            logits += _admit(joining, running, cache)
            joining.clear()
            if not running:
                return rollout.groups()
            rollout.advance(running, torch.cat(logits))
            _retire(running, cache)

    def _allocate(self, rows: list[Row], example: _Prefill) -> KVCache:
        length = max(len(row.prompt_ids) + row.limit for row in rows)
        row_bytes = KVCache.slot_bytes(example.states, length) + len(example.logits) * _SAMPLER_BYTES_PER_LOGIT
        return KVCache(example.states, max(1, min(len(rows), MAX_ROWS, self.cache_bytes() // row_bytes)), length)

    def _prefilled(self, rows: list[Row]) -> Iterator[tuple[Row, _Prefill]]:
        """Each row with its prompt's state. A few prompts are run at a time, each once, as their rows are asked for."""
        batches: list[list[list[Row]]] = []
        room = 0
        for prompt, group in itertools.groupby(rows, attrgetter("prompt_ids")):
            if len(prompt) > room:
                batches.append([])
                room = PREFILL_TOKENS
            batches[-1].append(list(group))
            room -= len(prompt)
        for groups in batches:
            for members, prefill in zip(groups, self._prefill([group[0].prompt_ids for group in groups]), strict=True):
                yield from ((row, prefill) for row in members)

    def _prefill(self, prompts: list[TokenIds]) -> list[_Prefill]:
        device = self.model.device
        spans = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, prompts), initial=0))]
        packed = PackedAttention([Segment(span) for span in spans], device)
        states: list[Tensor] = []

        def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            states.extend((key[0], value[0]))
            return packed(query, key, value, options)

        inputs = forward.ModelInput(
            input_ids=torch.tensor([[token for prompt in prompts for token in prompt]], device=device),
            position_ids=torch.tensor([[place for prompt in prompts for place in range(len(prompt))]], device=device),
            attention=attention,
            keep=torch.tensor([span[-1] for span in spans], device=device),
        )
        return [
            _Prefill([x[:, span.start : span.stop] for x in states], logits)
            for span, logits in zip(spans, forward.logits(self.model, inputs), strict=True)
        ]

    def _decode(self, rows: list[Row], cache: KVCache) -> Tensor:
        tokens, positions = torch.tensor(
            [[row.token_ids[-1] for row in rows], [row.length - 1 for row in rows]], device=self.model.device
        )
        attention = cache.decoding(positions, max(row.length for row in rows))
        return forward.logits(self.model, forward.ModelInput(tokens[:, None], positions[:, None], attention))


def _admit(joining: list[tuple[Row, _Prefill]], running: list[Row], cache: KVCache) -> list[Tensor]:
    """Put rows in the next free slots. Returns the logits of their first tokens."""
    logits = []
    for prefill, pairs in itertools.groupby(joining, itemgetter(1)):
        first = len(running)
        running += (row for row, _ in pairs)
        cache.load(slice(first, len(running)), prefill.states)
        logits.append(prefill.logits.expand(len(running) - first, -1))
    return logits


def _retire(running: list[Row], cache: KVCache) -> None:
    """Drop finished rows, and fill each one's slot with the last row."""
    for slot in reversed(range(len(running))):
        if running[slot].completion:
            last = running.pop()
            if slot < len(running):
                running[slot] = last
                cache.move(len(running), slot, last.length)
