"""Scores TRL's padded rows with our packing and our fused head."""

import weakref
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from fastgrpo.layers.activations import Keep
from fastgrpo.patches.rotary import longest_short_row
from fastgrpo.patches.trl import scoring
from fastgrpo.patches.wrappers import base_model, through_wrapper
from fastgrpo.policy import checks, fast_paths
from fastgrpo.policy.memory import Checkpointing
from fastgrpo.policy.memory.device import DeviceMemory
from fastgrpo.policy.packing import LENGTH_KINDS, TokenSequence, length_kind
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import MicroBatch, Scorer, zero_loss


@dataclass
class TrlScorer:
    path: ClassVar[str] = "scoring for TRL"

    trainer: Any
    policy: Policy
    checkpointing: Checkpointing

    def __call__(
        self, model: nn.Module, ids: Tensor, mask: Tensor, width: int
    ) -> tuple[Tensor, Tensor] | None:
        """The log-probs and entropies of each row's last `width` tokens, or 0 where masked."""
        rows = [
            _sequence(row_ids, row_mask, width)
            for row_ids, row_mask in zip(ids.tolist(), mask.bool().tolist(), strict=True)
        ]
        if not all(row.prompt_ids for row in rows):
            return None
        # TRL has shuffled the groups, and only neighbours share a prompt.
        scored = [index for index, row in enumerate(rows) if row.scored]
        order = sorted(scored, key=lambda index: (self._kind(rows[index]), rows[index].prompt_ids))
        sequences = [rows[index] for index in order]
        policy = self._policy_of(model)
        logprobs, entropies = through_wrapper(model, partial(self._scores, policy, sequences))

        # Put each token's scores back in its place in TRL's padded rows.
        places = torch.arange(len(rows) * width, device=ids.device).view(-1, width)[order]
        places = places[mask[order, -width:].bool()]
        blank = logprobs.new_zeros(len(rows) * width)
        logprobs = blank.index_put((places,), logprobs).view(-1, width)
        entropies = blank.index_put((places,), entropies).view(-1, width)
        return logprobs, entropies

    def is_correct(self, model: nn.Module) -> bool:
        """Whether TRL's own code gives the same log-probs on every rank. A new release may not."""
        policy = self._policy_of(model)

        def check() -> None:
            ids, mask, width = checks.padded_rows(policy.model)

            def logprobs(scorer: TrlScorer | None) -> Tensor:
                padded = scoring.logprobs(self.trainer, scorer, model, ids, mask, width)
                return padded[mask[:, -width:].bool()]

            ours = partial(logprobs, self)
            theirs = partial(logprobs, None)
            checks.check_scores(policy.model, policy.dtype, ours, theirs)

        works = fast_paths.works(
            policy, self.path, check, weakref.ref(self.trainer), fallback="TRL's own scoring"
        )
        return all(gather_object([works]))

    def _scores(self, policy: Policy, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        if not sequences:
            return zero_loss(policy).expand(0), torch.zeros(0, device=policy.device)
        scorer = self._scorer_for(policy)
        batches = scorer.micro_batches(sequences, at_once=True)
        parts = [scorer.score(batch, self._temperature) for batch in batches]
        logprobs = torch.cat([part.logprobs for part in parts])
        entropies = torch.cat([part.entropy for part in parts])
        return logprobs, entropies

    def _scorer_for(self, policy: Policy) -> Scorer:
        if policy is self.policy:
            return self._policy_scorer
        return Scorer(policy, self.checkpointing)

    def _kind(self, sequence: TokenSequence) -> int:
        return length_kind(sequence, self._longest_short_row)

    @cached_property
    def _longest_short_row(self) -> int | None:
        return longest_short_row(self.policy.model.config)

    @cached_property
    def _policy_scorer(self) -> Scorer:
        """Kept between calls, since a new `Scorer` looks at every module of the model."""
        return Scorer(self.policy, self.checkpointing)

    @property
    def _temperature(self) -> float:
        return getattr(self.trainer, "temperature", 1.0)  # Early releases score without it.

    def _policy_of(self, model: nn.Module) -> Policy:
        """TRL scores its reference model too, which gets the policy's settings."""
        base = base_model(model)
        if base is self.policy.model:
            return self.policy
        return replace(self.policy, model=base, vllm=None, memory=DeviceMemory())


class LockstepScorer(TrlScorer):
    """Makes a fixed number of forward passes, since DeepSpeed needs the same on every rank."""

    path = "scoring under DeepSpeed"

    def first_call(
        self, model: nn.Module, ids: Tensor, mask: Tensor, width: int
    ) -> tuple[Tensor, Tensor] | None:
        """Run the self-check, and then score.

        The check cannot run earlier, since DeepSpeed moves and casts a model as training begins.
        """
        if not self.is_correct(model):
            scoring.attach(self.trainer, None)
            return None
        scoring.attach(self.trainer, self)
        return self(model, ids, mask, width)

    def _scores(self, policy: Policy, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        kinds = [0] if self._longest_short_row is None else LENGTH_KINDS
        parts = []
        for kind in kinds:
            of_this_kind = [sequence for sequence in sequences if self._kind(sequence) == kind]
            parts.append(self._one_pass(policy, of_this_kind))
        logprobs, entropies = zip(*parts, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _one_pass(self, policy: Policy, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        filler = TokenSequence((0,), (0,), (True,))
        keep = Keep.INPUT if self.checkpointing else Keep.ALL
        batch = MicroBatch(sequences or [filler], keep)
        logprobs, entropies, *_ = Scorer(policy).score(batch, self._temperature)
        count = sum(sequence.scored for sequence in sequences)
        return logprobs[:count], entropies[:count]


def _sequence(ids: list[int], mask: list[bool], width: int) -> TokenSequence:
    prompt = tuple(compress(ids[:-width], mask[:-width]))
    completion = tuple(compress(ids[-width:], mask[-width:]))
    return TokenSequence(prompt, completion, (True,) * len(completion))
