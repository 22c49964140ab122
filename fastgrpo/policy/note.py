"""The note beside saved weights: what PEFT does not save, and opening them as trained needs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file

from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of
from fastgrpo.runs.model_files import NOTE

_FORMAT = 1


def write(model: nn.Module, folder: Path, **changes: Any) -> None:
    base = base_model(model)
    values = {
        "format": _FORMAT,
        "base_bits": bits_of(base),
        "quantised_experts": has_packed_experts(base),
        "vocab_size": getattr(base.config.get_text_config(), "vocab_size", None),
        "eos_token_id": getattr(getattr(base, "generation_config", None), "eos_token_id", None),
    }
    policy = Policy.find(model)
    if policy and policy.origin.base_subfolder:
        values["base_subfolder"] = policy.origin.base_subfolder
    (folder / NOTE).write_text(json.dumps(values | changes))


def read(name: str | Path, location: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """From a folder or a Hub repository. It is empty if another program saved the weights."""
    path = find_file(str(name), NOTE, location or {})
    if path is None:
        return {}
    try:
        values = json.loads(path.read_bytes())
        if values["base_bits"] in (4, 8, None):
            return values
    except (ValueError, LookupError, TypeError):
        pass
    raise ValueError(
        f"{path} is damaged. Delete it, and set load_in_4bit to True or False, as it was in "
        "training."
    )


def find_file(name: str, file: str, location: Mapping[str, Any]) -> Path | None:
    try:
        path = cached_file(name, file, **location)
    except OSError:  # If the cause is not a missing file, loading the weights will report it.
        return None
    if not path:
        return None
    return Path(path)
