"""How much fits: the update's token budget, when to recompute layers, and the size of the KV cache."""

from dataclasses import dataclass

import psutil
import torch
from transformers import PretrainedConfig

# The share of free memory that a plan may count on. The rest covers fragmentation and the estimate's error.
_USABLE = {"cuda": 0.6, "cpu": 0.4}
# The tokens in a pass that keep the device busy. Fewer waste time; more only take memory.
_ENOUGH_TOKENS = {"cuda": 8192, "cpu": 2048}
_FEWEST_TOKENS = 1024


@dataclass(frozen=True)
class UpdatePlan:
    token_budget: int
    # A micro-batch of more tokens than this recomputes its layers.
    tokens_without_checkpointing: float
    most_tokens: int  # that can wait for one backward pass


def plan_update(
    config: PretrainedConfig, dtype: torch.dtype, device: torch.device, *, checkpointing: bool | None, fused_head: bool
) -> UpdatePlan:
    """`checkpointing=None` recomputes only where too few tokens would fit otherwise."""
    usable = usable_bytes(device)
    stored, recomputed = (usable // size for size in _update_token_bytes(config, dtype, fused_head))
    if checkpointing is None:
        fits, limit = stored if stored >= _FEWEST_TOKENS else recomputed, float(stored)
    else:
        fits, limit = (recomputed, 0.0) if checkpointing else (stored, torch.inf)
    return UpdatePlan(
        max(1, min(fits, _ENOUGH_TOKENS[device.type])), limit, stored if checkpointing is False else recomputed
    )


def _update_token_bytes(config: PretrainedConfig, dtype: torch.dtype, fused_head: bool) -> tuple[int, int]:
    """What one token takes in the update, with its layers stored and with them recomputed."""
    config = config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    experts = getattr(config, "num_experts_per_tok", None) or 1
    inner = experts * (getattr(config, "intermediate_size", None) or 4 * width)
    # What a layer with LoRA on every projection saves for one token, and the fp32 copies that its norms keep.
    layer = (16 * width + 4 * inner) * dtype.itemsize + 4 * width * 4
    head = 4 * width * 4 if fused_head else 4 * config.vocab_size * 4
    return (layers + 1) * layer + head, layers * width * 4 + 2 * layer + head


def cache_token_bytes(config: PretrainedConfig, dtype: torch.dtype) -> int:
    config = config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * size * dtype.itemsize


def lasting_cache_tokens(
    config: PretrainedConfig,
    dtype: torch.dtype,
    device: torch.device,
    max_seq_length: int,
    gpu_memory_utilization: float | None,
    *,
    released: bool,
) -> int:
    """The size of a KV cache that is fixed before training. One that is not `released` leaves room for the update."""
    room = cache_bytes(device, gpu_memory_utilization)
    if not released and gpu_memory_utilization is None:
        _, recomputed = _update_token_bytes(config, dtype, fused_head=True)
        room = min(room // 2, room - max(max_seq_length, _FEWEST_TOKENS) * recomputed)
    tokens = room // cache_token_bytes(config, dtype)
    if tokens < max_seq_length:
        raise MemoryError(
            f"there is room for a KV cache of {max(tokens, 0)} tokens, and one sequence needs {max_seq_length}. "
            "Lower max_seq_length, or raise gpu_memory_utilization"
        )
    return tokens


def cache_bytes(device: torch.device, gpu_memory_utilization: float | None) -> int:
    """The room for a KV cache. `gpu_memory_utilization` caps the share of the card that this process fills."""
    room = usable_bytes(device)
    if device.type == "cuda" and gpu_memory_utilization is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        room = min(room, int(gpu_memory_utilization * total) - torch.cuda.memory_allocated(device))
    return room


def free_share(device: torch.device) -> float:
    """Of the device's memory, as another library would measure it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return free / total
    return psutil.virtual_memory().available / psutil.virtual_memory().total


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + idle
    else:
        free = psutil.virtual_memory().available
    return int(free * _USABLE[device.type])
