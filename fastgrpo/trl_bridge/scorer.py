"""Packed scoring and the fused head, for TRL's padded rows."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.model import checks, packing
from fastgrpo.model.memory import Checkpointing
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.activations import Keep
from fastgrpo.patches.trl import scoring
from fastgrpo.patches.wrappers import base_model, through_wrapper


@dataclass
class Scorer:
    trainer: Any
    runtime: Runtime
    checkpointing: Checkpointing
    _references: dict[nn.Module, Runtime] = field(default_factory=dict)

    def __call__(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
        """Masked places get zeros."""
        rows = [_sequence(*row, width) for row in zip(ids.tolist(), mask.bool().tolist(), strict=True)]
        if not all(row.prompt_ids for row in rows):
            return None
        # TRL has shuffled the groups, and only neighbours share a prompt.
        order = sorted((index for index, row in enumerate(rows) if row.scored), key=lambda i: rows[i].prompt_ids)
        runtime = self._runtime_of(model)
        logprobs, entropies = through_wrapper(model, lambda: self._scores(runtime, [rows[index] for index in order]))

        places = torch.arange(len(rows) * width, device=ids.device).view(-1, width)[order]
        places = places[mask[order, -width:].bool()]
        blank = logprobs.new_zeros(len(rows) * width)
        return blank.index_put((places,), logprobs).view(-1, width), blank.index_put((places,), entropies).view(
            -1, width
        )

    def check(self, model: nn.Module) -> None:
        """TRL's own scoring gives the same log-probs. It may have found a new meaning for its arguments."""
        runtime = self._runtime_of(model)
        ids, mask, width = checks.padded_rows(runtime.model)

        def logprobs(scorer: Scorer | None) -> Tensor:
            return scoring.logprobs(self.trainer, scorer, model, ids, mask, width)[mask[:, -width:].bool()]

        checks.check_scores(runtime.model, runtime.dtype, lambda: logprobs(self), lambda: logprobs(None))

    def _scores(self, runtime: Runtime, sequences: list[packing.TokenSequence]) -> tuple[Tensor, Tensor]:
        if not sequences:
            return runtime.zero_loss().expand(0), torch.zeros(0, device=runtime.device)
        plan = runtime.plan(self.checkpointing)
        # TRL makes one loss of all the rows, so every pass keeps what it stores until backward.
        keep = plan.keep(packing.token_cost(sequences, packed=runtime.packs)) if torch.is_grad_enabled() else Keep.ALL
        parts = [self._one_pass(runtime, part, keep) for part in plan.batches(sequences, packed=runtime.packs)]
        logprobs, entropies = map(torch.cat, zip(*parts, strict=True))
        return logprobs, entropies

    def _one_pass(self, runtime: Runtime, sequences: list[packing.TokenSequence], keep: Keep) -> tuple[Tensor, Tensor]:
        temperature = getattr(self.trainer, "temperature", 1.0)  # Early releases score without it.
        batch = runtime.batch(sequences)
        with runtime.autocast():
            return runtime.predict(batch.inputs, temperature, keep=keep).logprobs(batch.targets)

    def _runtime_of(self, model: nn.Module) -> Runtime:
        base = base_model(model)
        if base is self.runtime.model:
            return self.runtime
        if base not in self._references:
            self._references[base] = type(self.runtime)(
                base, self.runtime.tokenizer, self.runtime.dtype, self.runtime.max_seq_length
            )
        return self._references[base]


def _sequence(ids: list[int], mask: list[bool], width: int) -> packing.TokenSequence:
    prompt, completion = (tuple(compress(ids[part], mask[part])) for part in (slice(-width), slice(-width, None)))
    return packing.TokenSequence(prompt, completion, (True,) * len(completion))
