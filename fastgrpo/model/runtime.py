"""What fastgrpo keeps beside a transformers model: its settings, and the fast paths that it has been proved on."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.kernels.out_of_memory import unless_out_of_memory
from fastgrpo.kernels.selfcheck import NotNeeded, passes, warn_once
from fastgrpo.kernels.torch_settings import without_cudnn_attention
from fastgrpo.model import checks, memory, packing
from fastgrpo.model.heads import FusedPrediction, PlainPrediction, Prediction
from fastgrpo.model.memory.footprint import Footprint
from fastgrpo.model.serving import Serving
from fastgrpo.modeling import layers
from fastgrpo.modeling.activations import Keep
from fastgrpo.modeling.foreign import foreign_patches
from fastgrpo.modeling.forward import ModelInput, is_plain_attention
from fastgrpo.modeling.llama import llama_parts
from fastgrpo.modeling.lora import has_live_adapter
from fastgrpo.patches.architecture import context_limit
from fastgrpo.patches.attention import routed_attention
from fastgrpo.patches.checkpointing import checkpointed
from fastgrpo.patches.loading import keep_4bit_layout
from fastgrpo.patches.wrappers import base_model
from fastgrpo.rollout import graphs
from fastgrpo.rollout.builtin import MAX_ROWS, BuiltinEngine
from fastgrpo.rollout.padded import PaddedEngine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import Engine, Group, TokenIds

logger = logging.getLogger(__name__)

_ATTRIBUTE = "_fastgrpo_runtime"


@dataclass(eq=False)
class Runtime:
    """`model` is the transformers model itself. An adapter's layers live inside it, so it is the policy too."""

    fused_prediction: ClassVar[type[FusedPrediction]] = FusedPrediction

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype  # of the arithmetic; trainable parameters are fp32 whatever this is
    max_seq_length: int
    gpu_memory_utilization: float | None = None
    checkpointing: memory.Checkpointing = None
    serving: Serving | None = None  # while vLLM is the engine
    _most_rows: int = sys.maxsize  # half of the fewest that did not fit in a rollout
    _verdicts: dict[tuple[object, ...], bool] = field(default_factory=dict)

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

    @property
    def packs(self) -> bool:
        def check() -> None:
            if not is_plain_attention(self.model):
                raise NotNeeded("its tokens meet outside plain causal attention")
            checks.check_packing(self.model, self.dtype)

        return self._proved("packed attention", check, fallback="padded rows", applies_adapter=False)

    @property
    def fuses_head(self) -> bool:
        # An adapter may wrap the head at any time, so its type is not remembered.
        return type(self.model.get_output_embeddings()) is nn.Linear and self._proved(
            "the fused head", partial(checks.check_head, self.model), fallback="the model's own logits",
            applies_adapter=False,
        )  # fmt: skip

    @property
    def fuses_layers(self) -> bool:
        check = partial(checks.check_layers, self.model, self.dtype)
        return self._proved("the fused layers", check, fallback="the model's own layers")

    def _builtin_engine(self) -> BuiltinEngine | None:
        """With each of its fast paths that works, proved one on top of the other."""

        def works(path: str, engine: BuiltinEngine, fallback: str) -> bool:
            return self._proved(path, partial(checks.check_decoding, self.model, engine, self.dtype), fallback=fallback)

        self._mention_foreign_patches()
        engine = BuiltinEngine(self.model, self.tokenizer, checks.CONTEXT_NEEDED, self._cache_bytes)
        if not (self.packs and works("the built-in engine's cache", engine, "transformers' generate")):
            return None
        fused = replace(engine, fused_dtype=self.dtype)
        with self.evaluating():
            step = "the fused decode step" if llama_parts(self.model) else "the general decode step"
        if self.fuses_layers and works(step, fused, "the model's own layers"):
            engine = fused
        if self.device.type == "cuda":
            watched = replace(engine, recorder=lambda: nullcontext(graphs.without_waiting))
            captured = replace(engine, recorder=partial(graphs.cuda_graphs, self.device))
            if works("decoding without waits", watched, "no CUDA graphs") and works(
                "CUDA graphs", captured, "launches"
            ):
                engine = captured
        return replace(engine, max_seq_length=self.max_seq_length)

    def vllm(self, *, training: bool = False) -> Engine | None:
        """The vLLM engine, if it was asked for and can serve the model as it is now."""
        engine = self.serving.engine(self, training=training) if self.serving else None
        if engine is None:
            self.serving = None
        return engine

    @property
    def engine(self) -> Engine:
        return self.vllm() or self._builtin_engine() or PaddedEngine(self.model, self.tokenizer, self.max_seq_length)

    def generate(self, prompts: Sequence[TokenIds], params: SamplingParams) -> list[Group]:
        """When memory runs out, the same completions come from fewer rows at a time."""
        random_state = torch.get_rng_state()
        while True:
            engine = self.engine  # vLLM stops at an error, and starts again here.
            with self.evaluating(), self.autocast(keep_casts=True), without_cudnn_attention():
                groups = unless_out_of_memory(partial(engine.generate, prompts, params, self._most_rows))
            if groups is not None:
                return groups
            if self._most_rows == 1:
                self._most_rows = sys.maxsize  # A notebook's next try will ask for less.
                raise MemoryError(
                    f"One sequence alone, a prompt of up to {max(map(len, prompts)):,} tokens and a completion of "
                    f"{params.max_tokens or self.max_seq_length:,}, does not fit in memory for sampling. Lower "
                    "max_completion_length (max_tokens in SamplingParams) or max_prompt_length, or load with "
                    "load_in_4bit=True or a smaller model."
                )
            self._most_rows = max(1, min(len(prompts) * params.n, MAX_ROWS, self._most_rows) // 2)
            torch.set_rng_state(random_state)
            logger.warning("fastgrpo: sampling ran out of memory. Trying again, %d rows at a time.", self._most_rows)

    def batch(self, sequences: Sequence[packing.TokenSequence]) -> packing.Batch:
        return (packing.pack if self.packs else packing.pad)(sequences, self.device)

    def predict(self, inputs: ModelInput, temperature: float, *, keep: Keep = Keep.ALL) -> Prediction:
        """Run the model. Call it, and the result's methods, under `autocast`."""
        self._mention_foreign_patches()
        prediction: type[Prediction] = self.fused_prediction if self.fuses_head else PlainPrediction
        forwards = layers.for_sequences(self.model, stores=keep is Keep.ALL) if self.fuses_layers else {}

        @contextmanager
        def patches() -> Iterator[None]:
            with routed_attention(self.model, inputs.attention), layers.swapped(forwards), without_cudnn_attention():
                yield

        with (
            checkpointed(self.model, patches, recompute=keep.recomputes, on_host=keep is Keep.INPUT_ON_HOST),
            layers.swapped(forwards),
            without_cudnn_attention(),
        ):
            return prediction.of(self.model, inputs, temperature)

    @property
    def footprint(self) -> Footprint:
        lean = self.fuses_layers and layers.has_lean_mlp(self.model)
        return Footprint(self.model.config, self.dtype, lean, self.fuses_head, uses_triton=self.device.type != "cpu")

    def plan(self, checkpointing: memory.Checkpointing) -> memory.UpdatePlan:
        return memory.plan_update(self.footprint, self.device.type, memory.usable_bytes(self.device), checkpointing)

    def zero_loss(self) -> torch.Tensor:
        """For a batch with nothing to learn from. The optimizer, a loss scaler and DDP still need a backward pass."""
        return sum(
            (p.flatten()[:0].sum() for p in self.model.parameters() if p.requires_grad),
            torch.zeros((), device=self.device),
        )

    def autocast(self, *, keep_casts: bool = False) -> torch.autocast:
        """`keep_casts` reuses the half copies of fp32 weights, which is safe only while they don't change or train."""
        half = self.dtype != torch.float32
        kind = "cpu" if self.device.type == "meta" else self.device.type
        return torch.autocast(kind, self.dtype if half else None, enabled=half, cache_enabled=keep_casts)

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

    def _mention_foreign_patches(self) -> None:
        for notice in foreign_patches(self.model):
            warn_once(notice)

    def _cache_bytes(self) -> int:
        return memory.cache_bytes(self.device, self.gpu_memory_utilization)

    def proves(self, path: str, check: Callable[[], object], *, fallback: str) -> bool:
        if self.device.type == "meta":  # Its work is being counted, and it has no values to compare.
            return True
        with self.checking():
            return passes(f"{path} on {type(self.model).__name__}", check, fallback=fallback)

    def _proved(self, path: str, check: Callable[[], object], *, fallback: str, applies_adapter: bool = True) -> bool:
        """A path is proved once for each device and precision. If it applies the adapter, with one and without."""
        key = (path, self.device, self.dtype, applies_adapter and has_live_adapter(self.model))
        if key not in self._verdicts:
            self._verdicts[key] = self.proves(path, check, fallback=fallback)
        return self._verdicts[key]
