"""A loaded model, with all that fastgrpo keeps beside it."""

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
from fastgrpo.policy.memory.device import DeviceMemory
from fastgrpo.runs.run import Run

_ATTRIBUTE = "_fastgrpo_runtime"


@dataclass(eq=False)
class VllmSettings:
    required: bool = False  # If not, the built-in engine takes over where vLLM cannot serve.
    max_lora_rank: int = 64
    enabled: bool = True  # False once the built-in engine has taken over


@dataclass(eq=False)
class Origin:
    """Where the weights came from, which saving and resuming need to know."""

    adapter_folder: Path | None = None  # that the adapter was loaded from
    commit: str | None = None  # of the Hub repository that was named
    base_commit: str | None = None  # of the base model's, which differs for an adapter
    base_subfolder: str | None = None
    base_vocabulary: int | None = None  # the rows of the embeddings in the base model's files
    has_merged_adapter: bool = False  # If so, the base weights are no longer those of any file.
    has_default_targets: bool = False  # whether `get_peft_model` chose the adapter's layers
    warm_weights: dict[str, torch.Tensor] = field(default_factory=dict)  # after `warm_start`


@dataclass(eq=False)
class Policy:
    """`model` is the transformers model itself. An adapter's layers live inside it.

    Public entry points look the policy up with `of`, and pass it on as an argument. A trainer works
    on a copy from `dataclasses.replace`, so that its precision does not become the model's. Such a
    copy shares `origin`, `vllm` and the engine in `memory` with the original.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype  # of the arithmetic; parameters are trained in fp32 whatever this is
    max_seq_length: int
    gpu_memory_utilization: float | None = None
    checkpointing: Checkpointing = None
    vllm: VllmSettings | None = None  # if vLLM was asked for
    version: int = 0  # of the weights: the optimizer steps that the current run has taken
    partitioned: bool = False  # by ZeRO-3, where a weight is whole only while its own module runs
    is_bf16_for_speed: bool = False  # We chose bf16 for this CPU, and the weights are in fp32.
    memory: DeviceMemory = field(default_factory=DeviceMemory)
    origin: Origin = field(default_factory=Origin)
    run: Run = field(default_factory=Run)  # that trained the model, if that is known

    def __post_init__(self) -> None:
        keep_4bit_layout(self.model)
        self.memory = self.memory.for_another_policy()  # `replace` passes the original's.

    def attach(self) -> "Policy":
        """Store the policy on its model, where `of` and `find` look for it."""
        setattr(self.model, _ATTRIBUTE, self)
        return self

    def __getstate__(self) -> dict[str, object]:
        """vLLM does not share the weights of a deep copy, so that uses the built-in engine."""
        return vars(self) | {"vllm": None}

    @staticmethod
    def find(model: object) -> "Policy | None":
        if not isinstance(model, nn.Module):
            return None
        return vars(base_model(model)).get(_ATTRIBUTE)

    @classmethod
    def of(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None = None) -> "Policy":
        """The policy of a model or a `PeftModel`. Given a tokenizer, any other model gets one."""
        policy = cls.find(model)
        if policy:
            return policy
        if tokenizer is None:
            raise ValueError(
                "This model did not come from FastModel.from_pretrained, so its tokenizer must be "
                "given too."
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
        """Compute in fp32 again, if bf16 was only our choice for this CPU."""
        if self.is_bf16_for_speed:
            self.dtype = torch.float32
            self.is_bf16_for_speed = False

    @property
    def stored_dtype(self) -> torch.dtype:
        """The precision that was asked for, or that the weights were loaded in."""
        return torch.float32 if self.is_bf16_for_speed else self.dtype

    def autocast(self, *, keep_casts: bool = False) -> torch.autocast:
        """`keep_casts` reuses half-precision copies of fp32 weights, so nothing may be trained."""
        device_type = self.device.type
        if self.dtype == torch.float32:
            return torch.autocast(device_type, enabled=False, cache_enabled=keep_casts)
        return torch.autocast(device_type, self.dtype, cache_enabled=keep_casts)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout inside the block, and each module's own mode back after it."""
        training = [module for module in self.model.modules() if module.training]
        try:
            # `eval` takes several times as long, and this runs in every step.
            for module in training:
                vars(module)["training"] = False
            yield
        finally:
            for module in training:
                vars(module)["training"] = True

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Run a self-check inside this block."""
        with torch.inference_mode(False), self.evaluating(), self.autocast():
            yield
