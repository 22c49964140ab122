"""Which fast paths a model may take. Each is checked once for a model, a device and a precision.

The paths are first checked together, as they will run. Only if that fails is each checked alone, to find the culprit.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from torch import nn

from fastgrpo.kernels.selfcheck import NotNeeded, passes_quietly, verified, warn_once
from fastgrpo.model import checks, memory
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.foreign import foreign_patches
from fastgrpo.modeling.llama import llama_parts
from fastgrpo.modeling.lora import has_live_adapter
from fastgrpo.modeling.states import has_known_layers
from fastgrpo.rollout import graphs, tuning
from fastgrpo.rollout.builtin import BuiltinEngine


def works(runtime: Runtime, path: str, check: Callable[[], object], *key: object, fallback: str) -> bool:
    """Whether `check` passes on this model. It runs again only for another device, precision or `key`."""

    def run() -> None:
        with runtime.checking():
            check()

    name = f"{path} on {type(runtime.model).__name__}"
    return verified(name, run, runtime.device, runtime.dtype, *key, fallback=fallback, owner=runtime.model)


def packs(runtime: Runtime) -> bool:
    """Whether sequences can share one copy of a common prefix when they are scored."""

    def check() -> None:
        _need_known_layers(runtime)
        # A backward pass would upset DeepSpeed, so there the caller checks the log-probs.
        if not (runtime.partitioned or _packs_fused(runtime)):
            checks.check_training(runtime.model, runtime.dtype, packed=True)
        if not runtime.partitioned and (length := checks.long_prompt_length(runtime.model, runtime.max_seq_length)):
            checks.check_long_row(runtime.model, runtime.dtype, length)

    key = (runtime.partitioned, runtime.max_seq_length)
    return works(runtime, "packed attention", check, *key, fallback="padded rows")


def fuses_head(runtime: Runtime) -> bool:
    """An adapter may wrap the head at any time, so its type is looked at anew for each call."""
    check = partial(checks.check_head, runtime.model)
    is_linear = type(runtime.model.get_output_embeddings()) is nn.Linear
    return is_linear and works(runtime, "the fused head", check, fallback="the model's own logits")


def fuses_layers(runtime: Runtime) -> bool:
    """Fused layers read their children's weights without calling them, so ZeRO-3 would not gather those weights."""

    def check() -> None:
        if not _packs_fused(runtime):
            checks.check_training(runtime.model, runtime.dtype, fused=True)

    return not runtime.partitioned and works(
        runtime, "the fused layers", check, has_live_adapter(runtime.model), fallback="the model's own layers"
    )


def builtin_engine(runtime: Runtime) -> BuiltinEngine | None:
    """The engine with each of its speed-ups that works, or None if it cannot decode this model."""
    model, has_adapter = runtime.model, has_live_adapter(runtime.model)
    cache_bytes = partial(memory.cache_bytes, runtime.device, runtime.gpu_memory_utilization)
    engine = BuiltinEngine(model, runtime.tokenizer, checks.CONTEXT_NEEDED, cache_bytes)
    fused = replace(engine, fused_dtype=runtime.dtype)
    with runtime.evaluating():
        step = "the fused decode step" if llama_parts(model) else "the general decode step"

    def decodes(path: str, engine: BuiltinEngine, fallback: str) -> bool:
        def check() -> None:
            _need_known_layers(runtime)
            whole = partial(checks.check_decoding, model, fused, runtime.dtype)
            if engine.graphs or not (_packs_fused(runtime) and _passes(runtime, whole, step, has_adapter)):
                checks.check_decoding(model, engine, runtime.dtype)

        return works(runtime, path, check, has_adapter, None if engine.graphs else step, fallback=fallback)

    if not decodes("the built-in engine's cache", engine, "transformers' generate"):
        return None
    if fuses_layers(runtime) and decodes(step, fused, "the model's own layers"):
        engine = fused
    if runtime.device.type == "cuda":
        watched = replace(engine, graphs=lambda: nullcontext(graphs.without_waiting))
        captured = replace(engine, graphs=partial(graphs.cuda_graphs, runtime.device))
        plain = "decoding without CUDA graphs"
        if not decodes("decoding without waits", watched, plain):
            warn_once(f"{type(model).__name__} decodes without CUDA graphs, since its forward pass waits for the GPU.")
        elif decodes("CUDA graphs", captured, plain):
            engine = captured

    engine = replace(engine, max_seq_length=runtime.max_seq_length)
    long_prompt = partial(checks.check_long_prompt, model, engine, runtime.dtype, packed=packs(runtime))
    path = "decoding after a long prompt"
    if not works(runtime, path, long_prompt, runtime.max_seq_length, fallback="transformers' generate"):
        return None
    return replace(engine, race=tuning.dense_wins) if engine.graphs else engine


def warn_of_foreign_patches(runtime: Runtime) -> None:
    """It looks at every module, so call it when work starts, and not for each forward pass."""
    for notice in foreign_patches(runtime.model):
        warn_once(notice)


def _passes(runtime: Runtime, check: Callable[[], object], *key: object) -> bool:
    return passes_quietly(check, runtime.device, runtime.dtype, *key, owner=runtime.model)


def _packs_fused(runtime: Runtime) -> bool:
    """Whether packing and the fused layers work together."""

    def check() -> None:
        _need_known_layers(runtime)
        checks.check_training(runtime.model, runtime.dtype, packed=True, fused=True)

    return not runtime.partitioned and _passes(runtime, check, "packed and fused", has_live_adapter(runtime.model))


def _need_known_layers(runtime: Runtime) -> None:
    def check() -> None:
        if not has_known_layers(runtime.model):
            raise NotNeeded("the model mixes tokens in a way that fastgrpo cannot lay out")

    if not _passes(runtime, check, "known layers"):  # It takes a forward pass, so a yes is remembered.
        check()
