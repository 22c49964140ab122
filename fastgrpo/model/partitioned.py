"""A model under ZeRO-3, where a weight is whole only during its own module's forward and backward passes."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.model.heads import FusedPrediction
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling import forward
from fastgrpo.modeling.forward import is_plain_attention
from fastgrpo.patches.architecture import logit_transform
from fastgrpo.patches.attributes import replaced


@dataclass(frozen=True)
class PartitionedPrediction(FusedPrediction):
    """The fused kernel runs as the head's `forward`, so DeepSpeed gathers the weight for it, and again for backward."""

    head: nn.Module

    @classmethod
    def of(cls, model: PreTrainedModel, inputs: forward.ModelInput, temperature: float) -> "PartitionedPrediction":
        head, hidden = model.get_output_embeddings(), forward.hidden_states(model, inputs)
        return cls(hidden, head.weight, head.bias, *logit_transform(model.config), temperature, head)

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        def fused(hidden: Tensor) -> tuple[Tensor, Tensor]:
            settings = self.logit_scale, self.softcap, self.temperature
            return FusedPrediction(hidden, self.weight, self.bias, *settings).logprobs(targets)

        with replaced(self.head, forward=fused):
            return self.head(self.hidden)


class PartitionedRuntime(Runtime):
    """For scoring alone. A self-check's backward pass would upset DeepSpeed, so the caller checks the log-probs."""

    fused_prediction = PartitionedPrediction

    @cached_property
    def packs(self) -> bool:
        with self.checking():
            return is_plain_attention(self.model)

    @property
    def fuses_layers(self) -> bool:
        """They read their children's weights without calling them."""
        return False
