"""Refuses a folder or a Hub repository where saving would lose or change another model."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedModel

from fastgrpo.runs import model_files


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
        patterns = list(model_files.WHOLE_WEIGHTS)
    else:
        other = "an adapter"
        patterns = ["adapter_config.json"]
    if model_files.any_matches(files, patterns):
        raise ValueError(
            f"{place} already holds {other}. With both in one "
            "place, transformers would add the adapter to weights that may have it already. Save "
            "it somewhere else."
        )
