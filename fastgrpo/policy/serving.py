"""Decides whether vLLM serves a model, and keeps it running for as long as it can."""

import gc
import importlib.util
import logging
import weakref
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fastgrpo.engine.vllm import VllmEngine
from fastgrpo.kernels.selfcheck import try_to_start
from fastgrpo.layers import lora
from fastgrpo.layers.experts import experts_in
from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.layers.states import has_known_layers, observe
from fastgrpo.patches import launch
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.patches.architecture import context_limit
from fastgrpo.patches.residual import has_fp32_residual
from fastgrpo.patches.rotary import longest_short_row
from fastgrpo.patches.vllm import KNOWN_RELEASES, cache, kernels, options, quantised, text_model
from fastgrpo.patches.vllm.server import Server
from fastgrpo.patches.wrappers import base_parameters
from fastgrpo.policy import checks, fast_paths, memory
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.policy import Policy, VllmSettings

logger = logging.getLogger(__name__)

_NOT_INSTALLED = (
    'it is not installed. In the fastgrpo folder, run `pip install ".[vllm]"`, or ".[volta]" for '
    "a V100"
)
_WAY_OUT = "Or load the model with engine='builtin'."


class _Started(NamedTuple):
    server: Server
    addresses: dict[str, int]  # of the weights that it shares with the model


# Each model's latest server.
_started: weakref.WeakKeyDictionary[VllmSettings, _Started] = weakref.WeakKeyDictionary()


class VllmError(RuntimeError):
    """vLLM was asked for by name, and cannot serve this model."""


def make_way_for(vllm: VllmSettings) -> None:
    """Call it before the weights load, to fail early and to free a notebook cell's last model."""
    if vllm.required and importlib.util.find_spec("vllm") is None:
        raise VllmError(f"vLLM cannot serve this model: {_NOT_INSTALLED}. {_WAY_OUT}")
    Server.stop_running()
    gc.collect()


def vllm_engine(policy: Policy, *, training: bool = False) -> VllmEngine | None:
    """The engine, started if need be.

    None if vLLM was not asked for or, after a warning, if it cannot serve the model.
    """
    vllm = policy.vllm
    if vllm is None or not vllm.enabled:
        return None
    try:
        obstacle = _obstacle(policy, vllm, training)
        if obstacle:
            raise VllmError(f"vLLM cannot serve this model: {obstacle}.")
        _start_unless_running(policy, vllm)
    except VllmError as error:
        if vllm.required:
            raise VllmError(f"{error} {_WAY_OUT}") from error.__cause__
        logger.warning("fastgrpo: %s Using the built-in engine instead.", error)
        _give_up(vllm)
    if not vllm.enabled:
        return None
    return VllmEngine(policy.model, policy.tokenizer, policy.max_seq_length, _started[vllm].server)


def _start_unless_running(policy: Policy, vllm: VllmSettings) -> None:
    if vllm in _started:
        if _started[vllm].server.is_running:
            return
        logger.warning(
            "fastgrpo: starting vLLM again, since it was interrupted or served another model."
        )
    if vllm.required:
        _start(policy, vllm)
    else:
        start = partial(_start, policy, vllm)
        vllm.enabled = try_to_start("vLLM", start, fallback="the built-in engine")


def give_way_to_images(policy: Policy) -> None:
    """Switch to the built-in engine, since vLLM is given only the language model.

    With the built-in engine, one pass of the vision tower serves training too.
    """
    vllm = policy.vllm
    if vllm is None or not vllm.enabled:
        return
    if vllm.required:
        raise VllmError("fastgrpo's vLLM takes no images. Load the model with engine='builtin'.")
    logger.warning(
        "fastgrpo: the prompts have images, so the built-in engine takes over from vLLM."
    )
    _give_up(vllm)


def _give_up(vllm: VllmSettings) -> None:
    vllm.enabled = False
    if vllm in _started:
        _started[vllm].server.stop()


def _obstacle(policy: Policy, vllm: VllmSettings, training: bool) -> str | None:
    """Why vLLM cannot serve the model as it is now, or None if it can."""
    started = _started.get(vllm)
    if started is None:
        obstacle = _lasting_obstacle(policy)
        if obstacle:
            return obstacle
    obstacle = _adapter_obstacle(policy.model, vllm.max_lora_rank, training)
    if obstacle:
        return obstacle
    if started and started.server.is_running and _addresses(policy) != started.addresses:
        return "its weights were moved, cast or resized after loading. Save it and load it again"
    return None


def _adapter_obstacle(model: nn.Module, max_lora_rank: int, training: bool) -> str | None:
    if max_lora_rank > options.RANKS[-1]:
        return f"max_lora_rank={max_lora_rank} is over its limit. Lower it to {options.RANKS[-1]}"
    obstacle = lora.beyond_plain_lora(model)
    if obstacle:
        return f"{obstacle}. Use plain LoRA on the attention and MLP layers"
    rank = lora.highest_rank(model)
    if rank > max_lora_rank:
        return (
            f"the adapter's rank is {rank}, over max_lora_rank={max_lora_rank}. "
            "Raise that when you load"
        )
    # transformers loads all weights as trainable, which does no harm if the model only generates.
    if training or rank:
        for name, weight in base_parameters(model).items():
            if weight.requires_grad:
                return f"the base weight {name} is trained. Train only a LoRA adapter"
    return None


