"""The fallback engine: our sampling on top of transformers' `generate`, with left padding.

It serves the models whose layers the built-in engine does not know, such as Qwen4 with its sparse
attention.
"""

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from fastgrpo.engine.base import Engine
from fastgrpo.engine.rows import Row, sample_next
from fastgrpo.layers.image_tokens import images_of
from fastgrpo.patches.attributes import replaced

MAX_ROWS = 32


class PaddedEngine(Engine):
    def advance(self, rows: list[Row]) -> None:
        """Run one batch to its end."""
        if any(images_of(row.request.prompt_ids) for row in rows):
            raise ValueError(
                "Only the built-in engine samples with images, and it cannot decode "
                f"{type(self.model).__name__}. Train this model on text, or on images with TRL's "
                "GRPOTrainer."
            )
        batch = self._next_batch(rows)
        most_tokens = max(row.remaining for row in batch)
        if not self.is_long(batch[0]):  # The batch ends before its first row turns long.
            most_tokens = min(most_tokens, self.longest_short_row + 1 - batch[0].length)
        self._generate(batch, most_tokens)

    def _next_batch(self, rows: list[Row]) -> list[Row]:
        """The longest rows. Once it is padded to the first, no row may run past the context."""
        most_rows = min(MAX_ROWS, self.max_rows or MAX_ROWS)
        longest_first = sorted(rows, key=lambda row: -row.length)
        longest = longest_first[0]
        batch = []
        for row in longest_first[:most_rows]:
            if self.is_long(row) != self.is_long(longest):
                break
            if longest.length + row.remaining > self.max_seq_length:
                break
            batch.append(row)
        return batch

    def _generate(self, rows: list[Row], most_tokens: int) -> None:
        device = self.model.device

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            """Sample here, and mask all other tokens, so that the greedy search takes ours."""
            live = [index for index, row in enumerate(rows) if not row.has_ended]
            if live:
                sample_next([rows[index] for index in live], scores[live])
            chosen = torch.tensor([row.token_ids[-1:] for row in rows], device=device)
            return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

        def finished(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([row.has_ended for row in rows], device=device)

        pad = self.tokenizer.pad_token_id or 0
        ids = []
        mask = []
        for row in rows:
            padding = rows[0].length - row.length
            ids.append((pad,) * padding + row.all_ids)
            mask.append([0] * padding + [1] * row.length)
        # The checkpoint's own generation settings would change the logits before we saw them.
        with replaced(self.model, generation_config=GenerationConfig(pad_token_id=pad)):
            self.model.generate(
                input_ids=torch.tensor(ids, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=most_tokens,
                use_cache=True,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
