"""Our scoring under DeepSpeed, which needs the same passes, in the same order, on every rank."""

from dataclasses import dataclass
from functools import partial

from accelerate.utils import gather_object
from torch import Tensor, nn

from fastgrpo.model.packing import TokenSequence
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.activations import Keep
from fastgrpo.trl_bridge.scorer import Scorer

_FILLER = TokenSequence((0,), (0,), (True,))


@dataclass
class LockstepScorer(Scorer):
    """One pass for each call, whatever the rows and the free memory are."""

    _works: bool | None = None

    def __call__(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
        if self._works is None:  # DeepSpeed moves, casts and hooks a model only as training or evaluation begins.
            self._works = True  # The check comes back here.
            check = partial(self.check, model)
            passed = self._runtime_of(model).proves("scoring under DeepSpeed", check, fallback="TRL's own scoring")
            self._works = all(gather_object([passed]))
        return super().__call__(model, ids, mask, width) if self._works else None

    def _scores(self, runtime: Runtime, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
        keep = Keep.INPUT if self.checkpointing else Keep.ALL
        logprobs, entropies = self._one_pass(runtime, sequences or [_FILLER], keep)
        count = sum(sequence.scored for sequence in sequences)
        return logprobs[:count], entropies[:count]
