"""Packed scoring and the fused head, for TRL's padded rows."""

import weakref
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from fastgrpo.model import checks, fast_paths
from fastgrpo.model.memory import Checkpointing
from fastgrpo.model.packing import LENGTH_KINDS, TokenSequence, length_kind
from fastgrpo.model.runtime import Runtime
from fastgrpo.model.scoring import MicroBatch, Scorer, zero_loss
from fastgrpo.modeling.activations import Keep
from fastgrpo.patches.rotary import longest_short_row
from fastgrpo.patches.trl import scoring
from fastgrpo.patches.wrappers import base_model, through_wrapper


@dataclass
class TrlScorer:
    path: ClassVar[str] = "scoring for TRL"

    trainer: Any
    runtime: Runtime
    checkpointing: Checkpointing

    def __call__(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
        """The log-probs and entropies of each row's last `width` tokens. Masked tokens get zeros."""
        rows = [_sequence(*row, width) for row in zip(ids.tolist(), mask.bool().tolist(), strict=True)]
        if not all(row.prompt_ids for row in rows):
            return None
        # TRL has shuffled the groups, and only neighbours share a prompt.
        scored = [index for index, row in enumerate(rows) if row.scored]
        order = sorted(scored, key=lambda index: (self._kind(rows[index]), rows[index].prompt_ids))
        runtime = self._runtime_of(model)
        logprobs, entropies = through_wrapper(model, partial(self._scores, runtime, [rows[index] for index in order]))

        places = torch.arange(len(rows) * width, device=ids.device).view(-1, width)[order]
        places = places[mask[order, -width:].bool()]
        blank = logprobs.new_zeros(len(rows) * width)
        logprobs, entropies = (blank.index_put((places,), values).view(-1, width) for values in (logprobs, entropies))
        return logprobs, entropies

    def is_correct(self, model: nn.Module) -> bool:
        """Whether TRL's own code gives the same log-probs on every rank, as a new release might not."""
        runtime = self._runtime_of(model)

        def check() -> None:
            ids, mask, width = checks.padded_rows(runtime.model)

            def logprobs(scorer: TrlScorer | None) -> Tensor:
                return scoring.logprobs(self.trainer, scorer, model, ids, mask, width)[mask[:, -width:].bool()]

            checks.check_scores(runtime.model, runtime.dtype, partial(logprobs, self), partial(logprobs, None))

        works = fast_paths.works(runtime, self.path, check, weakref.ref(self.trainer), fallback="TRL's own scoring")
        return all(gather_object([works]))

    def _scores(self, runtime: Runtime, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        if not sequences:
            return zero_loss(runtime).expand(0), torch.zeros(0, device=runtime.device)
        scorer = self._policy_scorer if runtime is self.runtime else Scorer(runtime, self.checkpointing)
        parts = [scorer.score(batch, self._temperature) for batch in scorer.micro_batches(sequences, at_once=True)]
        return torch.cat([part.logprobs for part in parts]), torch.cat([part.entropy for part in parts])

    def _kind(self, sequence: TokenSequence) -> int:
        return length_kind(sequence, self._longest_short_row)

    @cached_property
    def _longest_short_row(self) -> int | None:
        return longest_short_row(self.runtime.model.config)

    @cached_property
    def _policy_scorer(self) -> Scorer:
        """It is kept, since a new one looks at every module of the model."""
        return Scorer(self.runtime, self.checkpointing)

    @property
    def _temperature(self) -> float:
        return getattr(self.trainer, "temperature", 1.0)  # Early releases score without it.

    def _runtime_of(self, model: nn.Module) -> Runtime:
        """TRL scores its reference model too, which gets the policy's settings."""
        base = base_model(model)
        return self.runtime if base is self.runtime.model else replace(self.runtime, model=base, vllm=None)


class LockstepScorer(TrlScorer):
    """DeepSpeed needs the same forward passes on every rank, so each call makes as many, whatever its rows."""

    path = "scoring under DeepSpeed"

    def first_call(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
        """The self-check waits until now, since DeepSpeed moves and casts a model only as training begins."""
        if not self.is_correct(model):
            scoring.attach(self.trainer, None)
            return None
        scoring.attach(self.trainer, self)
        return self(model, ids, mask, width)

    def _scores(self, runtime: Runtime, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        kinds = [0] if self._longest_short_row is None else LENGTH_KINDS
        parts = [self._one_pass(runtime, [each for each in sequences if self._kind(each) == kind]) for kind in kinds]
        logprobs, entropies = zip(*parts, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _one_pass(self, runtime: Runtime, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        filler = TokenSequence((0,), (0,), (True,))
        batch = MicroBatch(sequences or [filler], Keep.INPUT if self.checkpointing else Keep.ALL)
        logprobs, entropies, *_ = Scorer(runtime).score(batch, self._temperature)
        count = sum(sequence.scored for sequence in sequences)
        return logprobs[:count], entropies[:count]


def _sequence(ids: list[int], mask: list[bool], width: int) -> TokenSequence:
    prompt, completion = (tuple(compress(ids[part], mask[part])) for part in (slice(-width), slice(-width, None)))
    return TokenSequence(prompt, completion, (True,) * len(completion))
