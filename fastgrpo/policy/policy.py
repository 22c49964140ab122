"""The settings that fastgrpo keeps beside a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.patches.architecture import context_limit
from fastgrpo.patches.loading import keep_4bit_layout
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy.memory import Checkpointing
from fastgrpo.runs.run import Run

_ATTRIBUTE = "_fastgrpo_runtime"


@dataclass(eq=False)
class VllmSettings:
    required: bool = False  # If not, the built-in engine takes over where vLLM cannot serve.
    max_lora_rank: int = 64
    enabled: bool = True  # False once the built-in engine has taken over


@dataclass(eq=False)
class Policy:
    """`model` is the transformers model itself. An adapter's layers live inside it, so it is the policy too."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype  # of the arithmetic; parameters are trained in fp32 whatever this is
    max_seq_length: int
    gpu_memory_utilization: float | None = None
    checkpointing: Checkpointing = None
    vllm: VllmSettings | None = None  # if vLLM was asked for
    version: int = 0  # of the weights: the optimizer steps that the current run has taken
    partitioned: bool = False  # by ZeRO-3, where a weight is whole only while its own module runs
    adapter_folder: Path | None = None  # that the adapter was loaded from
    base_vocabulary: int | None = (
        None  # the rows of the embeddings, as they are in the base model's files
    )
    has_merged_adapter: bool = False  # If so, the base weights are no longer those of any file.
    has_default_targets: bool = False  # whether `get_peft_model` chose the adapter's layers
    is_bf16_for_speed: bool = (
        False  # On a CPU, `dtype` is bf16 by our choice, and the weights are in fp32.
    )
    max_rows: int | None = None  # that are sampled at once; set after running out of memory
    warm_weights: dict[str, torch.Tensor] = field(
        default_factory=dict
    )  # the adapter's, after `warm_start`
    run: Run = field(default_factory=Run)  # that trained the model, if that is known

    def __post_init__(self) -> None:
        keep_4bit_layout(self.model)

    def attach(self) -> "Policy":
        """Store these settings on the model, where `of` and `find` look for them."""
        setattr(self.model, _ATTRIBUTE, self)
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy has weights of its own, which vLLM does not share, so it uses the built-in engine."""
        return vars(self) | {"vllm": None}

    @staticmethod
    def find(model: object) -> "Policy | None":
        return vars(base_model(model)).get(_ATTRIBUTE) if isinstance(model, nn.Module) else None

    @classmethod
    def of(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None = None) -> "Policy":
        """The policy of a model or of a `PeftModel`. A model that we didn't load gets one, if there is a tokenizer."""
        if policy := cls.find(model):
            return policy
        if tokenizer is None:
            raise ValueError(
                "This model did not come from FastModel.from_pretrained, so its tokenizer must be given too."
            )
        base = base_model(model)
        return cls(base, tokenizer, base.dtype, context_limit(base.config)).attach()

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def uses_vllm(self) -> bool:
        return self.vllm is not None and self.vllm.enabled

    def go_back_to_fp32(self) -> None:
        """If bf16 was only our choice for this CPU."""
        if self.is_bf16_for_speed:
            self.dtype = torch.float32
            self.is_bf16_for_speed = False

    @property
    def stored_dtype(self) -> torch.dtype:
        """The precision that was asked for, or that the weights were loaded in."""
        return torch.float32 if self.is_bf16_for_speed else self.dtype

    def autocast(self, *, keep_casts: bool = False) -> torch.autocast:
        """`keep_casts` reuses half-precision copies of fp32 weights, which is safe only while nothing is trained."""
        half = self.dtype != torch.float32
        kind = "cpu" if self.device.type == "meta" else self.device.type
        return torch.autocast(
            kind, self.dtype if half else None, enabled=half, cache_enabled=keep_casts
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout inside the block, and each module's own mode back after it."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                vars(module)["training"] = (
                    False  # `eval` takes several times as long, and this runs in every step.
                )
            yield
        finally:
            for module in training:
                vars(module)["training"] = True

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Run a self-check inside this block."""
        with torch.inference_mode(False), self.evaluating(), self.autocast():
            yield
