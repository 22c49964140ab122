"""Prepares a model for a trainer, ours or TRL's: its precision, its longest prompt, and whether it can be trained."""

import dataclasses
from typing import NamedTuple

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainingArguments

from fastgrpo.model.precision import asked_dtype, choose_dtype
from fastgrpo.model.runtime import Runtime


class PromptLimit(NamedTuple):
    tokens: int
    setting: str  # the one that sets it, for messages

    def nothing_fits(self) -> ValueError:
        return ValueError(f"No prompt fits {self.setting}. Raise that limit, or shorten the prompts.")


def prompt_limit(max_seq_length: int, max_prompt_length: int | None) -> PromptLimit:
    """A prompt must leave room for at least one token of completion."""
    if max_prompt_length is not None and max_prompt_length < max_seq_length:
        return PromptLimit(max_prompt_length, f"max_prompt_length={max_prompt_length}")
    return PromptLimit(max_seq_length - 1, f"max_seq_length={max_seq_length}")


def runtime_for_trainer(
    runtime: Runtime, tokenizer: PreTrainedTokenizerBase | None, args: TrainingArguments
) -> Runtime:
    """The trainer's own copy of the model's settings, so that its precision does not become the model's.

    `fp16` or `bf16` in `args` lowers the precision of a model in fp32, and does not change one in half precision.
    The model does take the trainer's tokenizer, since it is saved with the one that it was trained with.
    """
    if tokenizer is not None:
        runtime.tokenizer = tokenizer
    dtype = runtime.dtype
    if dtype == torch.float32 and (args.bf16 or not args.use_cpu):
        dtype = choose_dtype(asked_dtype(args) or dtype, args.device, runtime.model.config)
    return dataclasses.replace(runtime, dtype=dtype)


def precision_flags(runtime: Runtime) -> dict[str, bool]:
    return {"fp16": runtime.dtype == torch.float16, "bf16": runtime.dtype == torch.bfloat16}


def keep_trainable_in_fp32(model: nn.Module) -> None:
    """Call it as training starts. Small updates vanish in half precision, and a loss scaler refuses it."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def adapter_reads_prompt(model: nn.Module) -> bool:
    """Prompt tuning and activated LoRA add or search for tokens, which does not work on packed rows."""
    config = getattr(model, "active_peft_config", None)
    return config is not None and bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def check_trainable(model: nn.Module, args: TrainingArguments) -> None:
    if adapter_reads_prompt(model):
        raise ValueError("Adapters that act on the prompt's tokens are not supported. Use plain LoRA.")
    if not isinstance(model, peft.PeftModel) and getattr(model, "is_quantized", False):
        raise ValueError(
            "The weights of a quantised model cannot be trained. Attach an adapter with "
            "FastModel.get_peft_model(model), or load it with full_finetuning=True."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model has no trainable parameter. Load its adapter with is_trainable=True.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or (not args.use_cpu and devices - {args.device, torch.device("cpu")}):
        raise ValueError(
            f"The model is on {sorted(map(str, devices))}, and this trainer uses {args.device} alone. "
            "Load it without device_map, and choose the GPU with CUDA_VISIBLE_DEVICES."
        )
