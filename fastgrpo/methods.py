"""The methods that fastgrpo adds to a loaded model, or replaces on it."""

import enum
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from peft import PeftConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel

from fastgrpo import export
from fastgrpo.engine.outputs import RequestOutput, request_output
from fastgrpo.engine.params import SamplingParams, as_sampling_params
from fastgrpo.engine.types import TokenIds
from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.patches.adapters import adapters_disabled, saved_adapter
from fastgrpo.patches.checkpointing import enable_input_require_grads
from fastgrpo.patches.residual import config_for_other_programs, has_fp32_residual
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import adapters, engines, image_prompts, note, warm_weights
from fastgrpo.policy.memory import Checkpointing
from fastgrpo.policy.migration import in_current_names
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.tokens import encode

PromptInput = str | Mapping[str, Any]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class LoRARequest:
    lora_path: str


class _Adapter(enum.Enum):
    CURRENT = enum.auto()


def attach_methods(model: nn.Module) -> None:
    """Partials, unlike bound closures, follow the model through `copy.deepcopy` and pickling."""
    methods: tuple[Callable[..., Any], ...] = (
        fast_generate,
        load_lora,
        for_inference,
        for_training,
        *export.METHODS,
    )
    methods += (save_pretrained, merge_and_unload) if isinstance(model, PeftModel) else ()
    for method in methods:
        vars(model)[method.__name__] = partial(method, model)
    replacements: tuple[Callable[..., Any], ...] = (
        generate,
        enable_input_require_grads,
        save_pretrained,
    )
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

    A prompt with images is written as for vLLM: `{"prompt": text, "multi_modal_data": {"image": image}}`.
    The model runs as it is now. `lora_request=None` runs the base model, and `model.load_lora(folder)` a saved adapter.
    `sampling_params` is our `SamplingParams` or vLLM's. There is no progress bar, whatever `use_tqdm` says.
    """
    with using_adapter(model, lora_request):
        return complete(Policy.of(model), prompts, sampling_params)


def complete(
    policy: Policy, prompts: PromptInput | Sequence[PromptInput], params: object
) -> list[RequestOutput]:
    params = SamplingParams() if params is None else as_sampling_params(params)
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    ids = [_token_ids(prompt, policy) for prompt in prompts]
    return [
        request_output(number, prompt if isinstance(prompt, str) else None, ids[number], group)
        for number, (prompt, group) in enumerate(
            zip(prompts, engines.generate(policy, ids, params), strict=True)
        )
    ]


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, run in eval mode and under autocast. `temperature=0` means greedy search."""
    if kwargs.get("temperature") == 0:
        kwargs |= {"do_sample": False, "temperature": None, "top_p": None, "top_k": None}
    policy = Policy.of(model)
    with policy.evaluating(), policy.autocast(keep_casts=True):
        return type(model).generate(model, *args, **kwargs)


def save_pretrained(
    model: Any, /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """transformers' or PEFT's own, with what `FastModel.from_pretrained` needs to open the same model again."""
    policy = Policy.of(model)
    if not isinstance(model, PeftModel) and has_packed_experts(
        model
    ):  # transformers has no format for those.
        export.save_pretrained_merged(model, save_directory, save_method="merged_4bit")
        return
    size = getattr(policy.model.config.get_text_config(), "vocab_size", None)
    if isinstance(model, PeftModel) and policy.base_vocabulary not in (None, size):
        kwargs.setdefault(
            "save_embedding_layers", True
        )  # PEFT notices added tokens only if it can reach the Hub.
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        note.write(model, Path(save_directory))
        if isinstance(model, PeftModel):
            warm_weights.save(model, Path(save_directory))
        elif has_fp32_residual(model):
            config_for_other_programs(model).save_pretrained(save_directory)


def merge_and_unload(model: PeftModel, /, *args: Any, **kwargs: Any) -> PreTrainedModel:
    merged = model.base_model.merge_and_unload(*args, **kwargs)
    vars(merged).pop("peft_config", None)  # Older PEFT leaves it behind.
    policy = Policy.of(merged)
    policy.has_merged_adapter, policy.warm_weights = True, {}
    return merged


def for_inference(model: Model) -> Model:
    """Turn dropout off, and make the tokenizer pad on the left, as `generate` needs."""
    Policy.of(model).tokenizer.padding_side = "left"
    return model.eval()


def for_training(model: Model, use_gradient_checkpointing: object = None) -> Model:
    """Undo `for_inference`."""
    policy = Policy.of(model)
    policy.tokenizer.padding_side = "right"
    if use_gradient_checkpointing is not None:
        policy.checkpointing = checkpointing_setting(use_gradient_checkpointing)
    return model.train()


def checkpointing_setting(setting: object) -> Checkpointing:
    if setting not in ("auto", "offload", "unsloth", True, False):
        raise ValueError(
            f"use_gradient_checkpointing={setting!r} is not known. Pass 'auto', 'offload', 'unsloth', True or False."
        )
    return None if setting == "auto" else "offload" if isinstance(setting, str) else bool(setting)


def load_lora(model: nn.Module, folder: str | os.PathLike[str]) -> LoRARequest:
    """A request that makes `fast_generate` use the adapter saved in `folder`. The model's own adapter is untouched."""
    for name in (
        "adapter_config.json",
        "adapter_model.safetensors",
    ):  # PEFT would take a pickle for the second.
        if not (Path(folder) / name).is_file():
            raise FileNotFoundError(
                f"{os.fspath(folder)!r} has no {name}. Give a trainer's output_dir, or a folder from save_lora."
            )
    return LoRARequest(str(Path(folder).resolve()))


def using_adapter(model: nn.Module, request: object) -> AbstractContextManager[None]:
    if request is _Adapter.CURRENT:
        return nullcontext()
    if request is None:
        adapters.warn_if_base_is_changed(model)
        return adapters_disabled(model)
    if isinstance(request, LoRARequest):
        config = PeftConfig.from_pretrained(request.lora_path)
        if adapters.change_of_base(config) != adapters.change_of_base(
            getattr(model, "active_peft_config", None)
        ):
            raise ValueError(
                f"The adapter in {request.lora_path} needs other base weights than this model has, since a start such "
                "as init_lora_weights='pissa' changes them. Open it with FastModel.from_pretrained instead."
            )
        return _saved_adapter(model, Path(request.lora_path))
    raise TypeError(
        f"lora_request is a {type(request).__name__}. Pass model.load_lora(folder), or None for the base model."
    )


@contextmanager
def _saved_adapter(model: nn.Module, folder: Path) -> Iterator[None]:
    with (
        in_current_names(folder, model) as path,
        saved_adapter(model, str(path), PeftConfig.from_pretrained(str(path))),
    ):
        yield


def _token_ids(prompt: object, policy: Policy) -> TokenIds:
    if isinstance(prompt, Mapping) and (media := prompt.get("multi_modal_data")):
        if set(media) != {"image"} or "prompt" not in prompt:
            raise ValueError(
                "Beside multi_modal_data={'image': ...}, give the text as 'prompt'. Only images are read."
            )
        try:
            return image_prompts.encode(policy, prompt["prompt"], media, {}, fetch=False)
        except ValueError as error:
            raise ValueError(f"In a prompt, {error}") from None
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return tuple(map(int, prompt["prompt_token_ids"]))
    if isinstance(text := prompt.get("prompt") if isinstance(prompt, Mapping) else prompt, str):
        return encode(text, policy.tokenizer, {})
    raise TypeError(
        f"A prompt must be a string or {{'prompt_token_ids': [...]}}, got a {type(prompt).__name__}. "
        "For chat messages, pass tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)."
    )
