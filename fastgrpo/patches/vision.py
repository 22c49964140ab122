"""Watches and changes what a vision model hands to its language model. Every family does that by keywords."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.patches.architecture import language_model

Keywords = dict[str, Any]
# Qwen3-VL also adds features of the tower's earlier layers, after each of its own first few.
DEEP_FEATURES, DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class _Reached(Exception):
    pass


def image_token_id(model: PreTrainedModel) -> int | None:
    return getattr(model.config, "image_token_id", getattr(model.config, "image_token_index", None))


def language_inputs(model: PreTrainedModel, inputs: Mapping[str, Any]) -> Keywords:
    """Runs the model on a processor's output, but only until it calls its language model. Returns that call."""
    found: Keywords = {}

    def stop(keywords: Keywords) -> Keywords:
        found.update(keywords)
        raise _Reached

    with changing_language_inputs(model, stop), suppress(_Reached), _without_position_memory(model):
        model(**inputs, use_cache=False)
    return found


def changing_language_inputs(
    model: PreTrainedModel, change: Callable[[Keywords], Keywords]
) -> AbstractContextManager[Any]:
    def hook(
        _: nn.Module, args: tuple[Any, ...], keywords: Keywords
    ) -> tuple[tuple[Any, ...], Keywords]:
        return args, change(keywords)

    return language_model(model).register_forward_pre_hook(hook, with_kwargs=True)


def two_way_layers(mask: Any, place: int) -> frozenset[bool]:
    """Whether the token at `place` sees the next one: True is in the set for layers with a window, False for others."""
    masks = (
        mask if isinstance(mask, Mapping) else {"full_attention": mask, "sliding_attention": mask}
    )
    ready = {kind: x for kind, x in masks.items() if isinstance(x, Tensor) and x.ndim == 4}
    entries = {kind == "sliding_attention": x[0, 0, place, place + 1] for kind, x in ready.items()}
    return frozenset(
        slides for slides, x in entries.items() if (x if x.dtype == torch.bool else x == 0)
    )


@contextmanager
def _without_position_memory(model: PreTrainedModel) -> Iterator[None]:
    """Qwen's models keep the last images' shift of positions, and would apply it in a later call of `generate`."""
    try:
        yield
    finally:
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None
