"""The methods that fastgrpo adds to a loaded model, or replaces on it."""

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastgrpo.model import engines, export
from fastgrpo.model.memory import Checkpointing
from fastgrpo.model.runtime import Runtime
from fastgrpo.model.tokens import encode
from fastgrpo.patches.adapters import adapters_disabled, saved_adapter
from fastgrpo.patches.checkpointing import enable_input_require_grads
from fastgrpo.patches.wrappers import base_model
from fastgrpo.rollout.outputs import RequestOutput, request_output
from fastgrpo.rollout.params import SamplingParams, as_sampling_params
from fastgrpo.rollout.types import TokenIds

PromptInput = str | Mapping[str, Sequence[int]]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class LoRARequest:
    lora_path: str


class _Adapter(enum.Enum):
    CURRENT = enum.auto()


def attach_methods(model: nn.Module) -> None:
    """Partials, unlike bound closures, follow the model through `copy.deepcopy` and pickling."""
    methods: tuple[Callable[..., Any], ...] = (fast_generate, load_lora, for_inference, for_training, *export.METHODS)
    for method in methods:
        vars(model)[method.__name__] = partial(method, model)
    replacements: tuple[Callable[..., Any], ...] = (generate, enable_input_require_grads)
    base = base_model(model)  # PEFT hands these on to it.
    vars(base).update({method.__name__: partial(method, base) for method in replacements})


def fast_generate(
    model: nn.Module,
    prompts: PromptInput | Sequence[PromptInput],
    sampling_params: object = None,
    *,
    lora_request: LoRARequest | _Adapter | None = _Adapter.CURRENT,
    use_tqdm: bool = False,
) -> list[RequestOutput]:
    """Complete each prompt, which is a string or `{"prompt_token_ids": [...]}`.

    The model runs as it is now. `lora_request=None` runs the base model, and `model.load_lora(folder)` a saved adapter.
    `sampling_params` is our `SamplingParams` or vLLM's. There is no progress bar, whatever `use_tqdm` says.
    """
    with _adapter(model, lora_request):
        return complete(Runtime.of(model), prompts, sampling_params)


def complete(runtime: Runtime, prompts: PromptInput | Sequence[PromptInput], params: object) -> list[RequestOutput]:
    params = SamplingParams() if params is None else as_sampling_params(params)
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    ids = [_token_ids(prompt, runtime.tokenizer) for prompt in prompts]
    return [
        request_output(number, prompt if isinstance(prompt, str) else None, ids[number], group)
        for number, (prompt, group) in enumerate(zip(prompts, engines.generate(runtime, ids, params), strict=True))
    ]


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, run in eval mode and under autocast. `temperature=0` means greedy search."""
    if kwargs.get("temperature") == 0:
        kwargs |= {"do_sample": False, "temperature": None, "top_p": None, "top_k": None}
    runtime = Runtime.of(model)
    with runtime.evaluating(), runtime.autocast(keep_casts=True):
        return type(model).generate(model, *args, **kwargs)


def for_inference(model: Model) -> Model:
    """Turn dropout off, and make the tokenizer pad on the left, as `generate` needs."""
    Runtime.of(model).tokenizer.padding_side = "left"
    return model.eval()


def for_training(model: Model, use_gradient_checkpointing: object = None) -> Model:
    """Undo `for_inference`."""
    runtime = Runtime.of(model)
    runtime.tokenizer.padding_side = "right"
    if use_gradient_checkpointing is not None:
        runtime.checkpointing = checkpointing_setting(use_gradient_checkpointing)
    return model.train()


def checkpointing_setting(setting: object) -> Checkpointing:
    if setting not in ("auto", "offload", "unsloth", True, False):
        raise ValueError(
            f"use_gradient_checkpointing={setting!r} is not known. Pass 'auto', 'offload', 'unsloth', True or False."
        )
    return None if setting == "auto" else "offload" if isinstance(setting, str) else bool(setting)


def load_lora(model: nn.Module, folder: str | os.PathLike[str]) -> LoRARequest:
    """A request that makes `fast_generate` use the adapter saved in `folder`. The model's own adapter is untouched."""
    for name in ("adapter_config.json", "adapter_model.safetensors"):  # PEFT would take a pickle for the second.
        if not (Path(folder) / name).is_file():
            raise FileNotFoundError(
                f"{os.fspath(folder)!r} has no {name}. Give a trainer's output_dir, or a folder from save_lora."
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
        return encode(prompt, tokenizer, {})
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return tuple(map(int, prompt["prompt_token_ids"]))
    raise TypeError(
        f"A prompt must be a string or {{'prompt_token_ids': [...]}}, got a {type(prompt).__name__}. "
        "For chat messages, pass tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)."
    )
