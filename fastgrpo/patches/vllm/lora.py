"""Hands an adapter to vLLM's LoRA manager from memory.

Needs the manager's `_load_adapter`, through which every release reads an adapter's folder.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastgrpo.patches.vllm.lookup import call_with, find

# For each linear layer's name, A [rank, inputs] and B [outputs, rank], with B already scaled.
Adapter = Mapping[str, tuple[Tensor, Tensor]]


class AdapterSlot:
    """The one adapter that an engine holds."""

    def __init__(self, manager: Any, folder: str) -> None:
        self._manager, self._folder = manager, folder
        self._count = 0
        self._loaded: Any = None
        manager._load_adapter = lambda _request: self._loaded

    def fill(self, adapter: Adapter) -> Any:
        """Replace the adapter, and return the request that names it."""
        self._manager.remove_all_adapters()
        self._loaded = None  # freed before the next is made
        # vLLM ignores new weights under an old id, and its prefix cache is keyed by the id or by the name.
        self._count += 1
        number = 1000 + self._count  # Its own warm-up takes the first ids.
        self._loaded = lora_model(number, adapter, self._manager.lora_config, self._manager.device)
        # Older releases look for a tokenizer at the path, and on the Hub if that fails.
        return find("LoRARequest", "vllm.lora.request")(f"fastgrpo-{number}", number, self._folder)


def lora_model(number: int, adapter: Adapter, lora_config: Any, device: torch.device) -> Any:
    """With the scale already in B, vLLM needs to know nothing of rsLoRA or of ranks and alphas by module."""
    rank = max(len(a) for a, _ in adapter.values())
    targets = sorted({name.rpartition(".")[2] for name in adapter})
    helper = find("PEFTHelper", "vllm.lora.peft_helper")(
        r=rank, lora_alpha=rank, target_modules=targets
    )
    validate(helper, lora_config)
    # vLLM scales B in place, so it gets copies.
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": matrix.detach().to(
            device, lora_config.lora_dtype, copy=True
        )
        for name, pair in adapter.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    return call_with(
        find("LoRAModel", "vllm.lora.lora_model", "vllm.lora.models").from_lora_tensors,
        lora_model_id=number,
        tensors=tensors,
        peft_helper=helper,
        device=device,
        dtype=lora_config.lora_dtype,
        embedding_modules={},
        embedding_padding_modules=[],
    )


def validate(helper: Any, lora_config: Any) -> None:
    """Before it had `validate_legal`, vLLM checked the rank in the method that we replace."""
    if hasattr(helper, "validate_legal"):
        helper.validate_legal(lora_config)
    elif helper.r > lora_config.max_lora_rank:
        raise ValueError(
            f"LoRA rank {helper.r} is greater than max_lora_rank {lora_config.max_lora_rank}."
        )
