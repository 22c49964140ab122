"""Chooses a model's engine, and keeps it from one rollout to the next."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial

from fastgrpo.engine import base
from fastgrpo.engine.base import Engine
from fastgrpo.engine.padded import PaddedEngine
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import Row
from fastgrpo.engine.types import Completion, TokenIds
from fastgrpo.engine.vllm import VllmEngine
from fastgrpo.kernels.out_of_memory import OutOfMemoryGuard
from fastgrpo.kernels.torch_settings import without_cudnn_attention
from fastgrpo.policy import fast_paths, serving
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.threads import THREADS


def best_engine(policy: Policy) -> Engine:
    padded = PaddedEngine(policy.model, policy.tokenizer, policy.max_seq_length)
    return serving.vllm_engine(policy) or fast_paths.builtin_engine(policy) or padded


def generate(
    policy: Policy, prompts: Sequence[TokenIds], params: SamplingParams
) -> list[list[Completion]]:
    return base.generate(AutoEngine(policy), prompts, params)


class AutoEngine(Engine):
    """Runs its requests on the model's best engine.

    It keeps that engine's memory until `release`, or until `policy.memory` needs it for other work.
    From a step until `pause`, `weights_changed` or `release`, the model is in eval mode and under
    autocast. If sampling runs out of memory, it goes on with half as many rows at a time.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.model, policy.tokenizer, policy.max_seq_length)
        self._policy = policy
        self._inner: Engine | None = None
        self._made_for: list[object] = []
        self._sampling_mode: ExitStack | None = None  # None while other code may use the model

    def advance(self, rows: list[Row]) -> None:
        self.weights_version = self._policy.version  # `step` marks the new tokens with it.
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
        inner = self._inner
        self._inner = None
        try:
            if inner:
                self._policy.memory.forget_engine()
                inner.free_memory()
        finally:
            self._give_model_back()

    def new_seed(self) -> int:
        return self._inner_engine().new_seed()

    def _inner_engine(self) -> Engine:
        """The engine that does the work, with the model ready for sampling."""
        if self._inner and self._sampling_mode:
            return self._inner
        inner = self._choose_inner()
        inner.max_rows = self._policy.memory.max_rows
        self._take_model()
        return inner

    def _choose_inner(self) -> Engine:
        """Keeps the current engine and its cache, unless another has become the best."""
        policy = self._policy
        if self._inner is None:
            policy.memory.release_engine()
        best = best_engine(policy)  # vLLM stops at an error, and starts again here.
        made_for = [policy.device, policy.dtype, *_settings(best)]
        if self._inner and made_for == self._made_for:
            return self._inner
        self.release()
        self._inner = best
        self._made_for = made_for
        policy.memory.give_to(self)
        if not policy.uses_vllm:
            fast_paths.warn_of_foreign_patches(policy)
        return best

    def _take_model(self) -> None:
        policy = self._policy
        self._sampling_mode = ExitStack()
        self._sampling_mode.enter_context(policy.evaluating())
        self._sampling_mode.enter_context(policy.autocast(keep_casts=True))
        self._sampling_mode.enter_context(without_cudnn_attention())
        self._sampling_mode.enter_context(THREADS.following_the_load(policy.device))

    def _give_model_back(self) -> None:
        mode = self._sampling_mode
        self._sampling_mode = None
        if mode:
            mode.close()

    def _go_on_with_fewer_rows(self, rows: list[Row]) -> None:
        """Rows keep their tokens. Each has its own random numbers, so it ends as it would have."""
        was_vllm = isinstance(self._inner, VllmEngine)
        self.release()  # The failed step may have left the cache half written.
        memory = self._policy.memory
        memory.recover(shrink=partial(memory.halve_rows, len(rows)), advice=partial(_advice, rows))
        if was_vllm:
            # vLLM can repeat a seed's numbers only from their start.
            for row in rows:
                if row.params.seed is not None:
                    self.submit(row.request)


def _advice(rows: list[Row]) -> str:
    prompt = max(len(row.request.prompt_ids) for row in rows)
    completion = max(row.limit for row in rows)
    return (
        f"One sequence alone, a prompt of up to {prompt:,} tokens "
        f"and a completion of {completion:,}, does not fit in memory for sampling. Lower "
        "max_completion_length (max_tokens in SamplingParams) or max_prompt_length, or load with "
        "load_in_4bit=True or a smaller model."
    )


def _settings(engine: Engine) -> list[object]:
    """A list that is equal for two engines that work alike."""
    settings: list[object] = [type(engine)]
    for field in fields(engine):
        if not field.init or field.name == "max_rows":
            continue
        value = getattr(engine, field.name)
        # Functions are made anew for each engine, so all that counts is whether there is one.
        settings.append(True if callable(value) else value)
    return settings
