"""The names of the files that make up a saved model."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path

_NUMBER = "[0-9]" * 5
# A new model replaces all of these, or an earlier one with other shards might load in its place.
SHARDS = (
    "model.safetensors",
    f"model-{_NUMBER}-of-{_NUMBER}.safetensors",
    "model.safetensors.index.json",
)
WHOLE_WEIGHTS = (*SHARDS, "pytorch_model*.bin", "pytorch_model.bin.index.json")
WHOLE_MODEL = (*WHOLE_WEIGHTS, "config.json", "generation_config.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER = (*ADAPTER_WEIGHTS, "adapter_config.json")
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)

NOTE = "fastgrpo_adapter.json"
WARM_WEIGHTS = "fastgrpo_warm_start.safetensors"
STAMP = "fastgrpo_step.json"
TRAINED_PROMPTS = "fastgrpo_trained_prompts.txt"
# These describe the weights beside them, and go wherever those go.
WITH_THE_WEIGHTS = (NOTE, WARM_WEIGHTS, STAMP, TRAINED_PROMPTS, "training_args.bin")


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def any_matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    names = list(names)
    return any(fnmatch.filter(names, pattern) for pattern in patterns)


def weights_in(folder: Path) -> list[Path]:
    """The adapter or the model in `folder`, with the files that are only about it. May be empty."""
    if matching(folder, ADAPTER_WEIGHTS):
        return matching(folder, (*ADAPTER, *WITH_THE_WEIGHTS))
    if matching(folder, WHOLE_WEIGHTS):
        return matching(folder, (*WHOLE_MODEL, *WITH_THE_WEIGHTS))
    return []


def stale_beside(form: str) -> tuple[str, ...]:
    """What an earlier save may have left, that does not belong beside new weights of this form."""
    return (WARM_WEIGHTS,) if form == "adapter" else SHARDS
