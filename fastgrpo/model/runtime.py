"""What fastgrpo keeps beside a transformers model: its settings, and the fast paths that it has been proved on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.kernels.selfcheck import NotNeeded, passes
from fastgrpo.model import checks, memory, packing
from fastgrpo.model.heads import FusedPrediction, PlainPrediction, Prediction
from fastgrpo.model.serving import Serving
from fastgrpo.patches.architecture import context_limit, is_plain_attention
from fastgrpo.patches.attention import routed_attention
from fastgrpo.patches.checkpointing import checkpointed
from fastgrpo.patches.forward import ModelInput
from fastgrpo.patches.loading import keep_4bit_layout
from fastgrpo.patches.wrappers import base_model
from fastgrpo.rollout.builtin import BuiltinEngine
from fastgrpo.rollout.padded import PaddedEngine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import Engine, Group, TokenIds

_ATTRIBUTE = "_fastgrpo_runtime"


@dataclass(eq=False)
class Runtime:
    """`model` is the transformers model itself. An adapter's layers live inside it, so it is the policy too."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype  # of the arithmetic; trainable parameters are fp32 whatever this is
    max_seq_length: int
    gpu_memory_utilization: float | None = None
    checkpointing: bool | None = None  # None follows memory
    serving: Serving | None = None  # while vLLM is the engine

    def __post_init__(self) -> None:
        keep_4bit_layout(self.model)

    def attach(self) -> "Runtime":
        """Keep this with the model, where `of` and `find` look."""
        setattr(self.model, _ATTRIBUTE, self)
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy has weights of its own, which vLLM does not share, so it uses the built-in engine."""
        return vars(self) | {"serving": None}

    @staticmethod
    def find(model: object) -> "Runtime | None":
        return vars(base_model(model)).get(_ATTRIBUTE) if isinstance(model, nn.Module) else None

    @classmethod
    def of(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None = None) -> "Runtime":
        """The runtime of a model or of a `PeftModel`. A model that we didn't load gets one, if there is a tokenizer."""
        if runtime := cls.find(model):
            return runtime
        if tokenizer is None:
            raise ValueError(
                "This model did not come from FastModel.from_pretrained, so its tokenizer must be given too."
            )
        base = base_model(model)
        return cls(base, tokenizer, base.dtype, context_limit(base.config)).attach()

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def packs(self) -> bool:
        def check() -> None:
            if not is_plain_attention(self.model):
                raise NotNeeded("its tokens meet outside plain causal attention")
            checks.check_packing(self.model, self.dtype)

        return self.proves("packed attention", check, fallback="padded rows")

    @property
    def fuses_head(self) -> bool:
        # An adapter may wrap the head at any time, so its type is not remembered.
        return type(self.model.get_output_embeddings()) is nn.Linear and self._head_is_understood

    @cached_property
    def _head_is_understood(self) -> bool:
        return self.proves("the fused head", partial(checks.check_head, self.model), fallback="the model's own logits")

    @cached_property
    def _decodes(self) -> bool:
        engine = BuiltinEngine(self.model, self.tokenizer, checks.CONTEXT_NEEDED, self._cache_bytes)
        check = partial(checks.check_engine, self.model, engine, self.dtype)
        return self.packs and self.proves("the built-in engine's cache", check, fallback="transformers' generate")

    def vllm(self, *, training: bool = False) -> Engine | None:
        """The vLLM engine, if it was asked for and can serve the model as it is now."""
        engine = self.serving.engine(self, training=training) if self.serving else None
        if engine is None:
            self.serving = None
        return engine

    @property
    def engine(self) -> Engine:
        if engine := self.vllm():
            return engine
        if self._decodes:
            return BuiltinEngine(self.model, self.tokenizer, self.max_seq_length, self._cache_bytes)
        return PaddedEngine(self.model, self.tokenizer, self.max_seq_length)

    def generate(self, prompts: Sequence[TokenIds], params: SamplingParams) -> list[Group]:
        engine = self.engine
        with self.evaluating(), self.autocast(keep_casts=True):
            return engine.generate(prompts, params)

    def batch(self, episodes: Sequence[packing.Episode]) -> packing.Batch:
        return (packing.pack if self.packs else packing.pad)(episodes, self.device)

    def predict(self, inputs: ModelInput, temperature: float, *, recompute: bool = False) -> Prediction:
        """Run the model. Call it, and the result's methods, under `autocast`."""
        prediction = FusedPrediction if self.fuses_head else PlainPrediction
        with checkpointed(self.model, recompute, partial(routed_attention, self.model, inputs.attention)):
            return prediction.of(self.model, inputs, temperature)

    def plan(self, checkpointing: bool | None) -> memory.UpdatePlan:
        return memory.plan_update(
            self.model.config, self.dtype, self.device, checkpointing=checkpointing, fused_head=self.fuses_head
        )

    def zero_loss(self) -> torch.Tensor:
        """For a batch with nothing to learn from. The optimizer, a loss scaler and DDP still need a backward pass."""
        return sum(
            (p.flatten()[:0].sum() for p in self.model.parameters() if p.requires_grad),
            torch.zeros((), device=self.device),
        )

    def autocast(self, *, keep_casts: bool = False) -> torch.autocast:
        """`keep_casts` reuses the half copies of fp32 weights, which is safe only while they don't change or train."""
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half, cache_enabled=keep_casts)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout inside the block, and each module's own mode back after it."""
        training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    @contextmanager
    def checking(self) -> Iterator[None]:
        """The conditions of a self-check."""
        with torch.inference_mode(False), self.evaluating(), self.autocast():
            yield

    def _cache_bytes(self) -> int:
        return memory.cache_bytes(self.device, self.gpu_memory_utilization)

    def proves(self, path: str, check: Callable[[], object], *, fallback: str) -> bool:
        with self.checking():
            return passes(f"{path} on {type(self.model).__name__}", check, fallback=fallback)
