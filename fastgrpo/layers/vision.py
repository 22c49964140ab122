"""Runs a vision tower once for a prompt's images, and puts its output into any forward pass that holds them.

Nothing here knows a family. The model's own forward pass runs on one prompt until it calls its language model, and that
call shows all that the images change: their embeddings, their positions, and whether their tokens see each other.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.data.images import open_image
from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.layers.image_tokens import AfterImage, Images, ImageToken, last_image_token
from fastgrpo.patches import vision
from fastgrpo.patches.architecture import towers
from fastgrpo.patches.attention import Attention
from fastgrpo.patches.checkpointing import checkpointed
from fastgrpo.patches.vision import Keywords

CACHE_BYTES = 2**31  # of the host's memory, for a frozen tower's outputs
_PROCESSED_BYTES = 2**28  # and for pixels that are waiting for the tower
_ATTRIBUTE = "_fastgrpo_vision"


class Encoded(NamedTuple):
    """What some images change, for each of their tokens. None of it depends on the text around them."""

    features: Tensor  # [tokens, 1 + deep layers, hidden size]
    offsets: (
        Tensor | None
    )  # [axes, tokens]: each one's position less its index, if the model has several axes
    shifts: Sequence[int]  # the same for the text that follows each
    two_way: frozenset[bool]  # as `two_way_layers` gives it


@dataclass(eq=False)
class Vision:
    """A model's processor, and its tower's outputs for the latest images."""

    folder: Path | None = (
        None  # with the processor's files, from which it is loaded when the first image comes
    )
    trust_remote_code: bool = False
    processor: Any = None
    _encoded: OrderedDict[Images, Encoded] = field(default_factory=OrderedDict)
    _processed: OrderedDict[Images, Keywords] = field(default_factory=OrderedDict)
    _was_frozen: bool = True

    @staticmethod
    def of(model: PreTrainedModel) -> "Vision":
        return vars(model).setdefault(_ATTRIBUTE, Vision())

    def process(self, images: Images, pictures: Sequence[Any] | None = None) -> Keywords:
        """The processor's output for `images.text`. Pass `pictures` if the images are open already."""
        if pictures is not None or images not in self._processed:
            bos = self.processor.tokenizer.bos_token
            options = {
                "add_special_tokens": not (bos and images.text.startswith(bos)),
                "return_tensors": "pt",
            }
            pictures = list(map(open_image, images.sources)) if pictures is None else pictures
            self._processed[images] = dict(
                self.processor(text=[images.text], images=[pictures], **options)
            )
        inputs = self._processed[images]
        _trim(
            self._processed,
            _PROCESSED_BYTES,
            lambda each: sum(getattr(x, "nbytes", 0) for x in each.values()),
        )
        return inputs

    def encode(self, model: PreTrainedModel, images: Images) -> Encoded:
        """A tower that is trained, or has an adapter, runs for every call."""
        modules = [module for tower in towers(model).values() for module in tower.modules()]
        is_frozen = not any(
            isinstance(module, BaseTunerLayer)
            or any(x.requires_grad for x in module.parameters(recurse=False))
            for module in modules
        )
        if is_frozen != self._was_frozen:
            self._encoded, self._was_frozen = OrderedDict(), is_frozen
        if not (is_frozen and images in self._encoded):
            trains = torch.is_grad_enabled() and not is_frozen
            with torch.inference_mode(False), torch.set_grad_enabled(trains):
                encoded = read(model, *self.language_inputs(model, images))
            self._encoded[images] = encoded._replace(
                features=encoded.features.detach()[: None if is_frozen else 0].cpu()
            )
            if not is_frozen:
                _trim(self._encoded, CACHE_BYTES, lambda _: CACHE_BYTES // 4096)
                return encoded
        self._encoded.move_to_end(images)
        _trim(self._encoded, CACHE_BYTES, lambda each: each.features.nbytes)
        return self._encoded[images]

    def shift_after(self, model: PreTrainedModel, token: ImageToken) -> int:
        return (self._encoded.get(token.images) or self.encode(model, token.images)).shifts[
            token.index
        ]

    def language_inputs(self, model: PreTrainedModel, images: Images) -> tuple[Tensor, Keywords]:
        """The ids of a prompt with these images, and what the model would give to its language model for it."""
        inputs = {
            name: x.to(model.device, model.dtype if x.is_floating_point() else None)
            if isinstance(x, Tensor)
            else x
            for name, x in self.process(images).items()
        }
        # A tower that is trained keeps only its layers' inputs, since an image has far more patches than tokens.
        with checkpointed(model, nullcontext, recompute=torch.is_grad_enabled(), on_host=False):
            return inputs["input_ids"][0], vision.language_inputs(model, inputs)

    def remember(self, images: Images, encoded: Encoded) -> None:
        self._encoded[images] = encoded._replace(features=encoded.features.cpu())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoded": OrderedDict(), "_processed": OrderedDict()}


def position_shift(model: PreTrainedModel, prompt_ids: Sequence[int]) -> int:
    """What to add to the index of each token after this prompt, to get its position."""
    token = last_image_token(prompt_ids)
    return 0 if token is None else Vision.of(model).shift_after(model, token)


def read(model: PreTrainedModel, ids: Tensor, call: Keywords) -> Encoded:
    places = torch.as_tensor(ids == vision.image_token_id(model)).nonzero()[:, 0]
    features = torch.stack(
        [call["inputs_embeds"][0, places], *(call.get(vision.DEEP_FEATURES) or ())], 1
    )
    two_way = vision.two_way_layers(call.get("attention_mask"), int(places[0]))
    if (positions := call.get("position_ids")) is None or positions.ndim < 3:
        return Encoded(features, None, [0] * len(places), two_way)
    offsets = positions[:, 0].cpu() - torch.arange(len(ids))
    return Encoded(
        features, offsets[:, places.cpu()], offsets[-1, places.cpu() + 1].tolist(), two_way
    )


def _trim(cache: OrderedDict[Images, Any], most: int, size: Callable[[Any], int]) -> None:
    """Drops the oldest entries, but never the newest."""
    total = sum(map(size, cache.values()))
    while total > most and len(cache) > 1:
        total -= size(cache.popitem(last=False)[1])


class Placed(NamedTuple):
    """Images as one forward pass holds them."""

    change: Callable[[Keywords], Keywords]  # of the language model's call
    position_ids: Tensor | None
    attention: Attention | None


def place(
    model: PreTrainedModel,
    after: Sequence[AfterImage],
    shape: torch.Size,
    position_ids: Tensor | None,
    attention: Attention | None,
) -> Placed:
    """`shape` is that of the pass's ids. Without `position_ids` and `attention`, its rows are padded."""
    encode = functools.cache(partial(Vision.of(model).encode, model))
    own = sorted((each for each in after if each.is_own), key=lambda each: each.place)
    runs = [[*run] for _, run in groupby(own, lambda each: each.token.images)]
    parts = [
        encode(run[0].token.images).features[[each.token.index for each in run]].to(model.device)
        for run in runs
    ]
    places = torch.tensor([each.place for each in own], dtype=torch.long, device=model.device)
    change = partial(_with_features, places, torch.cat(parts)) if own else dict

    like = encode(after[0].token.images)
    if like.offsets is not None:
        moved = torch.zeros(len(like.offsets), shape.numel(), dtype=torch.long)
        moved[:, [x.place for x in after]] = torch.tensor(
            [encode(x.token.images).shifts[x.token.index] for x in after]
        )
        for run in runs:
            offsets: Any = encode(run[0].token.images).offsets
            moved[:, [each.place for each in run]] = offsets[:, [each.token.index for each in run]]
        plain = (
            torch.arange(shape[1], device=model.device) if position_ids is None else position_ids
        )
        position_ids = plain + moved.view(-1, *shape).to(model.device)
    if like.two_way and attention is None:
        raise ValueError(
            f"{type(model).__name__} needs packed attention for images, and that failed its self-check."
        )
    if like.two_way and attention is not None:
        # Placeholders that follow each other, in the row and in their images, are one image.
        pieces = (
            [*run] for _, run in groupby(own, lambda x: (x.token.images, x.place - x.token.index))
        )
        attention = partial(
            _two_way, attention, like.two_way, [range(x[0].place, x[-1].place + 1) for x in pieces]
        )
    return Placed(change, position_ids, attention)


def _with_features(places: Tensor, features: Tensor, call: Keywords) -> Keywords:
    embeddings = call["inputs_embeds"]
    first, *deep = features.to(embeddings.dtype).unbind(1)
    call = call | {
        "inputs_embeds": embeddings.flatten(0, 1).index_copy(0, places, first).view_as(embeddings)
    }
    if deep:
        mask = places.new_zeros(embeddings.shape[:2].numel(), dtype=torch.bool).index_fill_(
            0, places, True
        )
        call |= {vision.DEEP_FEATURES: deep, vision.DEEP_PLACES: mask.view(embeddings.shape[:2])}
    return call


def _two_way(
    attention: Attention,
    layers: frozenset[bool],
    stretches: Sequence[range],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    applies = (options.window is not None) in layers
    return attention(query, key, value, replace(options, two_way=stretches) if applies else options)
