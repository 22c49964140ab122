"""The methods that a loaded model gains: `fast_generate`, `save_lora` and `load_lora`."""

import enum
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from peft import PeftModel
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.model.runtime import Runtime
from fastgrpo.model.tokens import encode_text
from fastgrpo.patches.adapters import adapters_disabled, saved_adapter
from fastgrpo.rollout.outputs import RequestOutput, request_output
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.types import TokenIds

PromptInput = str | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class LoRARequest:
    lora_path: str


class _Adapter(enum.Enum):
    CURRENT = enum.auto()


def attach_methods(model: nn.Module) -> None:
    """Partials, unlike bound closures, follow the model through `copy.deepcopy` and pickling."""
    for method in (fast_generate, save_lora, load_lora):
        vars(model)[method.__name__] = partial(method, model)


def fast_generate(
    model: nn.Module,
    prompts: PromptInput | Sequence[PromptInput],
    sampling_params: SamplingParams | None = None,
    *,
    lora_request: LoRARequest | _Adapter | None = _Adapter.CURRENT,
) -> list[RequestOutput]:
    """Complete each prompt, which is a string or `{"prompt_token_ids": [...]}`.

    The model runs as it is now. `lora_request=None` runs the base model, and `model.load_lora(folder)` a saved adapter.
    """
    runtime = Runtime.of(model)
    params = SamplingParams() if sampling_params is None else sampling_params
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params is a {type(params).__name__}. Pass one fastgrpo.SamplingParams.")
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    token_ids = [_token_ids(prompt, runtime.tokenizer) for prompt in prompts]
    with _adapter(model, lora_request):
        groups = runtime.generate(token_ids, params)
    return [
        request_output(number, prompt if isinstance(prompt, str) else None, group)
        for number, (prompt, group) in enumerate(zip(prompts, groups, strict=True))
    ]


def save_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapter, in PEFT's format."""
    if not isinstance(model, PeftModel):
        raise ValueError("This model has no adapter to save. Call save_lora on what FastModel.get_peft_model returned.")
    model.save_pretrained(os.fspath(folder))


def load_lora(model: nn.Module, folder: str | os.PathLike[str]) -> LoRARequest:
    """A request that makes `fast_generate` use the adapter saved in `folder`. The model's own adapter is untouched."""
    if not (Path(folder) / "adapter_config.json").is_file():
        raise FileNotFoundError(
            f"{os.fspath(folder)!r} has no adapter_config.json. "
            "Give a trainer's output_dir, or a folder from save_lora."
        )
    return LoRARequest(str(Path(folder).resolve()))


def _adapter(model: nn.Module, request: object) -> AbstractContextManager[None]:
    if request is _Adapter.CURRENT:
        return nullcontext()
    if request is None:
        return adapters_disabled(model)
    if isinstance(request, LoRARequest):
        return saved_adapter(model, request.lora_path)
    raise TypeError(
        f"lora_request is a {type(request).__name__}. Pass model.load_lora(folder), or None for the base model."
    )


def _token_ids(prompt: object, tokenizer: PreTrainedTokenizerBase) -> TokenIds:
    if isinstance(prompt, str):
        return encode_text(prompt, tokenizer)
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return tuple(map(int, prompt["prompt_token_ids"]))
    raise TypeError(
        f"A prompt must be a string or {{'prompt_token_ids': [...]}}, got a {type(prompt).__name__}. "
        "For chat messages, pass tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)."
    )
