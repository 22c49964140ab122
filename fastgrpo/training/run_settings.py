"""The settings that a checkpoint was trained with, and what may change when a run resumes."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from torch import nn
from transformers import TrainingArguments

from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import note
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of
from fastgrpo.runs.checkpoints import TRAINER_STATE
from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait
from fastgrpo.training import fingerprints
from fastgrpo.training.config import GRPOConfig
from fastgrpo.util.text import printable, without_tokens

logger = logging.getLogger(__name__)

_FILE = "fastgrpo_settings.json"
_CHOSEN = "chosen by the run"
_ADAPTER_SCALING = ("r", "lora_alpha", "use_rslora", "alpha_pattern")  # in PEFT's config


@dataclass(frozen=True)
class RunSettings:
    model: nn.Module
    dataset: Any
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
        teacher: str | None = None,
    ) -> "RunSettings":
        ignored = names_with(Trait.NOT_COMPARED)
        config = {name: value for name, value in args.to_dict().items() if name not in ignored}
        if getattr(args, "chooses_learning_rate", False):
            config["learning_rate"] = _CHOSEN
        values = {
            "config": config,
            "base_model": base_model(model).name_or_path,
            "teacher": teacher,
            "base_weights": fingerprints.of_weights(model),
            "rewards": fingerprints.of_functions(rewards),
            "reward_surroundings": fingerprints.of_surroundings(rewards),
            "tools": fingerprints.of_functions(tools or {}),
            "data": fingerprints.of_data(dataset),
        }
        as_stored = without_tokens(fingerprints.as_json(values))
        return cls(model, dataset, json.loads(as_stored), policy)

    def save(self, folder: Path) -> None:
        values = dict(self.values)
        if self.policy:
            values["dtype"] = str(self.policy.dtype)
        (folder / _FILE).write_text(json.dumps(values, indent=2))

    def keep_precision_of(self, checkpoint: Path) -> None:
        """A run that did not begin in bf16 goes on in fp32, even where a new run takes bf16."""
        if self.policy and _stored(checkpoint).get("dtype") != str(torch.bfloat16):
            self.policy.go_back_to_fp32()

    def has_the_task_of(self, checkpoint: Path) -> bool:
        """Whether a reward, or a held-out score, would mean what it meant in `checkpoint`."""
        stored = _stored(checkpoint) or self.values
        config = stored["config"]
        scoring = {name: config[name] for name in names_with(Trait.EVAL) if name in config}
        return not (any(self._task_changes(stored)) or _differences(scoring, self.values["config"]))

    def check_fits(self, checkpoint: Path) -> None:
        """Raises unless the checkpoint is of this model and adapter."""
        # Format 1 and other trainers stored no settings. The adapter's files are still compared.
        conflicts = "; ".join(self._conflicts(checkpoint, _stored(checkpoint) or self.values))
        if conflicts:
            message = (
                f"{checkpoint} was trained with another adapter or model than this one: "
                f"{conflicts}. Set the run up as it was then, or start a new run in another "
                "output_dir."
            )
            raise ValueError(printable(message))

    def check_against(self, checkpoint: Path, *, is_finished: bool) -> None:
        """Lists what has changed since `checkpoint`, and raises if the run cannot go on."""
        self.check_fits(checkpoint)
        stored = _stored(checkpoint) or self.values
        new_task = list(self._task_changes(stored))
        if is_finished and new_task:
            message = (
                f"The run in {checkpoint} has taken all its steps, so nothing would be trained "
                f"with these changes: {'; '.join(new_task)}. Raise max_steps or num_train_epochs "
                "to go on from it, or start a new run in another output_dir."
            )
            raise ValueError(printable(message))

        changes = new_task + _differences(_by_name(stored), _by_name(self.values))
        if changes:
            listed = printable("\n  ".join(changes))
            logger.warning("fastgrpo: since %s, this has changed:\n  %s", checkpoint, listed)
        if is_finished:
            logger.warning(
                "fastgrpo: %s has taken all its steps, so its weights are loaded and not trained.",
                checkpoint,
            )

    def _conflicts(self, checkpoint: Path, stored: Mapping[str, Any]) -> Iterator[str]:
        yield from _differences({"optim": stored["config"]["optim"]}, self.values["config"])
        is_adapter = isinstance(self.model, PeftModel)
        holds_adapter = (checkpoint / "adapter_config.json").exists()
        if is_adapter != holds_adapter:
            yield "it holds an adapter" if holds_adapter else "it holds a whole model"
        elif is_adapter:
            yield from _adapter_conflicts(self.model, checkpoint)
            yield from self._base_conflicts(stored)
        else:
            yield from _model_conflicts(self.model, checkpoint)

    def _base_conflicts(self, stored: Mapping[str, Any]) -> Iterator[str]:
        if not fingerprints.are_same_weights(stored["base_weights"], self.values["base_weights"]):
            yield (
                f"its base model, {stored['base_model']!r}, had other weights than "
                f"{self.values['base_model']!r}"
            )

    def _task_changes(self, stored: Mapping[str, Any]) -> Iterator[str]:
        now = self.values
        old_rewards = stored["rewards"]
        if list(old_rewards) != list(now["rewards"]):
            yield f"the reward functions were {list(old_rewards)}, and are {list(now['rewards'])}"
        old_surroundings = stored.get("reward_surroundings", {})
        for name, checksum in now["rewards"].items():
            surroundings = now["reward_surroundings"][name]
            if old_rewards.get(name, checksum) != checksum:
                yield f"the reward function {name!r} was edited"
            elif old_surroundings.get(name, surroundings) != surroundings:
                yield f"a number or a helper that the reward function {name!r} uses was edited"

        old_tools = stored.get("tools", {})
        if old_tools != now["tools"]:
            yield (
                f"the tools or the environment are different ({list(old_tools)} then, "
                f"{list(now['tools'])} now)"
            )
        data = now["data"]
        if "all_rows" not in stored["data"]:
            data = fingerprints.of_sampled_data(self.dataset)
        if stored["data"] != data:
            yield (
                f"the training data is different ({stored['data']['rows']} rows then, "
                f"{now['data']['rows']} now)"
            )


def keep_learning_rate(args: GRPOConfig, checkpoint: Path) -> None:
    """Without a rate of the user's or another recipe, a run goes on at the rate that it had."""
    stored = _stored(checkpoint).get("config", {})
    if args.has_own_learning_rate or _has_another_recipe(args, stored):
        return
    rate = stored.get("learning_rate")
    scheduler = checkpoint / "scheduler.pt"
    if rate is None and scheduler.exists():  # Format 1 and other trainers stored no settings.
        rate = torch.load(scheduler, weights_only=True).get("base_lrs", [None])[0]
    if rate not in (None, _CHOSEN):
        args.fix_default_learning_rate(rate)


