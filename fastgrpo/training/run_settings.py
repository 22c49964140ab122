"""The settings that a checkpoint was trained with, as plain JSON, and what may change when a run resumes from it."""

import functools
import inspect
import json
import logging
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from torch import nn
from transformers import TrainingArguments

from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of
from fastgrpo.rewards.wrappers import Wrapper
from fastgrpo.util.text import printable, without_tokens

logger = logging.getLogger(__name__)

_FILE = "fastgrpo_settings.json"
_NOT_COMPARED = (
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "logging_dir",
    "run_name",
    "local_rank",
)
_ADAPTER_SCALING = ("r", "lora_alpha", "use_rslora", "alpha_pattern")
_SAMPLED_ROWS = 64
_SAMPLED_TENSORS = 8
_SAMPLED_WEIGHTS = 16  # of each tensor


@dataclass(frozen=True)
class RunSettings:
    model: nn.Module
    values: dict[str, Any]
    policy: Policy | None = None  # the trainer's own, if the model is one of ours

    @classmethod
    def of(
        cls,
        model: nn.Module,
        args: TrainingArguments,
        rewards: Mapping[str, object],
        dataset: Any,
        tools: Mapping[str, object] | None = None,
        policy: Policy | None = None,
    ) -> "RunSettings":
        values = {
            "config": {
                name: value for name, value in args.to_dict().items() if name not in _NOT_COMPARED
            },
            "base_model": base_model(model).name_or_path,
            "base_weights": _some_frozen_weights(model),
            "rewards": {
                name: _checksum(_definition(function)) for name, function in rewards.items()
            },
            "tools": {name: _checksum(_definition(tool)) for name, tool in (tools or {}).items()},
            "data": _fingerprint(dataset),
        }
        return cls(model, json.loads(without_tokens(_as_json(values))), policy)

    def save(self, folder: Path) -> None:
        precision = {"dtype": str(self.policy.dtype)} if self.policy else {}
        (folder / _FILE).write_text(json.dumps(self.values | precision, indent=2))

    def keep_precision_of(self, checkpoint: Path) -> None:
        """A run that did not begin in bf16 goes on in fp32, even on a CPU where a new run would take bf16."""
        stored = (
            json.loads((checkpoint / _FILE).read_bytes()) if (checkpoint / _FILE).exists() else {}
        )
        if self.policy and stored.get("dtype") != str(torch.bfloat16):
            self.policy.go_back_to_fp32()

    def check_against(self, checkpoint: Path, *, is_finished: bool) -> None:
        """Lists what has changed since `checkpoint`, and raises if the run cannot go on with those changes."""
        # Format 1 and other trainers stored no settings, but the adapter's own files are compared all the same.
        stored = (
            json.loads((checkpoint / _FILE).read_bytes())
            if (checkpoint / _FILE).exists()
            else self.values
        )
        if conflicts := list(self._conflicts(checkpoint, stored)):
            raise ValueError(
                printable(
                    f"{checkpoint} was trained with another adapter or model than this one: {'; '.join(conflicts)}. "
                    "Set the run up as it was then, or start a new run in another output_dir."
                )
            )
        new_task = list(self._task_changes(stored))
        if is_finished and new_task:
            raise ValueError(
                printable(
                    f"The run in {checkpoint} has taken all its steps, so nothing would be trained with these changes: "
                    f"{'; '.join(new_task)}. Raise max_steps or num_train_epochs to go on from it, "
                    "or start a new run in another output_dir."
                )
            )
        names = [
            {"the base model's name": each["base_model"]} | each["config"]
            for each in (stored, self.values)
        ]
        if changes := [*new_task, *_differences(*names)]:
            logger.warning(
                "fastgrpo: since %s, this has changed:\n  %s",
                checkpoint,
                printable("\n  ".join(changes)),
            )
        if is_finished:
            logger.warning(
                "fastgrpo: %s has taken all its steps, so its weights are loaded and not trained.",
                checkpoint,
            )

    def _conflicts(self, checkpoint: Path, stored: Mapping[str, Any]) -> Iterator[str]:
        yield from _differences({"optim": stored["config"]["optim"]}, self.values["config"])
        is_adapter = isinstance(self.model, PeftModel)
        if is_adapter != (checkpoint / "adapter_config.json").exists():
            yield f"it holds {'a whole model' if is_adapter else 'an adapter'}"
        elif is_adapter:
            yield from _adapter_conflicts(self.model, checkpoint)
            if not _are_same_weights(stored["base_weights"], self.values["base_weights"]):
                yield f"its base model, {stored['base_model']!r}, had other weights than {self.values['base_model']!r}"
        elif (path := checkpoint / "config.json").exists():
            kind = json.loads(path.read_bytes()).get("model_type")
            if kind != base_model(self.model).config.model_type:
                yield f"it holds a model of the type {kind!r}, which FastModel.from_pretrained opens from that folder"

    def _task_changes(self, stored: Mapping[str, Any]) -> Iterator[str]:
        before, now = stored["rewards"], self.values["rewards"]
        if list(before) != list(now):
            yield f"the reward functions were {list(before)}, and are {list(now)}"
        yield from (
            f"the reward function {name!r} was edited"
            for name in now
            if before.get(name, now[name]) != now[name]
        )
        if (tools := stored.get("tools", {})) != self.values["tools"]:
            yield f"the tools or the environment are different ({list(tools)} then, {list(self.values['tools'])} now)"
        if (rows := stored["data"]) != self.values["data"]:
            yield f"the training data is different ({rows['rows']} rows then, {self.values['data']['rows']} now)"


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A name that only one side has comes from another release of a library, and is no change."""
    return [
        f"{name} was {old!r}, and is {now[name]!r}"
        for name, old in before.items()
        if now.get(name, old) != old
    ]


def _adapter_conflicts(model: PeftModel, checkpoint: Path) -> Iterator[str]:
    before, now = (
        json.loads((checkpoint / "adapter_config.json").read_bytes()),
        vars(model.active_peft_config),
    )
    yield from _differences(
        {name: before[name] for name in _ADAPTER_SCALING if name in before}, now
    )
    if (bits := note.read(checkpoint).get("base_bits", bits_of(model))) != bits_of(model):
        yield f"its base model was loaded with {f'load_in_{bits}bit=True' if bits else 'load_in_4bit=False'}"
    if (path := checkpoint / "adapter_model.safetensors").exists():
        own = get_peft_model_state_dict(
            model, adapter_name=model.active_adapter, save_embedding_layers=False
        )
        with safe_open(path, "pt") as file:
            saved = set(file.keys())
        if odd := sorted(
            (own.keys() - saved) | {name for name in saved - own.keys() if ".lora_" in name}
        ):
            yield f"only one of the two has {odd[0]}, so compare their target_modules"


def _some_frozen_weights(model: nn.Module) -> dict[str, list[float]]:
    """They tell base models apart, wherever their files are. Quantised and adapted layers are left out."""
    frozen = [
        (name, weight)
        for name, weight in base_model(model).named_parameters()
        if not weight.requires_grad
        and weight.is_floating_point()
        and not ("lora_" in name or "base_layer" in name)
    ]
    return {
        # Rows at the end of a matrix may be random, if tokens were added to the vocabulary.
        name: weight.flatten()[:: max(weight.numel() // (2 * _SAMPLED_WEIGHTS), 1)][
            :_SAMPLED_WEIGHTS
        ].tolist()
        for name, weight in frozen[:: max(len(frozen) // _SAMPLED_TENSORS, 1)]
    }


def _are_same_weights(before: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> bool:
    """Up to bf16's rounding, since a run may resume on another GPU."""
    pairs = (
        (torch.tensor(before[name]), torch.tensor(now[name])) for name in before.keys() & now.keys()
    )
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=2**-7, atol=1e-6) for a, b in pairs)


def _definition(function: Any) -> object:
    """A function's source, with the arguments that `partial` has given it."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return [_definition(function.func), function.args, function.keywords]
    if isinstance(function, Wrapper):
        return _definition(function.func)
    if isinstance(
        task := getattr(function, "task_definition", None), str
    ):  # such as a judge's rubric
        return task
    function = (
        function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    )
    if function.__module__ is not None and function.__module__.startswith("fastgrpo."):
        return None  # Upgrading fastgrpo is no change of the task.
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return None


def _fingerprint(dataset: Any) -> dict[str, int | None]:
    """No row of a stream is looked at, since reading it may use it up."""
    size = number_of_rows(dataset)
    rows = [dataset[index] for index in range(0, size or 0, max((size or 0) // _SAMPLED_ROWS, 1))]
    return {"rows": size, "checksum": _checksum(rows)}


def _checksum(value: object) -> int:
    return zlib.crc32(_as_json(value).encode())


def _as_json(value: object) -> str:
    """Other objects count only by their type, since a `repr` may hold an address that changes with every run."""
    return json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)
