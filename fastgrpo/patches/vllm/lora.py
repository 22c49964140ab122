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
        self._manager = manager
        self._folder = folder
        self._count = 0
        self._loaded: Any = None
        manager._load_adapter = lambda _request: self._loaded

    def fill(self, adapter: Adapter) -> Any:
        """Replace the adapter, and return the request that names it."""
        self._manager.remove_all_adapters()
        self._loaded = None  # freed before the next is made
        # vLLM ignores new weights under an old id, and its prefix cache is keyed by the id or by
        # the name.
        self._count += 1
        number = 1000 + self._count  # Its own warm-up takes the first ids.
        self._loaded = lora_model(number, adapter, self._manager.lora_config, self._manager.device)
        request_class = find("LoRARequest", "vllm.lora.request")
        # Older releases look for a tokenizer at the path, and on the Hub if that fails.
        return request_class(f"fastgrpo-{number}", number, self._folder)


def lora_model(number: int, adapter: Adapter, lora_config: Any, device: torch.device) -> Any:
    """Make vLLM's own form of an adapter.

    The scale is already in B, so vLLM need not know of rsLoRA, or of ranks and alphas by module.
    """
    rank = max(len(a) for a, _ in adapter.values())
    targets = sorted({name.rpartition(".")[2] for name in adapter})
    helper_class = find("PEFTHelper", "vllm.lora.peft_helper")
    helper = helper_class(r=rank, lora_alpha=rank, target_modules=targets)
    validate(helper, lora_config)
    tensors = {}
    for name, pair in adapter.items():
        for side, matrix in zip("AB", pair, strict=True):
            # vLLM scales B in place, so it gets copies.
            copy = matrix.detach().to(device, lora_config.lora_dtype, copy=True)
            tensors[f"base_model.model.{name}.lora_{side}.weight"] = copy
    model_class = find("LoRAModel", "vllm.lora.lora_model", "vllm.lora.models")
    return call_with(
        model_class.from_lora_tensors,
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
