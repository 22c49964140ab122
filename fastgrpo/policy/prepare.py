"""Prepares a model for our trainer or TRL's, and checks that it can be trained."""

import dataclasses
import logging
from typing import NamedTuple

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainingArguments

from fastgrpo.patches.wrappers import adaptable_layers, base_model
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import asked_dtype, choose_dtype

logger = logging.getLogger(__name__)


class PromptLimit(NamedTuple):
    tokens: int
    setting: str  # the one that sets it, for messages

    def nothing_fits(self) -> ValueError:
        return ValueError(
            f"No prompt fits {self.setting}. Raise that limit, or shorten the prompts."
        )


def prompt_limit(max_seq_length: int, max_prompt_length: int | None) -> PromptLimit:
    """A prompt must leave room for at least one token of completion."""
    if max_prompt_length is not None and max_prompt_length < max_seq_length:
        return PromptLimit(max_prompt_length, f"max_prompt_length={max_prompt_length}")
    return PromptLimit(max_seq_length - 1, f"max_seq_length={max_seq_length}")


def policy_for_trainer(
    policy: Policy, tokenizer: PreTrainedTokenizerBase | None, args: TrainingArguments
) -> Policy:
    """The trainer's own copy of the policy, so that its precision does not become the model's.

    `fp16` or `bf16` in `args` lowers the precision of a model in fp32, and does not change one in
    half precision. The model does take the trainer's tokenizer, since it is saved with the one that
    it was trained with.
    """
    if tokenizer is not None:
        policy.tokenizer = tokenizer
    own = dataclasses.replace(policy)
    asked = asked_dtype(args)
    if asked or not args.use_cpu:
        # The user has chosen, or the trainer will move the model to a GPU.
        own.go_back_to_fp32()
    if own.dtype == torch.float32 and (args.bf16 or not args.use_cpu):
        own.dtype = choose_dtype(asked or own.dtype, args.device, policy.model.config)
    return own


def precision_flags(policy: Policy) -> dict[str, bool]:
    """For `TrainingArguments`. They leave out our choice of bf16, which a resumed run may undo."""
    return {
        "fp16": policy.stored_dtype == torch.float16,
        "bf16": policy.stored_dtype == torch.bfloat16,
    }


def keep_trainable_in_fp32(model: nn.Module) -> None:
    """Small updates vanish in half precision, and a loss scaler refuses such parameters."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def adapter_reads_prompt(model: nn.Module) -> bool:
    """Prompt tuning and activated LoRA add or search for tokens, which fails on packed rows."""
    config = getattr(model, "active_peft_config", None)
    if config is None:
        return False
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def check_trainable(model: nn.Module, args: TrainingArguments | None = None) -> None:
    if adapter_reads_prompt(model):
        raise ValueError(
            "Adapters that act on the prompt's tokens are not supported. Use plain LoRA."
        )
    if not isinstance(model, peft.PeftModel) and getattr(model, "is_quantized", False):
        raise ValueError(
            "The weights of a quantised model cannot be trained. Attach an adapter with "
            "FastModel.get_peft_model(model), or load it with full_finetuning=True."
        )
    check_base_can_be_found(model)
    check_quantisation(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "The model has no trainable parameter. Load its adapter with is_trainable=True."
        )
    _check_one_device(model, args)


def warn_if_not_mergeable(model: nn.Module) -> None:
    config = getattr(model, "active_peft_config", None)
    if config is not None and config.peft_type != "LORA":
        logger.warning(
            "fastgrpo: only LoRA can be merged or written as GGUF, so a %s can be saved only as an "
            "adapter.",
            type(config).__name__,
        )


def _check_one_device(model: nn.Module, args: TrainingArguments | None) -> None:
    devices = {parameter.device for parameter in model.parameters()}
    own = next(model.parameters()).device
    is_on_another_gpu = False
    if args:
        own = args.device
        is_on_another_gpu = not args.use_cpu and not devices <= {own, torch.device("cpu")}
    if len(devices) > 1 or is_on_another_gpu:
        raise ValueError(
            f"The model is on {sorted(map(str, devices))}, and this trainer uses {own} alone. "
            "Load it without device_map, and choose the GPU with CUDA_VISIBLE_DEVICES."
        )


def check_base_can_be_found(model: nn.Module) -> None:
    """`check_nothing_was_merged` for the model that a trainer is given, which may not be ours."""
    policy = Policy.find(model)
    if policy and isinstance(model, peft.PeftModel):
        check_nothing_was_merged(policy)


def check_nothing_was_merged(policy: Policy) -> None:
    """A saved adapter names its base model, which must be the one that it was trained on."""
    if policy.origin.has_merged_adapter:
        raise ValueError(
            "An earlier adapter was merged into this model in memory, so a new adapter would open "
            "without it. In place of merge_and_unload(), call "
            "model.save_pretrained_merged('stage1'), and go on from "
            "FastModel.from_pretrained('stage1')."
        )


def check_quantisation(model: nn.Module) -> None:
    settings = getattr(base_model(model).config, "quantization_config", None) or {}
    if not isinstance(settings, dict):
        settings = settings.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise ValueError(
            f"This model is quantised by {getattr(method, 'value', method)}, and fastgrpo trains "
            "only through bitsandbytes, since other formats can cut the gradient. Load the "
            "unquantised model, with load_in_4bit=True."
        )


def check_gradient_flows(policy: Policy) -> None:
    """A layer that rounds its input gives the layers below it no gradient."""
    layers = adaptable_layers(policy.model)
    first_of_each_kind = {}
    for name in reversed(layers):
        kind = (type(layers[name]), name.rpartition(".")[2])
        first_of_each_kind[kind] = name
    for name in first_of_each_kind.values():
        if _cuts_gradient(policy, layers[name]):
            raise ValueError(
                f"No gradient passes through {name}, so the layers below it would learn little or "
                "nothing. That happens when activations are quantised. Load the unquantised "
                "model, with load_in_4bit=True."
            )


def _cuts_gradient(policy: Policy, layer: nn.Linear) -> bool:
    ramp = torch.linspace(-1, 1, layer.in_features, device=policy.device)
    inputs = ramp[None].requires_grad_()
    dtype = layer.weight.dtype if layer.weight.is_floating_point() else policy.dtype
    gradient = None
    with policy.checking(), torch.enable_grad():
        outputs = layer(inputs.to(dtype))
        if outputs.requires_grad:
            (gradient,) = torch.autograd.grad(outputs.sum(), inputs, allow_unused=True)
    if gradient is not None and gradient.any():
        return False
    return bool(outputs.any())  # A layer of zeros rightly has no gradient.


def pin_the_base(model: nn.Module, policy: Policy) -> None:
    """Makes the model's adapters name the commit of their base model, since a branch moves."""
    if policy.origin.base_commit:
        for config in getattr(model, "peft_config", {}).values():
            config.revision = policy.origin.base_commit
