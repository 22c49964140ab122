"""Chooses a model's engine, keeps it from one rollout to the next, and keeps sampling going when memory runs out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from weakref import WeakValueDictionary

from fastgrpo.kernels.out_of_memory import OutOfMemoryGuard
from fastgrpo.kernels.torch_settings import without_cudnn_attention
from fastgrpo.model import fast_paths, serving
from fastgrpo.model.runtime import Runtime
from fastgrpo.model.threads import THREADS
from fastgrpo.rollout import engine
from fastgrpo.rollout.engine import MAX_ROWS, Engine
from fastgrpo.rollout.padded import PaddedEngine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.types import Completion, TokenIds
from fastgrpo.rollout.vllm import VllmEngine

logger = logging.getLogger(__name__)

# The one engine that may hold memory for a model, by the model's id. A copy of the model would take an attribute along.
_holders: WeakValueDictionary[int, "AutoEngine"] = WeakValueDictionary()


def best_engine(runtime: Runtime) -> Engine:
    padded = PaddedEngine(runtime.model, runtime.tokenizer, runtime.max_seq_length)
    return serving.vllm_engine(runtime) or fast_paths.builtin_engine(runtime) or padded


def generate(runtime: Runtime, prompts: Sequence[TokenIds], params: SamplingParams) -> list[list[Completion]]:
    return engine.generate(AutoEngine(runtime), prompts, params)


def held_bytes(runtime: Runtime) -> int:
    """The memory that `release` would give back."""
    holder = _holders.get(id(runtime.model))
    return holder.held_bytes if holder else 0


def has_unfinished_rows(runtime: Runtime) -> bool:
    """Whether `release` would make the engine prefill some rows again."""
    holder = _holders.get(id(runtime.model))
    return bool(holder and holder.rows)


def release(runtime: Runtime) -> None:
    """Release the engine that holds memory for this model, if one does. It starts again at its next step."""
    if holder := _holders.get(id(runtime.model)):
        holder.release()


class AutoEngine(Engine):
    """Runs its requests on the model's best engine, whose memory it keeps until `release` or until another starts.

    From a step until `pause`, `weights_changed` or `release`, the model is in eval mode and under autocast.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.model, runtime.tokenizer, runtime.max_seq_length)
        self._runtime = runtime
        self._inner: Engine | None = None
        self._made_for: list[object] = []
        self._sampling_mode: ExitStack | None = None  # None while other code may use the model

    def advance(self, rows: list[Row]) -> None:
        inner = self._inner_engine()
        THREADS.adjust()
        with OutOfMemoryGuard() as guard:
            inner.advance(rows)
        if guard.ran_out():
            self._go_on_with_fewer_rows(rows)

    def pause(self) -> None:
        if self._inner:
            self._inner.pause()
        self._give_model_back()

    def weights_changed(self) -> None:
        self.pause()
        if self._inner:
            self._inner.weights_changed()

    @property
    def held_bytes(self) -> int:
        return self._inner.held_bytes if self._inner else 0

    def free_memory(self) -> None:
        inner, self._inner = self._inner, None
        try:
            if inner:
                del _holders[id(self.model)]
                inner.free_memory()
        finally:
            self._give_model_back()

    def new_seed(self) -> int:
        return self._inner_engine().new_seed()

    def _inner_engine(self) -> Engine:
        if self._inner and self._sampling_mode:
            return self._inner
        runtime = self._runtime
        if self._inner is None:
            release(runtime)
        best = best_engine(runtime)  # vLLM stops at an error, and starts again here.
        made_for = [runtime.device, runtime.dtype, *_settings(best)]
        if self._inner is None or made_for != self._made_for:
            self.release()
            self._inner, self._made_for, _holders[id(self.model)] = best, made_for, self
            if not runtime.uses_vllm:
                fast_paths.warn_of_foreign_patches(runtime)
        self._inner.max_rows = runtime.max_rows
        self._sampling_mode = ExitStack()
        for mode in (runtime.evaluating(), runtime.autocast(keep_casts=True), without_cudnn_attention()):
            self._sampling_mode.enter_context(mode)
        self._sampling_mode.enter_context(THREADS.following_the_load(runtime.device))
        return self._inner

    def _give_model_back(self) -> None:
        mode, self._sampling_mode = self._sampling_mode, None
        if mode:
            mode.close()

    def _go_on_with_fewer_rows(self, rows: list[Row]) -> None:
        """Rows keep their tokens. Each has its own random numbers, so it ends as it would have."""
        runtime, was_vllm = self._runtime, isinstance(self._inner, VllmEngine)
        self.release()
        if runtime.max_rows == 1:
            runtime.max_rows = None  # A notebook's next try will ask for less.
            raise MemoryError(
                f"One sequence alone, a prompt of up to {max(len(row.request.prompt_ids) for row in rows):,} tokens "
                f"and a completion of {max(row.limit for row in rows):,}, does not fit in memory for sampling. Lower "
                "max_completion_length (max_tokens in SamplingParams) or max_prompt_length, or load with "
                "load_in_4bit=True or a smaller model."
            )
        runtime.max_rows = max(1, min(len(rows), runtime.max_rows or MAX_ROWS) // 2)
        logger.warning("fastgrpo: sampling ran out of memory. Trying again, %d rows at a time.", runtime.max_rows)
        for row in rows:
            if was_vllm and row.params.seed is not None:  # vLLM can repeat a seed's numbers only from their start.
                self.submit(row.request)


def _settings(engine: Engine) -> list[object]:
    """Equal for two engines that work alike. Their functions are made anew each time, so only having one counts."""
    values = (getattr(engine, each.name) for each in fields(engine) if each.init and each.name != "max_rows")
    return [type(engine), *(callable(value) or value for value in values)]