def batch_size_to_keep(args: GRPOConfig, checkpoint: Path) -> int | None:
    """Another size would change the number of steps in an epoch, and so the run's end."""
    stored = _stored(checkpoint).get("config", {})
    if not args.is_left_alone("per_device_train_batch_size") or _has_another_recipe(args, stored):
        return None
    if stored.get("num_generations", args.num_generations) != args.num_generations:
        return None
    return json.loads((checkpoint / TRAINER_STATE).read_bytes()).get("train_batch_size")


def _has_another_recipe(args: GRPOConfig, stored: Mapping[str, Any]) -> bool:
    return not args.is_left_alone("recipe") and stored.get("recipe", args.recipe) != args.recipe


def _stored(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / _FILE
    if not path.exists():
        return {}
    return json.loads(path.read_bytes())


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    names = {"the base model's name": values["base_model"], "the teacher": values.get("teacher")}
    return names | values["config"]


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A name that only one side has comes from another release of a library, and is no change."""
    return [
        f"{name} was {old!r}, and is {now[name]!r}"
        for name, old in before.items()
        if now.get(name, old) != old
    ]


def _model_conflicts(model: nn.Module, checkpoint: Path) -> Iterator[str]:
    path = checkpoint / "config.json"
    if not path.exists():
        return
    kind = json.loads(path.read_bytes()).get("model_type")
    if kind != base_model(model).config.model_type:
        yield (
            f"it holds a model of the type {kind!r}, which FastModel.from_pretrained opens from "
            "that folder"
        )


def _adapter_conflicts(model: PeftModel, checkpoint: Path) -> Iterator[str]:
    config = json.loads((checkpoint / "adapter_config.json").read_bytes())
    scaling = {name: config[name] for name in _ADAPTER_SCALING if name in config}
    yield from _differences(scaling, vars(model.active_peft_config))

    bits = note.read(checkpoint).get("base_bits", bits_of(model))
    if bits != bits_of(model):
        keyword = f"load_in_{bits}bit=True" if bits else "load_in_4bit=False"
        yield f"its base model was loaded with {keyword}"

    unmatched = _unmatched_tensors(model, checkpoint / "adapter_model.safetensors")
    if unmatched:
        yield f"only one of the two has {min(unmatched)}, so compare their target_modules"


def _unmatched_tensors(model: PeftModel, path: Path) -> set[str]:
    """The names of the adapter's tensors that only the model has, or only the file."""
    if not path.exists():
        return set()
    own = get_peft_model_state_dict(
        model, adapter_name=model.active_adapter, save_embedding_layers=False
    )
    with safe_open(path, "pt") as file:
        saved = set(file.keys())
    only_saved = {name for name in saved - own.keys() if ".lora_" in name}
    return (own.keys() - saved) | only_saved
