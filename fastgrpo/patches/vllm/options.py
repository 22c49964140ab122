"""Chooses the arguments and environment variables that suit the installed vLLM and the device."""

import os
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from fastgrpo.patches.vllm.lookup import engine_arguments, has_module, installed

# The values that vLLM allows for max_lora_rank in every release.
RANKS = (8, 16, 32, 64, 128, 256)
MAX_ROWS = 128
PLUGIN = "vllm-bnb-plugin"
_PLUGIN_MODULE = PLUGIN.replace("-", "_")


@dataclass(frozen=True)
class Settings:
    """What fastgrpo needs from vLLM, in terms that do not depend on the release."""

    device: torch.device
    capability: tuple[int, int] | None  # None on a CPU
    dtype: torch.dtype
    quantised: bool
    max_tokens: int  # in a prompt and its completion
    max_lora_rank: int
    cache_tokens: int
    cache_bytes: int
    free_share: float  # of the device's memory
    releases_cache: bool
    cuda_graphs: bool
    lora_targets: tuple[
        str, ...
    ] = ()  # If none are named, vLLM makes room for an adapter on every expert too.
    state_bytes: int = 0  # of one row's convolutions and recurrences, in a hybrid

    @property
    def before_ampere(self) -> bool:
        return self.capability is not None and self.capability < (8, 0)


def prepare_environment() -> None:
    """Set vLLM's environment variables. Call it before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = (
        "0"  # Weights can be shared only within a process.
    )
    for name, value in {
        "LOGGING_LEVEL": "ERROR",
        "NO_USAGE_STATS": "1",
        "HOST_IP": "127.0.0.1",
    }.items():
        os.environ.setdefault(f"VLLM_{name}", value)
    # FlashInfer builds its sampler with nvcc as the engine starts. That fails without a CUDA toolkit that suits torch.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    _allow_pinned_memory_under_wsl()
    if has_module(_PLUGIN_MODULE) and _has_own_bitsandbytes():
        # The plugin is for releases without built-in bitsandbytes support. It crashes the others, so it is left out.
        others = (
            point.name
            for distribution in metadata.distributions()
            for point in distribution.entry_points
            if point.group.startswith("vllm.") and not point.value.startswith(_PLUGIN_MODULE)
        )
        os.environ.setdefault("VLLM_PLUGINS", ",".join(others))


def _allow_pinned_memory_under_wsl() -> None:
    """Some releases cannot run without pinned memory, and yet turn it off under WSL2. Elsewhere this has no effect."""
    variable = "VLLM_WSL2_ENABLE_PIN_MEMORY"
    if variable in os.environ or variable not in installed("vllm", "envs.py").read_text(
        encoding="utf-8"
    ):
        return
    os.environ[variable] = "1"
    if utilities := sys.modules.get(
        "vllm.utils.platform_utils"
    ):  # TRL or the user has imported vLLM already.
        utilities.is_pin_memory_available.cache_clear()


def has_bitsandbytes() -> bool:
    return _has_own_bitsandbytes() or has_module(_PLUGIN_MODULE)


def old_gpu_attention() -> str:
    """FlashAttention needs sm_80. xformers served the cards below it until vLLM dropped it."""
    has_xformers = has_module("vllm.attention.backends.xformers") or has_module(
        "vllm.v1.attention.backends.xformers"
    )
    return "XFORMERS" if has_xformers else "TRITON_ATTN"


def environment(settings: Settings) -> dict[str, str]:
    """Default environment variables, for the options that this release does not take as arguments."""
    variables = {}
    if settings.before_ampere and _has_v0_engine():
        variables["VLLM_USE_V1"] = "0"
    if settings.before_ampere and "attention_backend" not in engine_arguments():
        variables["VLLM_ATTENTION_BACKEND"] = old_gpu_attention()
    return variables


def arguments(settings: Settings) -> dict[str, Any]:
    """Keywords for `vllm.LLM`."""
    known = engine_arguments()
    on_cpu = settings.capability is None
    block_size = 32 if on_cpu and "attention_backend" in known else 16
    # vLLM uses its V0 engine below sm_80, and may use it on any device in the releases before `logprobs_mode`.
    uses_v0 = _has_v0_engine() and (settings.before_ampere or "logprobs_mode" not in known)
    wanted = {
        "dtype": str(settings.dtype).removeprefix("torch."),
        "load_format": "bitsandbytes" if settings.quantised else "dummy",
        "quantization": "bitsandbytes" if settings.quantised else None,
        "max_model_len": settings.max_tokens,
        "max_num_seqs": MAX_ROWS,
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in RANKS if rank >= settings.max_lora_rank),
        # In V0, prefix caching uses a Triton kernel that needs sm_80, and does not work with sliding windows.
        "enable_prefix_caching": not uses_v0,
        "block_size": block_size,
        "num_gpu_blocks_override": -(-settings.cache_tokens // block_size)
        + 1,  # vLLM keeps one block for itself.
        # The line above sets the cache's size. This value only has to pass vLLM's check for free memory.
        "gpu_memory_utilization": 0.95 * settings.free_share,
        "enforce_eager": not settings.cuda_graphs,
        "disable_log_stats": True,
        "seed": 0,
    }
    if settings.before_ampere and _has_v0_engine():
        wanted["enable_chunked_prefill"] = (
            False  # It uses the same Triton kernel as prefix caching.
        )
    where_known: dict[str, Any] = {
        "kv_cache_memory_bytes": settings.cache_bytes
        + 2 * block_size * settings.cache_bytes // settings.cache_tokens,
        "disable_hybrid_kv_cache_manager": True,  # so that a block holds its tokens for every layer
        "enable_sleep_mode": settings.releases_cache,
        "moe_backend": "auto" if on_cpu else "triton",  # The others rearrange the experts' weights.
        "lora_target_modules": list(settings.lora_targets) or None,
        "swap_space": 0,  # The default pins 4 GiB of the host's memory.
    }
    if settings.before_ampere:
        where_known["attention_backend"] = (
            os.environ.get("VLLM_ATTENTION_BACKEND") or old_gpu_attention()
        )
    if settings.state_bytes:  # vLLM chooses a block that is large enough for a layer's state.
        del (
            wanted["block_size"],
            wanted["num_gpu_blocks_override"],
            where_known["disable_hybrid_kv_cache_manager"],
        )
        wanted["max_num_seqs"] = max(1, min(MAX_ROWS, settings.cache_bytes // settings.state_bytes))
    return wanted | {name: value for name, value in where_known.items() if name in known}


def _has_v0_engine() -> bool:
    return has_module("vllm.worker.model_runner")


def _has_own_bitsandbytes() -> bool:
    """Whether vLLM has built-in bitsandbytes support. This looks on disk, as importing vLLM may load its plugins."""
    return installed("vllm", "model_executor/layers/quantization/bitsandbytes.py").exists()
