"""Saves and uploads models, with Unsloth's API.

No export changes the live model, and each checks what it wrote.
"""

import inspect
import logging
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from fastgrpo.export import adapter, gguf_file, merged
from fastgrpo.export.described import Description, form_of
from fastgrpo.export.destinations import check_folder
from fastgrpo.export.gguf_vocabulary import Unsupported
from fastgrpo.export.hub import Repository
from fastgrpo.patches import launch
from fastgrpo.policy.image_prompts import save_processor
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import DTYPES
from fastgrpo.policy.unsloth_keywords import FOR_SAVING, naming_unknown_keywords
from fastgrpo.runs import model_files
from fastgrpo.runs.card import CARD, Form
from fastgrpo.util.staging import staged

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Folder = str | os.PathLike[str]
MERGED_BITS = {"merged_16bit": 16, "merged_4bit": 4, "merged_4bit_forced": 4}


def _on_rank_zero(export: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """Runs the export on rank 0 only. Others don't wait, since a script may call it there alone."""

    @wraps(export)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        for name in FOR_SAVING:
            kwargs.pop(name, None)
        with naming_unknown_keywords(kwargs, inspect.signature(export).parameters, None):
            if launch.rank() != 0:
                return None
            return export(*args, **kwargs)

    return guarded


def save_lora(model: nn.Module, save_directory: Folder) -> None:
    """Write the adapter in PEFT's format, with the tokenizer."""
    save_pretrained_merged(model, save_directory, save_method="lora")


@_on_rank_zero
def save_pretrained_merged(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: PreTrainedTokenizerBase | None = None,
    save_method: str = "merged_16bit",
    *,
    max_shard_size: int | str = "2GB",
    dtype: torch.dtype | str | None = None,
    force: bool = False,
) -> None:
    """Write the model with its adapter merged in, in 16 bits or in 4.

    `save_method="lora"` writes the adapter alone. `dtype` is that of a merged model's unquantised
    weights. By default it is fp16 or bf16, or fp32 if those would round away what training
    changed. A form that would is refused, unless `force`.
    """
    form = _form_for(save_method)
    written_as = DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and written_as is None:
        raise ValueError(f"dtype={dtype!r} cannot be exported. Pass one of {', '.join(DTYPES)}.")
    policy = Policy.of(model)
    folder = Path(save_directory).expanduser()
    check_folder(folder, policy.model, is_adapter=form == "adapter")
    description = Description.of(policy, tokenizer)
    with staged(folder, replacing=model_files.stale_beside(form)) as stage:
        if form == "adapter":
            adapter.write(policy, model, stage)
        else:
            force = force or save_method == "merged_4bit_forced"
            bits = MERGED_BITS[save_method]
            merged.write(policy, stage, bits, max_shard_size, written_as, force=force)
            description.write_generation_config(stage)
        (tokenizer or policy.tokenizer).save_pretrained(stage)
        if not isinstance(tokenizer, ProcessorMixin):
            save_processor(policy.model, stage)
        description.run.save(stage, folder)
        description.write_card(stage, folder, form)


def _form_for(save_method: str) -> Form:
    if save_method == "lora":
        return "adapter"
    if save_method in MERGED_BITS:
        return "model"
    raise ValueError(
        f"save_method={save_method!r} is not known. Pass 'merged_16bit', 'merged_4bit' or 'lora'."
    )


@_on_rank_zero
def save_pretrained_gguf(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quantization_method: str | Sequence[str] | None = None,
    *,
    force: bool = False,
) -> list[Path]:
    """Write the merged model for llama.cpp, a file for each method. Returns their paths.

    The default is q8_0, or f16 or f32 if that would round away what training changed. A method
    that would is refused, unless `force`. The Modelfile, for Ollama, names the first file.
    """
    policy = Policy.of(model)
    folder = Path(save_directory).expanduser()
    description = Description.of(policy, tokenizer)
    methods = gguf_file.checked_methods(quantization_method)
    try:
        with staged(folder) as stage:
            names = gguf_file.write(
                policy, description.tokenizer, description.endings, stage, methods, force=force
            )
            description.write_modelfile(stage, folder, names[0])
            # A card that describes safetensors in the same folder stays.
            has_other_card = (folder / CARD).exists() and any(folder.glob("*.safetensors"))
            if not has_other_card:
                description.write_card(stage, folder, "gguf")
        return [folder / name for name in names]
    except Unsupported as reason:
        save_pretrained_merged(model, folder, tokenizer)
        logger.warning(
            "fastgrpo: wrote the merged model and no GGUF file, since %s. In a clone of "
            "llama.cpp, run:\n  python convert_hf_to_gguf.py %s --outtype %s",
            reason,
            shlex.quote(str(folder.resolve())),
            methods[0] if methods in (["q8_0"], ["f16"]) else "f32",
        )
        return []


@_on_rank_zero
def push_to_hub_merged(
    model: nn.Module,
    repo_id: str,
    tokenizer: PreTrainedTokenizerBase | None = None,
    save_method: str = "merged_16bit",
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    commit_message: str = "Upload the model",
    dtype: torch.dtype | str | None = None,
    force: bool = False,
) -> None:
    """`save_pretrained_merged`, to a repository on the Hub."""
    base = Policy.of(model).model
    form = _form_for(save_method)
    repository = Repository.open(repo_id, base, form, token=token, private=private)
    with _new_folder() as folder:
        save_pretrained_merged(model, folder, tokenizer, save_method, dtype=dtype, force=force)
        repository.upload(folder, commit_message)


@_on_rank_zero
def push_to_hub_gguf(
    model: nn.Module,
    repo_id: str,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quantization_method: str | Sequence[str] | None = None,
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    commit_message: str = "Upload the model",
    force: bool = False,
) -> None:
    """`save_pretrained_gguf`, to a repository on the Hub."""
    base = Policy.of(model).model
    repository = Repository.open(repo_id, base, "gguf", token=token, private=private)
    with _new_folder() as folder:
        if not save_pretrained_gguf(model, folder, tokenizer, quantization_method, force=force):
            raise ValueError(
                "fastgrpo cannot write this model as GGUF, so nothing was uploaded. "
                "Call save_pretrained_gguf for a folder that llama.cpp's converter takes."
            )
        repository.upload(folder, commit_message)


@_on_rank_zero
def push_to_hub(
    model: Any,
    repo_id: str,
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | None = None,
    use_temp_dir: bool | None = None,
    **saving: Any,
) -> Any:
    """transformers' method of this name. Other keywords go to `save_pretrained`."""
    policy = Policy.of(model)
    form = form_of(model)
    repository = Repository.open(
        repo_id, policy.model, form, token=token, private=private, revision=revision
    )
    with _new_folder() as folder:
        model.save_pretrained(folder, **saving)
        policy.tokenizer.save_pretrained(folder)
        save_processor(policy.model, folder)
        Description.of(policy).write_card(folder, folder, form, tags or ())
        return repository.upload(
            folder,
            commit_message or "Upload the model",
            commit_description=commit_description,
            create_pr=create_pr,
        )


METHODS: tuple[Callable[..., object], ...] = (
    save_lora,
    save_pretrained_merged,
    save_pretrained_gguf,
    push_to_hub,
    push_to_hub_merged,
    push_to_hub_gguf,
)


@contextmanager
def _new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fastgrpo-upload-") as folder:
        yield Path(folder)
