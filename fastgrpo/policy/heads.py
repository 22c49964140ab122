"""A model's predictions of next tokens: hidden states for the fused kernels, or plain logits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels import chunked_kl, fused_logprob
from fastgrpo.patches.architecture import logit_transform
from fastgrpo.patches.attributes import replaced


@dataclass(frozen=True)
class TeacherHead:
    """Two heads may have different numbers of spare rows. It has only the rows that both have."""

    weight: Tensor
    bias: Tensor | None
    scale: float  # of its logits, over that of the student's

    @classmethod
    def of(
        cls, model: PreTrainedModel, student: PreTrainedModel, device: torch.device
    ) -> "TeacherHead":
        head = model.get_output_embeddings()
        students = student.get_output_embeddings()
        size = min(len(head.weight), len(students.weight))
        scale = logit_transform(model.config)[0] / logit_transform(student.config)[0]
        weight = head.weight.detach()[:size].to(device)
        bias = None
        if head.bias is not None:
            bias = scale * head.bias.detach()[:size].to(device)
        elif students.bias is not None:  # The kernel would take the student's.
            bias = weight.new_zeros(size)
        return cls(weight, bias, scale)


@dataclass(frozen=True)
class FusedPrediction:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None
    temperature: float

    @classmethod
    def of(cls, model: PreTrainedModel, hidden: Tensor, temperature: float) -> "FusedPrediction":
        head = model.get_output_embeddings()
        weight = head.weight
        bias = head.bias
        if not torch.is_grad_enabled():
            # The reference's weights are swapped in only for the forward pass, so keep the values.
            weight = weight.detach()
            if bias is not None:
                bias = bias.detach()
        scale, softcap = logit_transform(model.config)
        return cls(hidden, weight, bias, scale, softcap, temperature)

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' log-probs, and the entropies."""
        return fused_logprob(self.hidden, self.weight, targets, **self._options)

    def kl(self, reference: "Prediction") -> Tensor:
        assert isinstance(reference, FusedPrediction)
        is_shared = reference.weight.data_ptr() == self.weight.data_ptr()
        is_shared &= reference.weight.shape == self.weight.shape  # On `meta`, every address is 0.
        return chunked_kl(
            self.hidden,
            reference.hidden,
            self.weight,
            ref_weight=None if is_shared else reference.weight,
            ref_bias=reference.bias,
            **self._options,
        )

    def kl_to_teacher(self, head: TeacherHead, states: Tensor) -> Tensor:
        size = len(head.weight)
        bias = None if self.bias is None else self.bias[:size]
        student = replace(self, weight=self.weight[:size], bias=bias)
        teacher = replace(self, hidden=states * head.scale, weight=head.weight, bias=head.bias)
        return student.kl(teacher)

    def entropy(self) -> Tensor:
        """With a gradient. It is log(V) less the KL to the uniform distribution (all logits 0)."""
        bias = None if self.bias is None else torch.zeros_like(self.bias)
        uniform = replace(self, hidden=torch.zeros_like(self.hidden), bias=bias)
        return math.log(len(self.weight)) - self.kl(uniform)

    @property
    def _options(self) -> dict[str, Any]:
        return {
            "bias": self.bias,
            "logit_scale": self.logit_scale,
            "softcap": self.softcap,
            "temperature": self.temperature,
        }


@dataclass(frozen=True)
class PartitionedPrediction(FusedPrediction):
    """For ZeRO-3. The kernel runs as the head's `forward`, so that DeepSpeed gathers the weight."""

    head: nn.Module

    @classmethod
    def of(
        cls, model: PreTrainedModel, hidden: Tensor, temperature: float
    ) -> "PartitionedPrediction":
        head = model.get_output_embeddings()
        scale, softcap = logit_transform(model.config)
        return cls(hidden, head.weight, head.bias, scale, softcap, temperature, head)

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        def fused(hidden: Tensor) -> tuple[Tensor, Tensor]:
            return FusedPrediction.logprobs(replace(self, hidden=hidden), targets)

        with replaced(self.head, forward=fused):
            return self.head(self.hidden)


@dataclass(frozen=True)
class PlainPrediction:
    """For a head that is more than a scaled and capped linear layer, such as one with LoRA."""

    log_softmax: Tensor

    @classmethod
    def of(cls, logits: Tensor, temperature: float) -> "PlainPrediction":
        return cls((logits.float() / temperature).log_softmax(1))

    def logprobs(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        entropy = torch.special.entr(self.log_softmax.detach().exp()).sum(1)
        return self.log_softmax.gather(1, targets[:, None])[:, 0], entropy

    def entropy(self) -> Tensor:
        return -(self.log_softmax.exp() * self.log_softmax).sum(1)

    def kl(self, reference: "Prediction") -> Tensor:
        assert isinstance(reference, PlainPrediction)
        return (self.log_softmax.exp() * (self.log_softmax - reference.log_softmax)).sum(1)


Prediction = FusedPrediction | PlainPrediction
