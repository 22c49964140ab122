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


def plan_update(
    config: PretrainedConfig, dtype: torch.dtype, device: torch.device, *, checkpointing: bool | None, fused_head: bool
) -> UpdatePlan:
    """`checkpointing=None` recomputes only where too few tokens would fit otherwise."""
    config = config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = (getattr(config, "intermediate_size", None) or 4 * width) * (
        getattr(config, "num_experts_per_tok", None) or 1
    )
    # What a layer with LoRA on every projection saves for one token, and the fp32 copies that its norms keep.
    layer = (16 * width + 4 * inner) * dtype.itemsize + 4 * width * 4
    head = 4 * width * 4 if fused_head else 4 * config.vocab_size * 4

    usable = usable_bytes(device)
    stored = usable // ((layers + 1) * layer + head)
    recomputed = usable // (layers * width * 4 + 2 * layer + head)
    if checkpointing is None:
        fits, limit = stored if stored >= _FEWEST_TOKENS else recomputed, float(stored)
    else:
        fits, limit = (recomputed, 0.0) if checkpointing else (stored, torch.inf)
    return UpdatePlan(max(1, min(fits, _ENOUGH_TOKENS[device.type])), limit)


def cache_bytes(device: torch.device, gpu_memory_utilization: float | None) -> int:
    """The room for a KV cache. `gpu_memory_utilization` caps the share of the card that this process fills."""
    room = usable_bytes(device)
    if device.type == "cuda" and gpu_memory_utilization is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        room = min(room, int(gpu_memory_utilization * total) - torch.cuda.memory_allocated(device))
    return room


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + idle
    else:
        free = psutil.virtual_memory().available
    return int(free * _USABLE[device.type])
