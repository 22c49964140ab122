"""Saves the adapter alone, in PEFT's format."""

import json
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn

from fastgrpo.model.export.verify import ExportError
from fastgrpo.model.precision import bits_of

_METADATA = "fastgrpo_adapter.json"
_FORMAT = 1
UNKNOWN = -1


def write(model: nn.Module, folder: Path) -> None:
    if not isinstance(model, PeftModel):
        raise ValueError("This model has no adapter to save. Call save_lora on what FastModel.get_peft_model returned.")
    name = model.active_adapter  # TRL adds one of its own, for the reference.
    model.save_pretrained(str(folder), selected_adapters=[name])
    if name != "default":
        for path in (folder / name).iterdir():
            path.rename(folder / path.name)
    note_base(model, folder)
    written = load_file(folder / "adapter_model.safetensors")
    for key, tensor in get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False).items():
        if key not in written or not torch.equal(written[key], tensor.cpu()):
            raise ExportError(f"{key} contains NaN, or was written incorrectly. Nothing was saved.")


def note_base(model: nn.Module, folder: Path) -> None:
    """Records how the base model was quantised. The adapter was trained against that, and PEFT does not save it."""
    (folder / _METADATA).write_text(json.dumps({"format": _FORMAT, "base_bits": bits_of(model)}))


def base_bits(folder: Path) -> int | None:
    """4 or 8 for an adapter that learned on a quantised base, and `UNKNOWN` if fastgrpo did not save it."""
    try:
        return json.loads((folder / _METADATA).read_bytes())["base_bits"]
    except (FileNotFoundError, NotADirectoryError):
        return UNKNOWN
    except (ValueError, LookupError, TypeError):
        raise ValueError(
            f"{folder / _METADATA} is damaged. Delete it, and pass --load-in-4bit or --no-load-in-4bit."
        ) from None
