"""Chooses the arguments and environment variables that suit the installed vLLM and the device."""

import math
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
    # If none are named, vLLM makes room for an adapter on every expert too.
    lora_targets: tuple[str, ...] = ()
    state_bytes: int = 0  # of one row's convolutions and recurrences, in a hybrid

    @property
    def before_ampere(self) -> bool:
        return self.capability is not None and self.capability < (8, 0)


def prepare_environment() -> None:
    """Set vLLM's environment variables. Call it before vLLM is imported."""
    # Weights can be shared only within a process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    # FlashInfer builds its sampler with nvcc as the engine starts. That fails without a CUDA
    # toolkit that suits torch.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    _allow_pinned_memory_under_wsl()
    # The plugin is for releases without built-in bitsandbytes support, and it crashes the others.
    if has_module(_PLUGIN_MODULE) and _has_own_bitsandbytes():
        os.environ.setdefault("VLLM_PLUGINS", ",".join(_other_plugins()))


def _other_plugins() -> list[str]:
    """The names of vLLM's installed plugins, except the one for bitsandbytes."""
    names = []
    for distribution in metadata.distributions():
        for point in distribution.entry_points:
            if point.group.startswith("vllm.") and not point.value.startswith(_PLUGIN_MODULE):
                names.append(point.name)
    return names


def _allow_pinned_memory_under_wsl() -> None:
    """Some releases cannot run without pinned memory, and yet turn it off under WSL2.

    On other systems the variable has no effect.
    """
    variable = "VLLM_WSL2_ENABLE_PIN_MEMORY"
    if variable in os.environ:
        return
    if variable not in installed("vllm", "envs.py").read_text(encoding="utf-8"):
        return
    os.environ[variable] = "1"
    utilities = sys.modules.get("vllm.utils.platform_utils")
    if utilities:  # TRL or the user has imported vLLM already.
        utilities.is_pin_memory_available.cache_clear()


def has_bitsandbytes() -> bool:
    return _has_own_bitsandbytes() or has_module(_PLUGIN_MODULE)


def old_gpu_attention() -> str:
    """FlashAttention needs sm_80. xformers served the cards below it until vLLM dropped it."""
    modules = ("vllm.attention.backends.xformers", "vllm.v1.attention.backends.xformers")
    if any(has_module(name) for name in modules):
        return "XFORMERS"
    return "TRITON_ATTN"


def environment(settings: Settings) -> dict[str, str]:
    """Default environment variables, for the options that this release has no arguments for."""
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
    # vLLM uses its V0 engine below sm_80. The releases before `logprobs_mode` may use it anywhere.
    uses_v0 = _has_v0_engine() and (settings.before_ampere or "logprobs_mode" not in known)
    block_size = 16
    if on_cpu and "attention_backend" in known:
        block_size = 32
    ranks = (rank for rank in RANKS if rank >= settings.max_lora_rank)

    wanted: dict[str, Any] = {
        "dtype": str(settings.dtype).removeprefix("torch."),
        "load_format": "dummy",
        "quantization": None,
        "max_model_len": settings.max_tokens,
        "max_num_seqs": MAX_ROWS,
        "enable_lora": True,
        "max_lora_rank": next(ranks),
        # In V0, prefix caching uses a Triton kernel that needs sm_80 and has no sliding window.
        "enable_prefix_caching": not uses_v0,
        # The cache's size is set below. This value only has to pass vLLM's check for free memory.
        "gpu_memory_utilization": 0.95 * settings.free_share,
        "enforce_eager": not settings.cuda_graphs,
        "disable_log_stats": True,
        "seed": 0,
    }
    if settings.quantised:
        wanted["load_format"] = "bitsandbytes"
        wanted["quantization"] = "bitsandbytes"
    if settings.before_ampere and _has_v0_engine():
        # It uses the same Triton kernel as prefix caching.
        wanted["enable_chunked_prefill"] = False

    # These are passed only to the releases that have them.
    spare_bytes = 2 * block_size * settings.cache_bytes // settings.cache_tokens
    optional: dict[str, Any] = {
        "kv_cache_memory_bytes": settings.cache_bytes + spare_bytes,
        "enable_sleep_mode": settings.releases_cache,
        "moe_backend": "auto" if on_cpu else "triton",  # The others rearrange the experts' weights.
        "lora_target_modules": list(settings.lora_targets) or None,
        "swap_space": 0,  # The default pins 4 GiB of the host's memory.
    }
    if settings.before_ampere:
        chosen = os.environ.get("VLLM_ATTENTION_BACKEND")
        optional["attention_backend"] = chosen or old_gpu_attention()

    if settings.state_bytes:
        # For a hybrid, vLLM chooses a block that is large enough for a layer's state.
        rows = settings.cache_bytes // settings.state_bytes
        wanted["max_num_seqs"] = max(1, min(MAX_ROWS, rows))
    else:
        blocks = math.ceil(settings.cache_tokens / block_size)
        wanted["block_size"] = block_size
        wanted["num_gpu_blocks_override"] = blocks + 1  # vLLM keeps one block for itself.
        # This makes a block hold its tokens for every layer.
        optional["disable_hybrid_kv_cache_manager"] = True
    return wanted | {name: value for name, value in optional.items() if name in known}


def _has_v0_engine() -> bool:
    return has_module("vllm.worker.model_runner")


def _has_own_bitsandbytes() -> bool:
    """Whether bitsandbytes is built into vLLM. Looks on disk, since an import may load plugins."""
    return installed("vllm", "model_executor/layers/quantization/bitsandbytes.py").exists()
