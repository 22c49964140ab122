"""The fallback engine: our sampling on top of transformers' `generate`, with its cache and left padding.

It serves the models whose layers the built-in engine does not know, such as Qwen4 with its sparse attention.
"""

from itertools import takewhile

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
        """Run one batch to its end, longest prompts first. Padded to the first, no row may run past the context."""
        if any(images_of(row.request.prompt_ids) for row in rows):
            raise ValueError(
                f"Only the built-in engine samples with images, and it cannot decode {type(self.model).__name__}. "
                "Train this model on text, or on images with TRL's GRPOTrainer."
            )
        ranked = sorted(rows, key=lambda row: -row.length)[
            : min(MAX_ROWS, self.max_rows or MAX_ROWS)
        ]
        device, pad, width = self.model.device, self.tokenizer.pad_token_id or 0, ranked[0].length
        alike = [row for row in ranked if self.is_long(row) == self.is_long(ranked[0])]
        rows = list(takewhile(lambda row: width + row.remaining <= self.max_seq_length, alike))
        most_tokens = max(row.remaining for row in rows)
        if not self.is_long(rows[0]):  # The batch ends before its first row turns long.
            most_tokens = min(most_tokens, self.longest_short_row + 1 - width)

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            """Sample here, and mask every other token, so that transformers' greedy search takes ours."""
            live = [index for index, row in enumerate(rows) if not row.completion]
            if live:
                sample_next([rows[index] for index in live], scores[live])
            chosen = torch.tensor([row.token_ids[-1:] for row in rows], device=device)
            return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

        def finished(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([row.completion is not None for row in rows], device=device)

        ids = torch.tensor(
            [(pad,) * (width - row.length) + row.all_ids for row in rows], device=device
        )
        # The checkpoint's own generation settings would change the logits before we saw them.
        with replaced(self.model, generation_config=GenerationConfig(pad_token_id=pad)):
            self.model.generate(
                input_ids=ids,
                attention_mask=ids.new_tensor(
                    [[0] * (width - row.length) + [1] * row.length for row in rows]
                ),
                max_new_tokens=most_tokens,
                use_cache=True,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
