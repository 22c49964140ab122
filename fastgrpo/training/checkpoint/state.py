"""What a resumed run needs beside the weights and the optimizer's state."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastgrpo.model.reference import Reference
from fastgrpo.training.prompt_queue import PromptQueue
from fastgrpo.training.types import Sample

_STATE = "fastgrpo_state.json"
_REFERENCE = "fastgrpo_reference.safetensors"


@dataclass
class ResumeState:
    queue: PromptQueue
    scaler: torch.amp.GradScaler | None = None
    reference: Reference | None = None
    samples: list[Sample] = field(default_factory=list)  # of a generation batch that has more steps to serve
    skipped_steps: int = 0

    def save(self, folder: Path) -> None:
        state = {
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "samples": [vars(sample) for sample in self.samples],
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
        if with_queue and "queue" in state:  # In format 1, the place in the prompts follows from the step's number.
            self.queue.load_state_dict(state["queue"])
        self.skipped_steps = state["skipped_steps"]
        self.samples = [Sample(**_with_tuples(fields)) for fields in state["samples"]]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
