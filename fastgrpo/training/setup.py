"""Makes a model and a config ready for each other, and refuses what the trainer cannot run."""

import logging
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.model.loading import load
from fastgrpo.model.methods import attach_methods
from fastgrpo.model.precision import asked_dtype, default_device, keep_trainable_in_fp32, training_dtype
from fastgrpo.model.runtime import Runtime
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.trainer import CHECKPOINTING_FIELDS, rebuilt_arguments, use_one_gpu
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.schedule import Schedule

logger = logging.getLogger(__name__)


def prepare_model(
    model: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: peft.PeftConfig | None,
    args: GRPOConfig,
) -> tuple[nn.Module, Runtime]:
    """`model` is a model, a Hub name or a folder."""
    ignore_old_torchao()
    if isinstance(model, str):
        device = torch.device("cpu") if args.use_cpu else default_device()
        model = load(model, max_seq_length=None, dtype=None, bits=None, device=device, hub={"trust_remote_code": False})
    if peft_config is not None:
        if isinstance(model, peft.PeftModel):
            raise ValueError("The model already has an adapter. Leave out peft_config to train that one.")
        model = peft.get_peft_model(model, peft_config)
    runtime = Runtime.of(model, tokenizer)
    if tokenizer is not None:
        runtime.tokenizer = tokenizer
    _check_trainable(model, args)
    runtime.vllm(training=True)
    attach_methods(model)

    keep_trainable_in_fp32(model)
    if args.disable_dropout:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    return model, runtime


def trainer_arguments(args: GRPOConfig, runtime: Runtime, schedule: Schedule) -> GRPOConfig:
    """The config as `Trainer` must see it: one batch for each optimizer step, in the model's precision."""
    runtime.dtype = training_dtype(runtime.dtype, args, runtime.model.config)
    if (asked := asked_dtype(args) or runtime.dtype) != runtime.dtype:
        logger.warning("fastgrpo: training computes in %s, and not in %s.", runtime.dtype, asked)
    if args.use_vllm and runtime.serving is None:
        logger.warning("fastgrpo: use_vllm does not choose the engine. For vLLM, load the model with engine='vllm'.")

    changes: dict[str, Any] = dict.fromkeys(CHECKPOINTING_FIELDS, False)  # `Update` decides for each micro-batch.
    args = rebuilt_arguments(
        args,
        per_device_train_batch_size=schedule.step_size // args.world_size,
        gradient_accumulation_steps=1,
        generation_batch_size=schedule.generation_size,
        steps_per_generation=None,
        label_names=[],
        ddp_find_unused_parameters=False,  # The one pass that DDP sees uses them all.
        fp16=runtime.dtype == torch.float16,
        bf16=runtime.dtype == torch.bfloat16,
        **changes,
    )
    use_one_gpu(args)
    return args


def _check_trainable(model: nn.Module, args: GRPOConfig) -> None:
    if isinstance(model, peft.PeftModel):
        config = model.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("Adapters that act on the prompt's tokens are not supported. Use plain LoRA.")
    elif getattr(model, "is_quantized", False):
        raise ValueError(
            "A quantised model cannot be trained whole. Attach an adapter with FastModel.get_peft_model(model), "
            "or load it with full_finetuning=True."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model has no trainable parameter. Load its adapter with is_trainable=True.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or (not args.use_cpu and devices - {args.device, torch.device("cpu")}):
        raise ValueError(
            f"The model is on {sorted(map(str, devices))}, and this trainer uses {args.device} alone. "
            "Load it without device_map, and choose the GPU with CUDA_VISIBLE_DEVICES."
        )
