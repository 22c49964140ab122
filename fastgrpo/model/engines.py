"""Chooses a model's engine, and keeps sampling going when memory runs out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from fastgrpo.kernels.out_of_memory import OutOfMemoryGuard
from fastgrpo.kernels.torch_settings import without_cudnn_attention
from fastgrpo.model import fast_paths, serving
from fastgrpo.model.runtime import Runtime
from fastgrpo.rollout import engine
from fastgrpo.rollout.engine import MAX_ROWS, Engine
from fastgrpo.rollout.padded import PaddedEngine
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.types import Completion, TokenIds

logger = logging.getLogger(__name__)


def best_engine(runtime: Runtime) -> Engine:
    padded = PaddedEngine(runtime.model, runtime.tokenizer, runtime.max_seq_length)
    return serving.vllm_engine(runtime) or fast_paths.builtin_engine(runtime) or padded


def generate(runtime: Runtime, prompts: Sequence[TokenIds], params: SamplingParams) -> list[list[Completion]]:
    return engine.generate(AutoEngine(runtime), prompts, params)


class AutoEngine(Engine):
    """Runs its requests on the model's best engine. The model is in eval mode and under autocast until `release`."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.model, runtime.tokenizer, runtime.max_seq_length)
        self._runtime, self._cleanup = runtime, ExitStack()
        self._inner: Engine | None = None

    def advance(self, rows: list[Row]) -> None:
        inner = self._inner_engine()
        with OutOfMemoryGuard() as guard:
            inner.advance(rows)
        if guard.ran_out():
            self._restart_with_fewer_rows(rows)

    def pause(self) -> None:
        self.release()

    def free_memory(self) -> None:
        self._inner = None
        self._cleanup.close()

    def new_seed(self) -> int:
        return self._inner_engine().new_seed()

    def _inner_engine(self) -> Engine:
        if self._inner is None:
            self._inner = best_engine(self._runtime)  # vLLM stops at an error, and starts again here.
            self._inner.max_rows = self._runtime.max_rows
            self._cleanup.enter_context(self._runtime.evaluating())
            self._cleanup.enter_context(self._runtime.autocast(keep_casts=True))
            self._cleanup.enter_context(without_cudnn_attention())
            self._cleanup.callback(self._inner.free_memory)
        return self._inner

    def _restart_with_fewer_rows(self, rows: list[Row]) -> None:
        """Each request has its own random numbers, so it gives the same completion the second time."""
        runtime = self._runtime
        self.free_memory()
        if runtime.max_rows == 1:
            runtime.max_rows = None  # A notebook's next try will ask for less.
            raise MemoryError(
                f"One sequence alone, a prompt of up to {max(len(row.prefix) for row in rows):,} tokens and a "
                f"completion of {max(row.limit for row in rows):,}, does not fit in memory for sampling. Lower "
                "max_completion_length (max_tokens in SamplingParams) or max_prompt_length, or load with "
                "load_in_4bit=True or a smaller model."
            )
        runtime.max_rows = max(1, min(len(rows), runtime.max_rows or MAX_ROWS) // 2)
        logger.warning("fastgrpo: sampling ran out of memory. Trying again, %d rows at a time.", runtime.max_rows)
        for row in rows:
            self.submit(row.request)
