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
from fastgrpo.export.described import Description
from fastgrpo.export.merged import check_merge_in_place
from fastgrpo.layers.packed_experts import has_packed_experts
from fastgrpo.patches.adapters import adapters_disabled, saved_adapter
from fastgrpo.patches.checkpointing import enable_input_require_grads
from fastgrpo.patches.residual import config_for_other_programs, has_fp32_residual
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import adapters, engines, image_prompts, note, warm_weights
from fastgrpo.policy.memory import Checkpointing
from fastgrpo.policy.migration import in_current_names
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import pin_the_base
from fastgrpo.policy.tokens import encode
from fastgrpo.runs import result

PromptInput = str | Mapping[str, Any]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class LoRARequest:
    lora_path: str


class _Adapter(enum.Enum):
    CURRENT = enum.auto()


def attach_methods(model: nn.Module) -> None:
    """Partials, unlike bound closures, follow the model through `copy.deepcopy` and pickling."""
    pin_the_base(model, Policy.of(model))
    _attach(model, fast_generate, load_lora, for_inference, for_training, *export.METHODS)
    if isinstance(model, PeftModel):
        _attach(model, save_pretrained, merge_and_unload)
    # PEFT hands these on to the base model.
    _attach(base_model(model), generate, enable_input_require_grads, save_pretrained)


def _attach(model: nn.Module, *methods: Callable[..., Any]) -> None:
    for method in methods:
        vars(model)[method.__name__] = partial(method, model)


def fast_generate(
    model: nn.Module,
    prompts: PromptInput | Sequence[PromptInput],
    sampling_params: object = None,
    *,
    lora_request: LoRARequest | _Adapter | None = _Adapter.CURRENT,
    use_tqdm: bool = False,
) -> list[RequestOutput]:
    """Complete each prompt, which is a string or `{"prompt_token_ids": [...]}`.

    A prompt with images is written as for vLLM:
    `{"prompt": text, "multi_modal_data": {"image": image}}`.

    The model runs as it is now. `lora_request=None` runs the base model, and
    `model.load_lora(folder)` a saved adapter. `sampling_params` is our `SamplingParams` or vLLM's.
    There is no progress bar, whatever `use_tqdm` says.
    """
    with using_adapter(model, lora_request):
        return complete(Policy.of(model), prompts, sampling_params)


