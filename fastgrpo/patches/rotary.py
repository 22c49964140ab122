"""Handles the rotary embeddings whose frequencies transformers chooses for each forward pass.

LongRoPE (Phi-3.5, Phi-4-mini) has a short and a long set of frequencies. transformers gives a whole
batch the long set if any of its rows is long. So that each row gets what it would get alone, long
and short rows never share a pass.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from fastgrpo.patches.architecture import rope_parameters


def longest_short_row(config: PretrainedConfig) -> int | None:
    """The most tokens that get LongRoPE's short frequencies, or None without LongRoPE."""
    config = config.get_text_config()
    settings = rope_parameters(config)
    if settings.get("rope_type", settings.get("type")) != "longrope":
        return None
    name = "original_max_position_embeddings"
    return settings.get(name) or getattr(config, name, config.max_position_embeddings)


def with_fixed_frequencies(model: nn.Module, length: int) -> dict[nn.Module, Callable[..., Any]]:
    """A forward for each such embedding, that keeps the frequencies for rows of `length` tokens.

    A CUDA graph needs that. Some releases wait for the GPU to choose the frequencies, and others
    write their choice into a buffer that the next pass overwrites.
    """
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if getattr(module, "rope_type", None) not in ("longrope", "dynamic"):
            continue
        frequencies = module.get_buffer("inv_freq")
        like = frequencies.new_zeros(1, dtype=torch.float32)
        position = torch.full((1, 1), length - 1, device=frequencies.device)
        expected = module.forward(like, position_ids=position)

        fixed = copy.copy(module)
        # Read the buffer again, since the pass above may have replaced it.
        buffers = {"inv_freq": module.get_buffer("inv_freq").clone()}
        vars(fixed).update(rope_type="default", _buffers=buffers)
        # PhiMoE also changes a scale, so fixing its frequencies is not enough.
        actual = fixed.forward(like, position_ids=position)
        if all(map(torch.equal, actual, expected)):
            forwards[module] = fixed.forward
    return forwards
