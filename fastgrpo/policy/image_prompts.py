"""From a prompt with images to token ids, through the model's processor."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, ProcessorMixin

from fastgrpo.data import images as sources
from fastgrpo.engine.types import TokenIds
from fastgrpo.kernels.selfcheck import passes_quietly
from fastgrpo.layers.image_tokens import Images, marked
from fastgrpo.layers.vision import Vision
from fastgrpo.patches.architecture import has_towers
from fastgrpo.patches.processors import load_processor
from fastgrpo.patches.vision import image_token_id
from fastgrpo.policy import checks, fast_paths, note, serving
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.tokens import for_next_turn

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_ADVICE = (
    "Give the prompt as chat messages, or apply the processor's chat template to it. Its own text "
    "must not spell out the model's image token."
)


def encode(
    policy: Policy,
    content: Any,
    columns: Mapping[str, Any],
    template_kwargs: Mapping[str, Any],
    *,
    fetch: bool,
) -> TokenIds:
    """The message of a ValueError says what is wrong with the row."""
    processor = processor_of(policy)
    content, found = sources.in_row(content, columns)
    found = [sources.fetched(source, allowed=fetch) for source in found]
    pictures = [sources.open_image(source) for source in found]
    digest = _digest(processor, pictures)
    text = content
    if not isinstance(content, str):
        options = for_next_turn(content, template_kwargs)
        text = processor.apply_chat_template(content, tokenize=False, **options)
    images = Images(digest, tuple(found), text)
    try:
        ids = Vision.of(policy.model).process(images, pictures)["input_ids"][0].tolist()
    except (ValueError, IndexError, StopIteration) as error:
        raise ValueError(
            f"the processor refused the prompt and its images ({error}). {_ADVICE}"
        ) from None
    placeholder = image_token_id(policy.model)
    places = [place for place, token in enumerate(ids) if token == placeholder]
    if not places or places[-1] == len(ids) - 1:
        raise ValueError(f"the prompt has no place for its images, or ends with one. {_ADVICE}")
    prompt_ids = marked(ids, places, images)
    if len(ids) < policy.max_seq_length:
        serving.give_way_to_images(policy)
        _check_once(policy, prompt_ids)
    return prompt_ids


def _digest(processor: Any, pictures: Sequence[Any]) -> str:
    """Tells images apart by their pixels, and by how the processor will cut and scale them."""
    digest = hashlib.blake2b(processor.image_processor.to_json_string().encode(), digest_size=16)
    for picture in pictures:
        digest.update(f"{picture.size}".encode() + picture.tobytes())
    return digest.hexdigest()


def check_takes_images(model: PreTrainedModel) -> None:
    if not has_towers(model.config) or image_token_id(model) is None:
        raise ValueError(
            f"there is an image, and {model.name_or_path or type(model).__name__} is a text "
            "model, which cannot see it. Load a vision model with FastVisionModel, or remove the "
            "image parts and any column named image or images."
        )


def processor_of(policy: Policy) -> Any:
    """It is loaded only now, so that training on text needs none of its libraries."""
    check_takes_images(policy.model)
    vision = Vision.of(policy.model)
    if vision.processor is not None:
        return vision.processor
    folder = vision.folder or processor_folder(policy.model.name_or_path, {})
    if folder is None:
        raise ValueError(
            f"{policy.model.name_or_path} has a vision tower, but no processor for images was "
            "saved with it. Load one with AutoProcessor, and pass it as processing_class."
        )
    processor = load_processor(folder, trust_remote_code=vision.trust_remote_code)
    processor.chat_template = processor.chat_template or policy.tokenizer.chat_template
    policy.tokenizer.chat_template = policy.tokenizer.chat_template or processor.chat_template
    processor.tokenizer = policy.tokenizer
    vision.processor = processor
    return processor


def processor_folder(name: str, location: Mapping[str, Any]) -> Path | None:
    """Fetches the processor's few small files, if there are any."""
    paths = [note.find_file(name, file, location) for file in _PROCESSOR_FILES]
    found = [path for path in paths if path]
    if not found:
        return None
    note.find_file(name, "chat_template.json", location)
    return found[0].parent


def save_processor(model: PreTrainedModel, folder: Path) -> None:
    """Save the tokenizer first. A processor brings its own, with the chat template for images."""
    if not has_towers(model.config):
        return
    vision = Vision.of(model)
    if isinstance(vision.processor, ProcessorMixin):
        vision.processor.save_pretrained(folder)
    elif vision.folder:
        for file in _PROCESSOR_FILES:
            if (vision.folder / file).exists():
                shutil.copyfile(vision.folder / file, folder / file)


def _check_once(policy: Policy, prompt_ids: TokenIds) -> None:
    """There is no slower way to fall back on, so a model that fails is refused."""

    def check() -> None:
        packed = fast_paths.packs(policy)
        with policy.checking(), torch.no_grad():
            checks.check_images(policy.model, policy.dtype, prompt_ids, packed=packed)

    if not passes_quietly(check, "images", policy.device, policy.dtype, owner=policy.model):
        try:
            check()
        except (ValueError, LookupError) as error:
            raise ValueError(
                f"{type(policy.model).__name__} reads images in a way that fastgrpo does not know "
                f"({error}). TRL's GRPOTrainer may train it."
            ) from error
