"""Watches and changes the keywords with which a vision model calls its language model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.patches.architecture import language_model

Keywords = dict[str, Any]
# Qwen3-VL also adds features of the tower's earlier layers, after each of its own first few.
DEEP_FEATURES = "deepstack_visual_embeds"
DEEP_PLACES = "visual_pos_masks"


class _Reached(Exception):
    pass


def image_token_id(model: PreTrainedModel) -> int | None:
    return getattr(model.config, "image_token_id", getattr(model.config, "image_token_index", None))


def language_inputs(model: PreTrainedModel, inputs: Mapping[str, Any]) -> Keywords:
    """The keywords that the model would pass to its language model, given a processor's output.

    The model runs only as far as that call.
    """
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
    """The kinds of layer in which the token at `place` sees the next one.

    True stands for the layers with a sliding window, and False for the others.
    """
    if isinstance(mask, Mapping):
        masks = mask
    else:
        masks = {"full_attention": mask, "sliding_attention": mask}
    entries = {}
    for kind, kind_mask in masks.items():
        if isinstance(kind_mask, Tensor) and kind_mask.ndim == 4:
            slides = kind == "sliding_attention"
            entries[slides] = kind_mask[0, 0, place, place + 1]
    return frozenset(slides for slides, entry in entries.items() if _is_visible(entry))


def _is_visible(entry: Tensor) -> bool:
    """A mask either holds booleans, or is added to the scores."""
    if entry.dtype == torch.bool:
        return bool(entry)
    return bool(entry == 0)


@contextmanager
def _without_position_memory(model: PreTrainedModel) -> Iterator[None]:
    """Qwen keeps the last images' shift of positions, and would apply it in a later `generate`."""
    try:
        yield
    finally:
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None
