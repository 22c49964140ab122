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
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from huggingface_hub import HfApi
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from fastgrpo.export import adapter, described, gguf_file, merged
from fastgrpo.export.destinations import WEIGHT_FILES, check_folder, check_repository
from fastgrpo.export.gguf_vocabulary import Unsupported
from fastgrpo.patches import launch
from fastgrpo.policy import warm_weights
from fastgrpo.policy.image_prompts import save_processor
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import DTYPES
from fastgrpo.policy.unsloth_keywords import FOR_SAVING, naming_unknown_keywords
from fastgrpo.runs.card import CARD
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
) -> None:
    """Write the model with its adapter merged in, in 16 bits or in 4.

    `save_method="lora"` writes the adapter alone. `dtype` is that of a merged model's unquantised
    weights. By default it is fp16 or bf16.
    """
    if save_method != "lora" and save_method not in MERGED_BITS:
        raise ValueError(
            f"save_method={save_method!r} is not known. Pass 'merged_16bit', 'merged_4bit' or "
            "'lora'."
        )
    written_as = DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and written_as is None:
        raise ValueError(f"dtype={dtype!r} cannot be exported. Pass one of {', '.join(DTYPES)}.")
    policy = Policy.of(model)
    folder = Path(save_directory).expanduser()
    is_adapter = save_method == "lora"
    check_folder(folder, policy.model, is_adapter=is_adapter)
    stale = [warm_weights.FILE] if is_adapter else WEIGHT_FILES
    with staged(folder, replacing=stale) as stage:
        if is_adapter:
            adapter.write(policy, model, stage)
        else:
            merged.write(policy, stage, MERGED_BITS[save_method], max_shard_size, written_as)
        (tokenizer or policy.tokenizer).save_pretrained(stage)
        if not isinstance(tokenizer, ProcessorMixin):
            save_processor(policy.model, stage)
        described.write_card(policy, stage, folder, "adapter" if is_adapter else "model")
        described.write_prompting(policy, stage, folder)


@_on_rank_zero
def save_pretrained_gguf(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quantization_method: str | Sequence[str] = "q8_0",
) -> list[Path]:
    """Write the merged model for llama.cpp, a file for each method. Returns their paths.

    The Modelfile beside them, for Ollama, names the first.
    """
    policy = Policy.of(model)
    folder = Path(save_directory).expanduser()
    if isinstance(tokenizer, ProcessorMixin):
        tokenizer = tokenizer.tokenizer
    exported = replace(policy, tokenizer=tokenizer or policy.tokenizer)
    methods = gguf_file.checked_methods(quantization_method)
    try:
        with staged(folder) as stage:
            names = gguf_file.write(policy, exported.tokenizer, stage, methods)
            described.write_modelfile(exported, stage, folder, names[0])
            # A card that describes safetensors in the same folder stays.
            has_other_card = (folder / CARD).exists() and any(folder.glob("*.safetensors"))
            if not has_other_card:
                described.write_card(policy, stage, folder, "gguf")
        return [folder / name for name in names]
    except Unsupported as reason:
        save_pretrained_merged(model, folder, tokenizer)
        logger.warning(
            "fastgrpo: wrote the merged model and no GGUF file, since %s. In a clone of "
            "llama.cpp, run:\n  python convert_hf_to_gguf.py %s --outtype %s",
            reason,
            shlex.quote(str(folder.resolve())),
            "q8_0" if methods == ["q8_0"] else "f16",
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
) -> None:
    """`save_pretrained_merged`, to a repository on the Hub."""
    policy = Policy.of(model)
    with _uploaded(policy, repo_id, token, private, commit_message, save_method) as folder:
        save_pretrained_merged(model, folder, tokenizer, save_method, dtype=dtype)


@_on_rank_zero
def push_to_hub_gguf(
    model: nn.Module,
    repo_id: str,
    tokenizer: PreTrainedTokenizerBase | None = None,
    quantization_method: str | Sequence[str] = "q8_0",
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    commit_message: str = "Upload the model",
) -> None:
    """`save_pretrained_gguf`, to a repository on the Hub."""
    with _uploaded(Policy.of(model), repo_id, token, private, commit_message) as folder:
        if not save_pretrained_gguf(model, folder, tokenizer, quantization_method):
            raise ValueError(
                "fastgrpo cannot write this model as GGUF, so nothing was uploaded. "
                "Call save_pretrained_gguf for a folder that llama.cpp's converter takes."
            )


METHODS: tuple[Callable[..., object], ...] = (
    save_lora,
    save_pretrained_merged,
    save_pretrained_gguf,
    push_to_hub_merged,
    push_to_hub_gguf,
)


@contextmanager
def _uploaded(
    policy: Policy,
    repo_id: str,
    token: str | bool | None,
    private: bool | None,
    message: str,
    save_method: str | None = None,
) -> Iterator[Path]:
    """Yields a folder that is then uploaded. `save_method` is None for GGUF files."""
    if token == "":
        token = None
    api = HfApi(token=token)
    # This comes first, so that a bad token fails before the work.
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    existing = api.list_repo_files(repo_id)
    if save_method:  # GGUF files conflict with nothing.
        check_repository(repo_id, existing, policy.model, is_adapter=save_method == "lora")
    with tempfile.TemporaryDirectory(prefix="fastgrpo-upload-") as folder:
        yield Path(folder)
        if CARD in existing:  # It may have been edited there.
            Path(folder, CARD).unlink(missing_ok=True)
        stale = list(WEIGHT_FILES) if save_method in MERGED_BITS else None
        api.upload_folder(
            repo_id=repo_id, folder_path=folder, commit_message=message, delete_patterns=stale
        )