def _start(policy: Policy, vllm: VllmSettings) -> None:
    Server.stop_running()
    policy.go_back_to_fp32()  # vLLM computes in the dtype of the weights that it shares.
    launch.join_the_others(policy.device)
    try:
        if policy.device.type == "cuda":
            with_graphs = partial(_start_checked, policy, vllm, cuda_graphs=True)
            if try_to_start("vLLM with CUDA graphs", with_graphs, fallback="eager mode"):
                return
        _start_checked(policy, vllm, cuda_graphs=False)
    except MemoryError as error:
        raise VllmError(f"vLLM does not fit: {error}.") from None
    except Exception as error:
        raise VllmError(
            f"vLLM {metadata.version('vllm')} did not start as expected ({type(error).__name__}: "
            f"{error}). These releases are known to work: {KNOWN_RELEASES}."
        ) from error


def _start_checked(policy: Policy, vllm: VllmSettings, *, cuda_graphs: bool) -> None:
    model = policy.model
    settings = _settings(policy, vllm.max_lora_rank, cuda_graphs)
    config = text_model.config(model)
    parameters = text_model.tensors(model)
    if settings.quantised:
        quantised.list_skipped_layers(model, config)
    server = Server(parameters, config, policy.tokenizer, settings)
    with server.stopped_on_error():
        copied = server.unshared(parameters)
        if copied:
            raise ValueError(f"it made a copy of {copied[0]}")
        packed = fast_paths.packs(policy)
        with policy.checking(), adapters_disabled(model):
            engine = VllmEngine(model, policy.tokenizer, settings.max_tokens, server)
            checks.check_adapters(model, engine, policy.dtype)
            checks.check_long_prompt(model, engine, policy.dtype, packed=packed)
    _started[vllm] = _Started(server, _addresses(policy))
    weakref.finalize(vllm, server.stop)


def _lasting_obstacle(policy: Policy) -> str | None:
    """Why the installed vLLM cannot run this model on this device, whatever its adapter."""
    if importlib.util.find_spec("vllm") is None:
        return _NOT_INSTALLED
    options.prepare_environment()
    for find in (_architecture_obstacle, _quantisation_obstacle, _gpu_obstacle):
        obstacle = find(policy)
        if obstacle:
            return obstacle
    return None


def _architecture_obstacle(policy: Policy) -> str | None:
    model = policy.model
    kind = type(model).__name__
    if has_packed_experts(model):
        return "it has no kernel for experts in 4 bits as they are stored here"
    if any(_has_another_layout(name, module) for name, module in model.named_modules()):
        return f"it lays out the weights of {kind} in another way, so they cannot be shared"
    with policy.checking():
        if not has_known_layers(model):
            return f"{kind} has layers whose state fastgrpo does not know"
    short = longest_short_row(model.config)
    if short and policy.max_seq_length > short:
        return (
            "it would give LongRoPE's long frequencies to short rows too. "
            f"Lower max_seq_length to {short}"
        )
    if has_fp32_residual(model):
        return "in float16 this model needs its residual stream in float32"
    return None


def _has_another_layout(name: str, module: nn.Module) -> bool:
    if isinstance(module, Conv1D):  # GPT-2's layers are transposed.
        return True
    # So are gpt-oss's experts. Before transformers 5 each expert is a module, with no such flag.
    return name.endswith("experts") and getattr(module, "is_transposed", True)


def _quantisation_obstacle(policy: Policy) -> str | None:
    model = policy.model
    if getattr(model, "is_loaded_in_4bit", False):
        if not options.has_bitsandbytes():
            return f"it needs a plugin for 4-bit weights. Run `pip install {options.PLUGIN}`"
        return quantised.obstacle(model)
    if getattr(model, "is_quantized", False):
        return (
            "only 4-bit bitsandbytes weights and unquantised ones can be shared. Load one of those"
        )
    return None


def _gpu_obstacle(policy: Policy) -> str | None:
    capability = _capability(policy.device)
    if capability is None:
        return None
    if policy.dtype == torch.float32:
        return "its LoRA kernels need 16 bits, and the model computes in float32"
    if capability >= (8, 0):
        return None
    major, minor = capability
    obstacle = kernels.obstacle(10 * major + minor)
    if obstacle:
        return (
            f'{obstacle}. Run `pip install ".[volta]"` in the fastgrpo folder for a release that '
            "runs on this GPU"
        )
    return None


def _settings(policy: Policy, max_lora_rank: int, cuda_graphs: bool) -> options.Settings:
    device = policy.device
    config = policy.model.config
    wanted = max(policy.max_seq_length, checks.ADAPTER_CONTEXT_NEEDED)
    max_tokens = min(wanted, context_limit(config))
    releases = cache.can_release(device)
    footprint = Footprint(config, policy.dtype)
    share = policy.gpu_memory_utilization
    tokens = memory.lasting_cache_tokens(footprint, device, max_tokens, share, released=releases)
    with policy.checking():
        # vLLM keeps a state twice: where its prefix cache ends, and as it is now.
        state_bytes = 2 * sum(state.nbytes for state in observe(policy.model).per_row)
    tokens_per_row = max_tokens + state_bytes // footprint.cache_token
    tokens = min(tokens, options.MAX_ROWS * tokens_per_row)
    return options.Settings(
        device=device,
        capability=_capability(device),
        dtype=policy.dtype,
        quantised=getattr(policy.model, "is_loaded_in_4bit", False),
        max_tokens=max_tokens,
        max_lora_rank=max_lora_rank,
        cache_tokens=tokens,
        cache_bytes=tokens * footprint.cache_token,
        free_share=memory.free_share(device),
        releases_cache=releases,
        cuda_graphs=cuda_graphs,
        lora_targets=text_model.lora_targets(policy.model) if experts_in(policy.model) else (),
        state_bytes=state_bytes,
    )


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _addresses(policy: Policy) -> dict[str, int]:
    return {name: parameter.data_ptr() for name, parameter in base_parameters(policy.model).items()}
