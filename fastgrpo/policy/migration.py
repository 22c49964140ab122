"""Opens the adapters and checkpoints of the first release, which laid some models out otherwise.

It loaded Qwen3.5 without its tower, so its adapters name `model.layers` where the whole model has
`model.language_model.layers`. Its default LoRA also covered towers, routers and some models'
experts, and it left experts unquantised in a 4-bit model.
"""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy

logger = logging.getLogger(__name__)

_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"


@contextmanager
def in_current_names(folder: Path, model: nn.Module) -> Iterator[Path]:
    """`folder` or, if its adapter is for the language model alone, a copy for the whole model."""
    base = base_model(model)
    text = language_model(base)
    paths = {module: name for name, module in base.named_modules()}
    path = paths[text]
    parts = "|".join(name for name, _ in text.named_children())
    old = re.compile(rf"^(base_model\.model\.)?model(?=\.({parts})(\.|$))")
    if path in ("", "model") or not any(map(old.match, _saved_names(folder))):
        yield folder
        return

    def renamed(name: str) -> str:
        return old.sub(rf"\g<1>{path}", name)

    with tempfile.TemporaryDirectory(prefix="fastgrpo-") as temporary:
        copy = Path(temporary, folder.name)  # A checkpoint's name says its step.
        copy.mkdir()
        for source in folder.iterdir():
            _copy_file(source, copy / source.name, renamed)
        yield copy


def _copy_file(source: Path, target: Path, renamed: Callable[[str], str]) -> None:
    if source.suffix == ".safetensors":
        tensors = {renamed(name): tensor for name, tensor in load_file(source).items()}
        save_file(tensors, target, {"format": "pt"})
    elif source.name == _CONFIG:
        config = json.loads(source.read_bytes())
        if isinstance(config["target_modules"], list):
            config["target_modules"] = [renamed(name) for name in config["target_modules"]]
        target.write_text(json.dumps(config))
    else:
        target.symlink_to(source.resolve())


def may_have_wider_default(policy: Policy) -> bool:
    """Whether the adapter came from a folder, and so may cover what the default once did."""
    return policy.origin.adapter_folder is not None and not policy.origin.has_default_targets


def widen_default_adapter(model: PeftModel, checkpoint: Path) -> None:
    """Give the model the wider default adapter that `checkpoint` has, so that its run can go on."""
    if not _is_from_first_release(note.read(checkpoint)):
        return
    name = model.active_adapter
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    saved = {key for key in _saved_names(checkpoint) if ".lora_" in key or key in own}
    if not own.keys() < saved:
        return
    config = PeftConfig.from_pretrained(str(checkpoint))
    asked = model.active_peft_config
    if config.r == asked.r and config.lora_alpha == asked.lora_alpha:
        config.inference_mode = False
        model.delete_adapter(name)
        model.add_adapter(name, config)
        model.set_adapter(name)


def has_unquantised_experts(noted: Mapping[str, Any]) -> bool:
    """Whether the weights with this note were trained in 4 bits, all but their experts."""
    return _is_from_first_release(noted) and noted["base_bits"] == 4


def warn_if_experts_differ(model: nn.Module, checkpoint: Path) -> None:
    if has_packed_experts(model) and has_unquantised_experts(note.read(checkpoint)):
        logger.warning(
            "fastgrpo: %s was trained on unquantised experts, and this model has them in 4 bits, "
            "which changes its outputs a little. To go on exactly as before, load the model from "
            "that folder.",
            checkpoint.name,
        )


def _is_from_first_release(noted: Mapping[str, Any]) -> bool:
    return bool(noted) and "quantised_experts" not in noted


def _saved_names(folder: Path) -> list[str]:
    if not (folder / _WEIGHTS).exists():
        return []
    with safe_open(folder / _WEIGHTS, "pt") as file:
        return list(file.keys())
