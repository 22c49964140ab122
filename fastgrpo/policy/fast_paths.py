"""Which fast paths a model may take. Each is checked once for a model, a device and a precision.

The paths are first checked together, as they will run. Only if that fails is each checked alone, to
find the culprit.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from torch import nn

from fastgrpo.engine import graphs, tuning
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.kernels.selfcheck import NotNeeded, passes_quietly, verified, warn_once
from fastgrpo.layers.foreign import foreign_patches
from fastgrpo.layers.llama import llama_parts
from fastgrpo.layers.lora import has_live_adapter
from fastgrpo.layers.states import has_known_layers
from fastgrpo.policy import checks, memory
from fastgrpo.policy.policy import Policy


def works(
    policy: Policy, path: str, check: Callable[[], object], *key: object, fallback: str
) -> bool:
    """Whether `check` passes on this model. It runs once for each device, precision and `key`."""

    def run() -> None:
        with policy.checking():
            check()

    name = f"{path} on {type(policy.model).__name__}"
    return verified(
        name, run, policy.device, policy.dtype, *key, fallback=fallback, owner=policy.model
    )


def packs(policy: Policy) -> bool:
    """Whether sequences can share one copy of a common prefix when they are scored."""

    def check() -> None:
        _need_known_layers(policy)
        if policy.partitioned:
            return  # A backward pass would upset DeepSpeed, so the caller checks the log-probs.
        if not _packs_fused(policy):
            checks.check_training(policy.model, policy.dtype, packed=True)
        length = checks.long_prompt_length(policy.model, policy.max_seq_length)
        if length:
            checks.check_long_row(policy.model, policy.dtype, length)

    key = (policy.partitioned, policy.max_seq_length)
    return works(policy, "packed attention", check, *key, fallback="padded rows")


def fuses_head(policy: Policy) -> bool:
    """An adapter may wrap the head at any time, so its type is looked at anew for each call."""
    check = partial(checks.check_head, policy.model)
    is_linear = type(policy.model.get_output_embeddings()) is nn.Linear
    return is_linear and works(policy, "the fused head", check, fallback="the model's own logits")


def fuses_layers(policy: Policy) -> bool:
    if policy.partitioned:
        # Fused layers read their children's weights without calling those children, so ZeRO-3
        # would not gather the weights.
        return False

    def check() -> None:
        if not _packs_fused(policy):
            checks.check_training(policy.model, policy.dtype, fused=True)

    has_adapter = has_live_adapter(policy.model)
    return works(policy, "the fused layers", check, has_adapter, fallback="the model's own layers")


def builtin_engine(policy: Policy) -> BuiltinEngine | None:
    """The engine with each of its speed-ups that works, or None if it cannot decode this model."""
    model = policy.model
    has_adapter = has_live_adapter(model)
    cache_bytes = partial(memory.cache_bytes, policy.device, policy.gpu_memory_utilization)
    engine = BuiltinEngine(model, policy.tokenizer, checks.CONTEXT_NEEDED, cache_bytes)
    fused = replace(engine, fused_dtype=policy.dtype)
    with policy.evaluating():
        step = "the fused decode step" if llama_parts(model) else "the general decode step"

    def all_works_together() -> bool:
        check = partial(checks.check_decoding, model, fused, policy.dtype)
        return _packs_fused(policy) and _passes(policy, check, step, has_adapter)

    def decodes(path: str, engine: BuiltinEngine, fallback: str) -> bool:
        def check() -> None:
            _need_known_layers(policy)
            if engine.graphs or not all_works_together():
                checks.check_decoding(model, engine, policy.dtype)

        step_key = None if engine.graphs else step
        return works(policy, path, check, has_adapter, step_key, fallback=fallback)

    if not decodes("the built-in engine's cache", engine, "transformers' generate"):
        return None
    if fuses_layers(policy) and decodes(step, fused, "the model's own layers"):
        engine = fused
    if policy.device.type == "cuda":
        engine = _with_graphs(policy, engine, decodes)
    engine = replace(engine, max_seq_length=policy.max_seq_length)
    if not _decodes_after_a_long_prompt(policy, engine):
        return None
    if engine.graphs:
        return replace(engine, race=tuning.dense_wins)
    return engine


def _with_graphs(
    policy: Policy, engine: BuiltinEngine, decodes: Callable[[str, BuiltinEngine, str], bool]
) -> BuiltinEngine:
    """`engine` with CUDA graphs if they work, and otherwise as it is."""
    fallback = "decoding without CUDA graphs"
    watched = replace(engine, graphs=lambda: nullcontext(graphs.without_waiting))
    if not decodes("decoding without waits", watched, fallback):
        warn_once(
            f"{type(policy.model).__name__} decodes without CUDA graphs, since its forward pass "
            "waits for the GPU."
        )
        return engine
    captured = replace(engine, graphs=partial(graphs.cuda_graphs, policy.device))
    if decodes("CUDA graphs", captured, fallback):
        return captured
    return engine


def _decodes_after_a_long_prompt(policy: Policy, engine: BuiltinEngine) -> bool:
    packed = packs(policy)
    check = partial(checks.check_long_prompt, policy.model, engine, policy.dtype, packed=packed)
    path = "decoding after a long prompt"
    return works(policy, path, check, policy.max_seq_length, fallback="transformers' generate")


def warn_of_foreign_patches(policy: Policy) -> None:
    """It looks at every module, so call it when work starts, and not for each forward pass."""
    for notice in foreign_patches(policy.model):
        warn_once(notice)


def _passes(policy: Policy, check: Callable[[], object], *key: object) -> bool:
    return passes_quietly(check, policy.device, policy.dtype, *key, owner=policy.model)


def _packs_fused(policy: Policy) -> bool:
    """Whether packing and the fused layers work together."""

    def check() -> None:
        _need_known_layers(policy)
        checks.check_training(policy.model, policy.dtype, packed=True, fused=True)

    if policy.partitioned:
        return False
    return _passes(policy, check, "packed and fused", has_live_adapter(policy.model))


def _need_known_layers(policy: Policy) -> None:
    def check() -> None:
        if not has_known_layers(policy.model):
            raise NotNeeded("the model mixes tokens in a way that fastgrpo cannot lay out")

    # The check takes a forward pass, so a yes is remembered. After a no, it runs again to raise.
    if not _passes(policy, check, "known layers"):
        check()
