"""Saves the adapter alone, in PEFT's format."""

from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn

from fastgrpo.export.weights import ExportError
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import check_nothing_was_merged


def write(policy: Policy, model: nn.Module, folder: Path) -> None:
    """`model` is the `PeftModel` around the policy's model."""
    if not isinstance(model, PeftModel):
        raise ValueError(
            "This model has no adapter to save. Call save_lora on what FastModel.get_peft_model "
            "returned."
        )
    check_nothing_was_merged(policy)
    name = model.active_adapter  # TRL adds one of its own, for the reference.
    model.save_pretrained(str(folder), selected_adapters=[name])
    if name != "default":
        for path in (folder / name).iterdir():
            path.rename(folder / path.name)
    note.write(model, folder)
    written = load_file(folder / "adapter_model.safetensors")
    live = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    for key, tensor in live.items():
        if key not in written or not torch.equal(written[key], tensor.cpu()):
            raise ExportError(f"{key} contains NaN, or was written incorrectly. Nothing was saved.")