def complete(
    policy: Policy, prompts: PromptInput | Sequence[PromptInput], params: object
) -> list[RequestOutput]:
    params = SamplingParams() if params is None else as_sampling_params(params)
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    prompts = list(prompts)
    ids = [_token_ids(prompt, policy) for prompt in prompts]
    groups = engines.generate(policy, ids, params)
    outputs = []
    for number, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        text = prompt if isinstance(prompt, str) else None
        outputs.append(request_output(number, text, ids[number], group))
    return outputs


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, in eval mode and under autocast. `temperature=0` is greedy.

    A completion ends where it would have in training, unless the arguments say how it ends.
    """
    if kwargs.get("temperature") == 0:
        kwargs |= {"do_sample": False, "temperature": None, "top_p": None, "top_k": None}
    policy = Policy.of(model)
    has_own_ending = len(args) > 1 or kwargs.keys() & {"generation_config", "stopping_criteria"}
    if policy.run.job and not has_own_ending:
        kwargs = Description.of(policy).endings.beyond(model) | kwargs
    if kwargs.get("stop_strings") or getattr(model.generation_config, "stop_strings", None):
        kwargs.setdefault("tokenizer", policy.tokenizer)
    with policy.evaluating(), policy.autocast(keep_casts=True):
        return type(model).generate(model, *args, **kwargs)


def save_pretrained(
    model: Any, /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """transformers' or PEFT's own, with what `FastModel` needs to open the same model again."""
    policy = Policy.of(model)
    is_adapter = isinstance(model, PeftModel)
    if not is_adapter and has_packed_experts(model):
        # transformers has no format for experts in 4 bits.
        export.save_pretrained_merged(model, save_directory, save_method="merged_4bit")
        return
    size = getattr(policy.model.config.get_text_config(), "vocab_size", None)
    if is_adapter and policy.origin.base_vocabulary not in (None, size):
        # PEFT notices added tokens only if it can reach the Hub.
        kwargs.setdefault("save_embedding_layers", True)
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        note.write(model, Path(save_directory))
        if is_adapter:
            warm_weights.save(policy, Path(save_directory))
        elif has_fp32_residual(model):
            config_for_other_programs(model).save_pretrained(save_directory)
        Description.of(policy).write_run(Path(save_directory), Path(save_directory))


def merge_and_unload(
    model: PeftModel, /, *args: Any, force: bool = False, **kwargs: Any
) -> PreTrainedModel:
    """PEFT's own. It raises if rounding would lose the adapter's change, unless `force`."""
    check_merge_in_place(Policy.of(model), force=force)
    merged = model.base_model.merge_and_unload(*args, **kwargs)
    vars(merged).pop("peft_config", None)  # Older PEFT leaves it behind.
    origin = Policy.of(merged).origin
    origin.has_merged_adapter = True
    origin.warm_weights = {}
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
            f"use_gradient_checkpointing={setting!r} is not known. Pass 'auto', 'offload', "
            "'unsloth', True or False."
        )
    if setting == "auto":
        return None
    if setting in ("offload", "unsloth"):
        return "offload"
    return bool(setting)


def load_lora(model: nn.Module, folder: str | os.PathLike[str]) -> LoRARequest:
    """A request that makes `fast_generate` use the adapter in `folder`. The model's own stays."""
    folder = result.openable(os.fspath(folder))
    # Without the safetensors file, PEFT would read a pickle.
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (Path(folder) / name).is_file():
            raise FileNotFoundError(
                f"{folder!r} has no {name}. Give a trainer's output_dir, or a folder "
                "from save_lora."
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
        own_config = getattr(model, "active_peft_config", None)
        if adapters.change_of_base(config) != adapters.change_of_base(own_config):
            raise ValueError(
                f"The adapter in {request.lora_path} needs other base weights than this model "
                "has, since a start such as init_lora_weights='pissa' changes them. Open it with "
                "FastModel.from_pretrained instead."
            )
        return _saved_adapter(model, Path(request.lora_path))
    raise TypeError(
        f"lora_request is a {type(request).__name__}. Pass model.load_lora(folder), or None for "
        "the base model."
    )


@contextmanager
def _saved_adapter(model: nn.Module, folder: Path) -> Iterator[None]:
    with (
        in_current_names(folder, model) as path,
        saved_adapter(model, str(path), PeftConfig.from_pretrained(str(path))),
    ):
        yield


def _token_ids(prompt: object, policy: Policy) -> TokenIds:
    text = prompt
    if isinstance(prompt, Mapping):
        if prompt.get("multi_modal_data"):
            return _token_ids_with_images(prompt, policy)
        if "prompt_token_ids" in prompt:
            return tuple(map(int, prompt["prompt_token_ids"]))
        text = prompt.get("prompt")
    if isinstance(text, str):
        return encode(text, policy.tokenizer, {})
    raise TypeError(
        f"A prompt must be a string or {{'prompt_token_ids': [...]}}, got a "
        f"{type(prompt).__name__}. For chat messages, pass "
        "tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)."
    )


def _token_ids_with_images(prompt: Mapping[str, Any], policy: Policy) -> TokenIds:
    media = prompt["multi_modal_data"]
    if set(media) != {"image"} or "prompt" not in prompt:
        raise ValueError(
            "Beside multi_modal_data={'image': ...}, give the text as 'prompt'. Only images are "
            "read."
        )
    try:
        return image_prompts.encode(policy, prompt["prompt"], media, {}, fetch=False)
    except ValueError as error:
        raise ValueError(f"In a prompt, {error}") from None
