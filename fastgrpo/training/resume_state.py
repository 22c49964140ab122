"""What a resumed run needs beside the weights and the optimizer's state."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastgrpo.data.images import as_data_uri, open_image
from fastgrpo.layers.image_tokens import Images, ImageToken, images_of, marked
from fastgrpo.policy.reference import Reference
from fastgrpo.training.batch import Batch, Sample
from fastgrpo.training.hints import Hints
from fastgrpo.training.prompt_queue import PromptQueue

_STATE = "fastgrpo_state.json"
_REFERENCE = "fastgrpo_reference.safetensors"
_STEERING = "fastgrpo_steering.pt"


@dataclass
class ResumeState:
    queue: PromptQueue
    scaler: torch.amp.GradScaler | None = None
    hints: Hints | None = None
    reference: Reference | None = None
    batch: Batch | None = None  # a generation batch that has more steps to serve
    skipped_steps: int = 0
    steering: Callable[[], Mapping[str, Any]] | None = None  # gives its state, to be saved

    def save(self, folder: Path) -> None:
        batch = self.batch or Batch([], [], group_size=1)
        state = {
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "samples": [_sample_as_json(sample) for sample in batch.samples],
            "episode_advantages": batch.episode_advantages,
            "images": _images_as_json(batch),
            "skipped_steps": self.skipped_steps,
            "queue": self.queue.state_dict(),
            "hints": self.hints.state_dict() if self.hints else None,
        }
        (folder / _STATE).write_text(json.dumps(state))
        if self.reference:
            self.reference.save(folder / _REFERENCE)
        if self.steering:
            torch.save(self.steering(), folder / _STEERING)

    def load(self, folder: Path, group_size: int, *, with_queue: bool) -> None:
        """Another trainer's checkpoint has none of this."""
        if self.reference and (folder / _REFERENCE).exists():
            self.reference.load(folder / _REFERENCE)
        if not (folder / _STATE).exists():
            return
        state = _in_current_format(json.loads((folder / _STATE).read_text()))
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if with_queue and state["queue"]:
            self.queue.load_state_dict(state["queue"])
        if self.hints and state.get("hints"):
            self.hints.load_state_dict(state["hints"])
        self.skipped_steps = state["skipped_steps"]
        images = {
            digest: Images(digest, tuple(stored["sources"]), stored["text"])
            for digest, stored in state["images"].items()
        }
        if state["samples"]:
            samples = [_sample(fields, images) for fields in state["samples"]]
            self.batch = Batch(samples, state["episode_advantages"], group_size)


def saved_steering(folder: Path) -> dict[str, Any] | None:
    """Formats 1 and 2 have none."""
    path = folder / _STEERING
    return torch.load(path, weights_only=True) if path.exists() else None


def _in_current_format(state: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 have one sample for each episode, with one advantage.

    Format 1 has no images, and no queue: its place in the prompts follows from the step's number.
    """
    if "episode_advantages" in state:
        return state
    advantages = []
    for episode, sample in enumerate(state["samples"]):
        advantage = sample.pop("advantage")
        advantages.append(advantage)
        sample["episode"] = episode
        sample["advantages"] = [advantage] * sum(sample["mask"])
    return {"images": {}, "queue": None, "episode_advantages": advantages} | state


def _images_as_json(batch: Batch) -> dict[str, Any]:
    stored = {}
    for images in {images_of(sample.prompt_ids) for sample in batch.samples}:
        if images:
            sources = [as_data_uri(open_image(source)) for source in images.sources]
            stored[images.digest] = {"text": images.text, "sources": sources}
    return stored


def _sample_as_json(sample: Sample) -> dict[str, Any]:
    fields = dict(vars(sample))
    images = images_of(sample.prompt_ids)
    if images:
        tokens = enumerate(sample.prompt_ids)
        places = [place for place, token in tokens if isinstance(token, ImageToken)]
        fields["images"] = [images.digest, places]
    return fields


def _sample(stored: Mapping[str, Any], images: Mapping[str, Images]) -> Sample:
    fields = dict(stored)
    if "images" in fields:
        digest, places = fields.pop("images")
        fields["prompt_ids"] = marked(fields["prompt_ids"], places, images[digest])
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = tuple(value)
    return Sample(**fields)
