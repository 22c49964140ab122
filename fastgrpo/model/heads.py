"""A model's next-token distributions at some places: hidden states for the fused kernels, or logits for their twin."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.kernels import chunked_kl, fused_logprob
from fastgrpo.modeling import forward
from fastgrpo.patches.architecture import logit_transform


@dataclass(frozen=True)
class FusedPrediction:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None
    temperature: float

    @classmethod
    def of(cls, model: PreTrainedModel, inputs: forward.ModelInput, temperature: float) -> "FusedPrediction":
        head = model.get_output_embeddings()
        weight, bias = head.weight, head.bias
        if not torch.is_grad_enabled():
            # A reference's head must keep these values when the parameters get the policy's back.
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        return cls(forward.hidden_states(model, inputs), weight, bias, *logit_transform(model.config), temperature)

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' log-probs, and the entropies."""
        return fused_logprob(
            self.hidden,
            self.weight,
            targets,
            bias=self.bias,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            temperature=self.temperature,
        )

    def kl(self, reference: "Prediction") -> Tensor:
        assert isinstance(reference, FusedPrediction)
        return chunked_kl(
            self.hidden,
            reference.hidden,
            self.weight,
            bias=self.bias,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            temperature=self.temperature,
            ref_weight=None if reference.weight.data_ptr() == self.weight.data_ptr() else reference.weight,
            ref_bias=reference.bias,
        )


@dataclass(frozen=True)
class PlainPrediction:
    """For a head that is more than a linear layer with a scale and a cap, such as one with an adapter on it."""

    log_softmax: Tensor

    @classmethod
    def of(cls, model: PreTrainedModel, inputs: forward.ModelInput, temperature: float) -> "PlainPrediction":
        return cls((forward.logits(model, inputs).float() / temperature).log_softmax(1))

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        entropy = torch.special.entr(self.log_softmax.detach().exp()).sum(1)
        return self.log_softmax.gather(1, targets[:, None])[:, 0], entropy

    def kl(self, reference: "Prediction") -> Tensor:
        assert isinstance(reference, PlainPrediction)
        return (self.log_softmax.exp() * (self.log_softmax - reference.log_softmax)).sum(1)


Prediction = FusedPrediction | PlainPrediction
