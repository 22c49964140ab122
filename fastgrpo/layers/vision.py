"""Runs a vision tower once for a prompt's images, and keeps its output for later forward passes.

Nothing here knows a family. The model's own forward pass runs on one prompt until it calls its
language model. That call shows all that the images change: their embeddings, their positions, and
whether their tokens see each other.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.data.images import open_image
from fastgrpo.layers.image_tokens import Images, ImageToken, last_image_token
from fastgrpo.patches import vision
from fastgrpo.patches.architecture import towers
from fastgrpo.patches.checkpointing import checkpointed
from fastgrpo.patches.vision import Keywords

CACHE_BYTES = 2**31  # of the host's memory, for a frozen tower's outputs
_PROCESSED_BYTES = 2**28  # and for pixels that are waiting for the tower
_MOST_TRAINED_ENTRIES = 4096  # for a trained tower, whose entries have no features
_ATTRIBUTE = "_fastgrpo_vision"


class Encoded(NamedTuple):
    """What some images change, for each of their tokens. The text around them does not matter."""

    features: Tensor  # [tokens, 1 + deep layers, hidden size]
    # [axes, tokens]: each token's position less its index. None unless the model has several axes.
    offsets: Tensor | None
    shifts: Sequence[int]  # the same for the text that follows each
    two_way: frozenset[bool]  # as `two_way_layers` gives it


@dataclass(eq=False)
class Vision:
    """A model's processor, and its tower's outputs for the latest images."""

    folder: Path | None = None  # The processor is loaded from here when the first image comes.
    trust_remote_code: bool = False
    processor: Any = None
    _encoded: OrderedDict[Images, Encoded] = field(default_factory=OrderedDict)
    _processed: OrderedDict[Images, Keywords] = field(default_factory=OrderedDict)
    _was_frozen: bool = True

    @staticmethod
    def of(model: PreTrainedModel) -> "Vision":
        return vars(model).setdefault(_ATTRIBUTE, Vision())

    def process(self, images: Images, pictures: Sequence[Any] | None = None) -> Keywords:
        """The processor's output for `images.text`. Pass `pictures` if they are open already."""
        if pictures is not None or images not in self._processed:
            if pictures is None:
                pictures = [open_image(source) for source in images.sources]
            bos = self.processor.tokenizer.bos_token
            has_bos = bos and images.text.startswith(bos)
            processed = self.processor(
                text=[images.text],
                images=[pictures],
                add_special_tokens=not has_bos,
                return_tensors="pt",
            )
            self._processed[images] = dict(processed)
        inputs = self._processed[images]
        _trim(self._processed, _PROCESSED_BYTES, _tensor_bytes)
        return inputs

    def encode(self, model: PreTrainedModel, images: Images) -> Encoded:
        """A frozen tower runs once. One that is trained, or has an adapter, runs at every call."""
        is_frozen = _has_frozen_towers(model)
        if is_frozen != self._was_frozen:
            self._encoded = OrderedDict()
            self._was_frozen = is_frozen
        if not is_frozen:
            encoded = self._run_tower(model, images, with_gradients=torch.is_grad_enabled())
            # Training changes the features, so only the positions are worth keeping.
            self.remember(images, encoded._replace(features=encoded.features.detach()[:0]))
            _trim(self._encoded, _MOST_TRAINED_ENTRIES, lambda _: 1)
            return encoded
        if images not in self._encoded:
            encoded = self._run_tower(model, images, with_gradients=False)
            self.remember(images, encoded._replace(features=encoded.features.detach()))
        self._encoded.move_to_end(images)
        _trim(self._encoded, CACHE_BYTES, lambda each: each.features.nbytes)
        return self._encoded[images]

    def shift_after(self, model: PreTrainedModel, token: ImageToken) -> int:
        encoded = self._encoded.get(token.images) or self.encode(model, token.images)
        return encoded.shifts[token.index]

    def language_inputs(self, model: PreTrainedModel, images: Images) -> tuple[Tensor, Keywords]:
        """The ids of a prompt with these images, and the model's call to its language model."""
        inputs = {name: _for_model(value, model) for name, value in self.process(images).items()}
        # A tower that is trained keeps only its layers' inputs, since an image has far more
        # patches than tokens.
        with checkpointed(model, nullcontext, recompute=torch.is_grad_enabled(), on_host=False):
            return inputs["input_ids"][0], vision.language_inputs(model, inputs)

    def remember(self, images: Images, encoded: Encoded) -> None:
        self._encoded[images] = encoded._replace(features=encoded.features.cpu())

    def _run_tower(
        self, model: PreTrainedModel, images: Images, *, with_gradients: bool
    ) -> Encoded:
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
            ids, call = self.language_inputs(model, images)
            return read(model, ids, call)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoded": OrderedDict(), "_processed": OrderedDict()}


def position_shift(model: PreTrainedModel, prompt_ids: Sequence[int]) -> int:
    """What to add to the index of each token after this prompt, to get its position."""
    token = last_image_token(prompt_ids)
    if token is None:
        return 0
    return Vision.of(model).shift_after(model, token)


def read(model: PreTrainedModel, ids: Tensor, call: Keywords) -> Encoded:
    """What the images among `ids` have changed in the model's `call` to its language model."""
    places = torch.as_tensor(ids == vision.image_token_id(model)).nonzero()[:, 0]
    deep_features = call.get(vision.DEEP_FEATURES) or ()
    features = torch.stack([call["inputs_embeds"][0, places], *deep_features], 1)
    two_way = vision.two_way_layers(call.get("attention_mask"), int(places[0]))
    positions = call.get("position_ids")
    if positions is None or positions.ndim < 3:
        return Encoded(features, None, [0] * len(places), two_way)
    offsets = positions[:, 0].cpu() - torch.arange(len(ids))
    places = places.cpu()
    return Encoded(features, offsets[:, places], offsets[-1, places + 1].tolist(), two_way)


def _has_frozen_towers(model: PreTrainedModel) -> bool:
    for tower in towers(model).values():
        if any(isinstance(module, BaseTunerLayer) for module in tower.modules()):
            return False
        if any(parameter.requires_grad for parameter in tower.parameters()):
            return False
    return True


def _for_model(value: Any, model: PreTrainedModel) -> Any:
    """One of the processor's outputs, on the model's device and in its precision."""
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point():
        return value.to(model.device, model.dtype)
    return value.to(model.device)


def _tensor_bytes(inputs: Keywords) -> int:
    return sum(getattr(value, "nbytes", 0) for value in inputs.values())


def _trim(cache: OrderedDict[Images, Any], most: int, size: Callable[[Any], int]) -> None:
    """Drop the oldest entries until their sizes add up to `most` or less, but never the newest."""
    total = sum(size(entry) for entry in cache.values())
    while total > most and len(cache) > 1:
        _, oldest = cache.popitem(last=False)
        total -= size(oldest)
