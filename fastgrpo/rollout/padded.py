"""The built-in engine's plain twin: our sampling on top of transformers' `generate`, with its cache and left padding.

It serves the models whose state is more than keys and values, such as state-space hybrids.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from fastgrpo.patches.attributes import replaced
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Rollout, Row
from fastgrpo.rollout.types import Group, TokenIds

MAX_ROWS = 32


@dataclass
class PaddedEngine:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_seq_length: int

    def generate(
        self, prompts: Sequence[TokenIds], params: SamplingParams, most_rows: int = sys.maxsize
    ) -> list[Group]:
        rollout = Rollout(prompts, params, self.model, self.tokenizer, self.max_seq_length)
        batches: list[list[Row]] = []
        size = min(MAX_ROWS, most_rows)
        # Longest prompts first. Padded to a batch's first row, no row may run past the context.
        for row in sorted(rollout.rows, key=lambda row: -row.length):
            if not batches or len(batches[-1]) == size or batches[-1][0].length + row.limit > self.max_seq_length:
                batches.append([])
            batches[-1].append(row)
        for batch in batches:
            self._run(rollout, batch)
        return rollout.groups()

    def _run(self, rollout: Rollout, rows: list[Row]) -> None:
        device, pad, width = self.model.device, self.tokenizer.pad_token_id or 0, rows[0].length

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            """Sample here, and leave greedy decoding no other choice."""
            live = [index for index, row in enumerate(rows) if not row.completion]
            if live:
                rollout.advance([rows[index] for index in live], scores[live])
            chosen = torch.tensor([row.token_ids[-1:] for row in rows], device=device)
            return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

        def finished(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([row.completion is not None for row in rows], device=device)

        # The checkpoint's own generation settings would change the logits before we saw them.
        with replaced(self.model, generation_config=GenerationConfig(pad_token_id=pad)):
            self.model.generate(
                input_ids=torch.tensor([(pad,) * (width - row.length) + row.prompt_ids for row in rows], device=device),
                attention_mask=torch.tensor(
                    [[0] * (width - row.length) + [1] * row.length for row in rows], device=device
                ),
                max_new_tokens=max(row.limit for row in rows),
                use_cache=True,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
