"""Opens adapters and checkpoints that were trained on another layout of the model than the one that is loaded now.

The first release loaded Qwen3.5 without its tower, so its adapters name `model.layers` where the whole model has
`model.language_model.layers`. Its default LoRA also covered towers, routers and some models' experts.
"""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note

logger = logging.getLogger(__name__)

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"


@contextmanager
def in_current_names(folder: Path, model: nn.Module) -> Iterator[Path]:
    """`folder` or, if its adapter is for the language model alone, a temporary copy that fits the whole model."""
    base = base_model(model)
    text = language_model(base)
    path = next(name for name, module in base.named_modules() if module is text)
    parts = "|".join(name for name, _ in text.named_children())
    old = re.compile(rf"^(base_model\.model\.)?model(?=\.({parts})(\.|$))")
    if path in ("", "model") or not any(map(old.match, _saved_names(folder))):
        yield folder
        return

    def renamed(name: str) -> str:
        return old.sub(rf"\g<1>{path}", name)

    with tempfile.TemporaryDirectory(prefix="fastgrpo-") as temporary:
        (copy := Path(temporary, folder.name)).mkdir()  # A checkpoint's name says its step.
        for source in folder.iterdir():
            target = copy / source.name
            if source.suffix == ".safetensors":
                save_file(
                    {renamed(name): x for name, x in load_file(source).items()},
                    target,
                    {"format": "pt"},
                )
            elif source.name == _CONFIG:
                config = json.loads(source.read_bytes())
                if isinstance(config["target_modules"], list):
                    config["target_modules"] = list(map(renamed, config["target_modules"]))
                target.write_text(json.dumps(config))
            else:
                target.symlink_to(source.resolve())
        yield copy


def widen_default_adapter(model: PeftModel, checkpoint: Path) -> None:
    """Gives the model the adapter that the default was when `checkpoint` was written, so that its run can go on."""
    noted, name = note.read(checkpoint), model.active_adapter
    if not noted or "quantised_experts" in noted:
        return
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if own.keys() < {key for key in _saved_names(checkpoint) if ".lora_" in key or key in own}:
        config, asked = PeftConfig.from_pretrained(str(checkpoint)), model.active_peft_config
        if (config.r, config.lora_alpha) == (asked.r, asked.lora_alpha):
            config.inference_mode = False
            model.delete_adapter(name)
            model.add_adapter(name, config)
            model.set_adapter(name)


def warn_if_experts_differ(model: nn.Module, checkpoint: Path) -> None:
    if has_packed_experts(model) and not note.has_4bit_experts(note.read(checkpoint)):
        logger.warning(
            "fastgrpo: %s was trained on unquantised experts, and this model has them in 4 bits, which changes its "
            "outputs a little. To go on exactly as before, load the model from that folder.",
            checkpoint.name,
        )


def _saved_names(folder: Path) -> list[str]:
    if not (folder / _WEIGHTS).exists():
        return []
    with safe_open(folder / _WEIGHTS, "pt") as file:
        return list(file.keys())
