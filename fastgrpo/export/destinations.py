"""Refuses a folder or a Hub repository where saving would lose or change another model."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedModel

_NUMBER = "[0-9]" * 5
# A new model replaces all of these, or an earlier one with other shards might load in its place.
WEIGHT_FILES = (
    "model.safetensors",
    f"model-{_NUMBER}-of-{_NUMBER}.safetensors",
    "model.safetensors.index.json",
)


def check_folder(folder: Path, base: PreTrainedModel, *, is_adapter: bool) -> None:
    _check_kind(repr(str(folder)), [path.name for path in folder.glob("*")], is_adapter=is_adapter)
    check_not_the_base(folder, base)


def check_not_the_base(folder: Path, base: PreTrainedModel) -> None:
    if base.name_or_path and folder.resolve() == Path(base.name_or_path).resolve():
        raise ValueError(
            f"{str(folder)!r} holds the base model, which would be lost. Choose another folder."
        )


def check_repository(
    name: str, files: Sequence[str], base: PreTrainedModel, *, is_adapter: bool
) -> None:
    _check_kind(f"The repository {name}", files, is_adapter=is_adapter)
    if name.casefold() == base.name_or_path.casefold() and not Path(base.name_or_path).exists():
        raise ValueError(
            f"The repository {name} holds the base model, which would be lost. Choose another name."
        )


def _check_kind(place: str, files: Sequence[str], *, is_adapter: bool) -> None:
    if is_adapter:
        other = "a model"
        patterns = [*WEIGHT_FILES, "pytorch_model*.bin"]
    else:
        other = "an adapter"
        patterns = ["adapter_config.json"]
    if any(fnmatch.filter(files, pattern) for pattern in patterns):
        raise ValueError(
            f"{place} already holds {other}. With both in one "
            "place, transformers would add the adapter to weights that may have it already. Save "
            "it somewhere else."
        )
