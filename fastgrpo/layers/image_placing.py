"""Puts encoded images into a forward pass: their embeddings, their positions and their mask."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.layers.image_tokens import AfterImage, Images
from fastgrpo.layers.vision import Encoded, Vision
from fastgrpo.patches.attention import Attention
from fastgrpo.patches.vision import DEEP_FEATURES, DEEP_PLACES, Keywords

_Encode = Callable[[Images], Encoded]


class Placed(NamedTuple):
    """Images as one forward pass holds them."""

    change: Callable[[Keywords], Keywords]  # of the language model's call
    position_ids: Tensor | None
    attention: Attention | None


class _Run(NamedTuple):
    """Placeholders in a forward pass that follow each other, and stand for the same images."""

    images: Images
    places: list[int]  # in the forward pass
    indices: list[int]  # among the images' placeholders


def place(
    model: PreTrainedModel,
    after: Sequence[AfterImage],
    shape: torch.Size,
    position_ids: Tensor | None,
    attention: Attention | None,
) -> Placed:
    """`shape` is that of the pass's ids. Padded rows have no `position_ids` and no `attention`."""
    encode = functools.cache(partial(Vision.of(model).encode, model))
    placeholders = [each for each in after if each.is_own]
    placeholders.sort(key=lambda each: each.place)
    runs = _runs(placeholders)

    change: Callable[[Keywords], Keywords] = dict
    if placeholders:
        features = [encode(run.images).features[run.indices].to(model.device) for run in runs]
        places = torch.tensor([each.place for each in placeholders], device=model.device)
        change = partial(_with_features, places, torch.cat(features))

    # The model treats all images alike, so any of them shows what else must change.
    first = encode(after[0].token.images)
    if first.offsets is not None:
        if position_ids is None:
            position_ids = torch.arange(shape[1], device=model.device)
        offsets = _position_offsets(after, runs, encode, len(first.offsets), shape)
        position_ids = position_ids + offsets.to(model.device)
    if first.two_way:
        if attention is None:
            raise ValueError(
                f"{type(model).__name__} needs packed attention for images, and that failed its "
                "self-check."
            )
        attention = partial(_two_way, attention, first.two_way, _image_spans(placeholders))
    return Placed(change, position_ids, attention)


def _runs(placeholders: Sequence[AfterImage]) -> list[_Run]:
    runs: list[_Run] = []
    for each in placeholders:
        if not runs or runs[-1].images != each.token.images:
            runs.append(_Run(each.token.images, places=[], indices=[]))
        runs[-1].places.append(each.place)
        runs[-1].indices.append(each.token.index)
    return runs


def _position_offsets(
    after: Sequence[AfterImage], runs: Sequence[_Run], encode: _Encode, axes: int, shape: torch.Size
) -> Tensor:
    """What images add to each token's position, [axes, *shape]."""
    offsets = torch.zeros(axes, shape.numel(), dtype=torch.long)
    places = [each.place for each in after]
    shifts = [encode(each.token.images).shifts[each.token.index] for each in after]
    offsets[:, places] = torch.tensor(shifts)
    for run in runs:  # The images' own tokens differ from axis to axis.
        own_offsets = encode(run.images).offsets
        assert own_offsets is not None
        offsets[:, run.places] = own_offsets[:, run.indices]
    return offsets.view(-1, *shape)


def _image_spans(placeholders: Sequence[AfterImage]) -> list[range]:
    """The places of each single image.

    Placeholders are one image if they follow each other both in the row and in their images.
    """
    spans = []
    for _, group in groupby(placeholders, lambda x: (x.token.images, x.place - x.token.index)):
        places = [each.place for each in group]
        spans.append(range(places[0], places[-1] + 1))
    return spans


def _with_features(places: Tensor, features: Tensor, call: Keywords) -> Keywords:
    embeddings = call["inputs_embeds"]
    first, *deep = features.to(embeddings.dtype).unbind(1)
    with_images = embeddings.flatten(0, 1).index_copy(0, places, first).view_as(embeddings)
    call = call | {"inputs_embeds": with_images}
    if deep:
        shape = embeddings.shape[:2]
        mask = places.new_zeros(shape.numel(), dtype=torch.bool).index_fill_(0, places, True)
        call |= {DEEP_FEATURES: deep, DEEP_PLACES: mask.view(shape)}
    return call


def _two_way(
    attention: Attention,
    layers: frozenset[bool],
    spans: Sequence[range],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Attention in which the tokens of each of `spans` all see each other.

    `layers` holds True if the layers with a window do so, and False if the others do.
    """
    has_window = options.window is not None
    if has_window in layers:
        options = replace(options, two_way=spans)
    return attention(query, key, value, options)
