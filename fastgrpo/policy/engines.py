"""Chooses a model's engine, keeps it from one rollout to the next, and keeps sampling going when memory runs out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from weakref import WeakValueDictionary

from fastgrpo.engine import base
from fastgrpo.engine.base import MAX_ROWS, Engine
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

logger = logging.getLogger(__name__)

# The one engine that may hold memory for a model, by the model's id. A copy of the model would take an attribute along.
_holders: WeakValueDictionary[int, "AutoEngine"] = WeakValueDictionary()


def best_engine(policy: Policy) -> Engine:
    padded = PaddedEngine(policy.model, policy.tokenizer, policy.max_seq_length)
    return serving.vllm_engine(policy) or fast_paths.builtin_engine(policy) or padded


def generate(
    policy: Policy, prompts: Sequence[TokenIds], params: SamplingParams
) -> list[list[Completion]]:
    return base.generate(AutoEngine(policy), prompts, params)


def held_bytes(policy: Policy) -> int:
    """The memory that `release` would give back."""
    holder = _holders.get(id(policy.model))
    return holder.held_bytes if holder else 0


def has_unfinished_rows(policy: Policy) -> bool:
    """Whether `release` would make the engine prefill some rows again."""
    holder = _holders.get(id(policy.model))
    return bool(holder and holder.rows)


def release(policy: Policy) -> None:
    """Release the engine that holds memory for this model, if one does. It starts again at its next step."""
    if holder := _holders.get(id(policy.model)):
        holder.release()


class AutoEngine(Engine):
    """Runs its requests on the model's best engine, whose memory it keeps until `release` or until another starts.

    From a step until `pause`, `weights_changed` or `release`, the model is in eval mode and under autocast.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.model, policy.tokenizer, policy.max_seq_length)
        self._policy = policy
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
        policy = self._policy
        if self._inner is None:
            release(policy)
        best = best_engine(policy)  # vLLM stops at an error, and starts again here.
        made_for = [policy.device, policy.dtype, *_settings(best)]
        if self._inner is None or made_for != self._made_for:
            self.release()
            self._inner, self._made_for, _holders[id(self.model)] = best, made_for, self
            if not policy.uses_vllm:
                fast_paths.warn_of_foreign_patches(policy)
        self._inner.max_rows = policy.max_rows
        self._sampling_mode = ExitStack()
        for mode in (
            policy.evaluating(),
            policy.autocast(keep_casts=True),
            without_cudnn_attention(),
        ):
            self._sampling_mode.enter_context(mode)
        self._sampling_mode.enter_context(THREADS.following_the_load(policy.device))
        return self._inner

    def _give_model_back(self) -> None:
        mode, self._sampling_mode = self._sampling_mode, None
        if mode:
            mode.close()

    def _go_on_with_fewer_rows(self, rows: list[Row]) -> None:
        """Rows keep their tokens. Each has its own random numbers, so it ends as it would have."""
        policy, was_vllm = self._policy, isinstance(self._inner, VllmEngine)
        self.release()
        if policy.max_rows == 1:
            policy.max_rows = None  # A notebook's next try will ask for less.
            raise MemoryError(
                f"One sequence alone, a prompt of up to {max(len(row.request.prompt_ids) for row in rows):,} tokens "
                f"and a completion of {max(row.limit for row in rows):,}, does not fit in memory for sampling. Lower "
                "max_completion_length (max_tokens in SamplingParams) or max_prompt_length, or load with "
                "load_in_4bit=True or a smaller model."
            )
        policy.max_rows = max(1, min(len(rows), policy.max_rows or MAX_ROWS) // 2)
        logger.warning(
            "fastgrpo: sampling ran out of memory. Trying again, %d rows at a time.",
            policy.max_rows,
        )
        for row in rows:
            if (
                was_vllm and row.params.seed is not None
            ):  # vLLM can repeat a seed's numbers only from their start.
                self.submit(row.request)


def _settings(engine: Engine) -> list[object]:
    """Equal for two engines that work alike. Their functions are made anew each time, so only having one counts."""
    values = (
        getattr(engine, each.name)
        for each in fields(engine)
        if each.init and each.name != "max_rows"
    )
    return [type(engine), *(callable(value) or value for value in values)]
