"""What a resumed run needs beside the weights and the optimizer's state."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastgrpo.data.images import as_data_uri, open_image
from fastgrpo.layers.image_tokens import Images, ImageToken, images_of, marked
from fastgrpo.policy.reference import Reference
from fastgrpo.training.prompt_queue import PromptQueue
from fastgrpo.training.types import Sample

_STATE = "fastgrpo_state.json"
_REFERENCE = "fastgrpo_reference.safetensors"


@dataclass
class ResumeState:
    queue: PromptQueue
    scaler: torch.amp.GradScaler | None = None
    reference: Reference | None = None
    samples: list[Sample] = field(
        default_factory=list
    )  # of a generation batch that has more steps to serve
    skipped_steps: int = 0

    def save(self, folder: Path) -> None:
        state = {
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "samples": [vars(sample) | _image_places(sample) for sample in self.samples],
            "images": {
                each.digest: _as_json(each)
                for each in {images_of(s.prompt_ids) for s in self.samples}
                if each
            },
            "skipped_steps": self.skipped_steps,
            "queue": self.queue.state_dict(),
        }
        (folder / _STATE).write_text(json.dumps(state))
        if self.reference:
            self.reference.save(folder / _REFERENCE)

    def load(self, folder: Path, *, with_queue: bool) -> None:
        """Another trainer's checkpoint has none of this."""
        if self.reference and (folder / _REFERENCE).exists():
            self.reference.load(folder / _REFERENCE)
        if not (folder / _STATE).exists():
            return
        state = json.loads((folder / _STATE).read_text())
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if (
            with_queue and "queue" in state
        ):  # In format 1, the place in the prompts follows from the step's number.
            self.queue.load_state_dict(state["queue"])
        self.skipped_steps = state["skipped_steps"]
        images = {
            key: Images(key, tuple(x["sources"]), x["text"])
            for key, x in state.get("images", {}).items()
        }
        self.samples = [_sample(fields, images) for fields in state["samples"]]


def _as_json(images: Images) -> dict[str, Any]:
    return {
        "text": images.text,
        "sources": [as_data_uri(open_image(source)) for source in images.sources],
    }


def _image_places(sample: Sample) -> dict[str, Any]:
    places = [
        place for place, token in enumerate(sample.prompt_ids) if isinstance(token, ImageToken)
    ]
    return {"images": [images.digest, places]} if (images := images_of(sample.prompt_ids)) else {}


def _sample(fields: dict[str, Any], images: dict[str, Images]) -> Sample:
    if "images" in fields:
        digest, places = fields.pop("images")
        fields["prompt_ids"] = marked(fields["prompt_ids"], places, images[digest])
    return Sample(**_with_tuples(fields))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
