"""Turns the arguments of our `GRPOTrainer` into what `transformers.Trainer` can run."""

import logging
from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer

from fastgrpo.layers.lora import has_live_adapter
from fastgrpo.methods import attach_methods
from fastgrpo.patches.experts import router_loss_coefficient
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.trainer import (
    CHECKPOINTING_FIELDS,
    note_batch_size,
    rebuilt_arguments,
    use_one_gpu,
)
from fastgrpo.policy import prepare
from fastgrpo.policy.loading import bits_as_saved, load, tokenizer_for
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import asked_dtype, default_device
from fastgrpo.policy.serving import vllm_engine
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.schedule import Schedule

logger = logging.getLogger(__name__)

# What subclasses of TRL's trainer override, and our argument for the same purpose.
_NEVER_CALLED = {
    "compute_loss": "loss_func",
    "_compute_loss": "loss_func",
    "compute_loss_func": "loss_func",
    "_generate_and_score_completions": "advantage_func or rollout_func",
}


def checked_config(args: object, eval_dataset: object) -> GRPOConfig:
    if args is None:
        args = GRPOConfig()
    if not isinstance(args, GRPOConfig):
        kind = type(args)
        raise TypeError(f"args is a {kind.__module__}.{kind.__name__}. Pass a fastgrpo.GRPOConfig.")
    if args.early_stopping_patience and eval_dataset is None:
        raise ValueError(
            "early_stopping_patience needs held-out prompts. Pass eval_dataset, for example from "
            "rows.hold_out(0.1), or --eval-share 0.1 on the command line."
        )
    return args


def prepare_model(
    model: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: peft.PeftConfig | None,
    args: GRPOConfig,
) -> tuple[nn.Module, Policy]:
    """Takes a model, a Hub name or a folder. Returns the model, and a copy of its policy."""
    ignore_old_torchao()
    if isinstance(model, str):
        model = _load(model, args)
    tokenizer = tokenizer_for(model, tokenizer)
    if peft_config is not None:
        if isinstance(model, peft.PeftModel):
            raise ValueError(
                "The model already has an adapter. Leave out peft_config to train that one."
            )
        model = peft.get_peft_model(model, peft_config)
    policy = prepare.policy_for_trainer(Policy.of(model, tokenizer), tokenizer, args)
    prepare.check_trainable(model, args)
    prepare.check_gradient_flows(policy)
    prepare.warn_if_not_mergeable(model)
    vllm_engine(policy, training=True)  # to learn now whether vLLM can serve what is trained
    attach_methods(model)
    if args.disable_dropout:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    return model, policy


def _load(name: str, args: GRPOConfig) -> nn.Module:
    device = torch.device("cpu") if args.use_cpu else default_device()
    hub = {"trust_remote_code": False}
    bits = bits_as_saved(name, hub, None)
    return load(name, max_seq_length=None, dtype=None, bits=bits, device=device, hub=hub)


def trainer_arguments(given: GRPOConfig, policy: Policy, schedule: Schedule) -> GRPOConfig:
    """The config as `Trainer` must see it: one batch for each step, in the model's precision."""
    _warn_of_surprises(given, policy)
    # `Scorer` decides on checkpointing for each micro-batch.
    no_checkpointing = dict.fromkeys(CHECKPOINTING_FIELDS, False)
    args = rebuilt_arguments(
        given,
        per_device_train_batch_size=schedule.step_size // given.world_size,
        gradient_accumulation_steps=1,
        generation_batch_size=schedule.generation_size,
        steps_per_generation=None,
        label_names=[],
        ddp_find_unused_parameters=False,  # The one pass that DDP sees uses them all.
        **prepare.precision_flags(policy),
        **no_checkpointing,
    )
    args.take_defaults_of(given, has_adapter=has_live_adapter(policy.model))
    use_one_gpu(args)
    return args


def resize_batches(trainer: Trainer, size: int) -> Schedule:
    """Gives a trainer's steps `size` completions on each rank, and returns the new schedule."""
    args = trainer.args
    args.per_device_train_batch_size = size
    args.generation_batch_size = None
    schedule = Schedule.of(args)
    args.per_device_train_batch_size = schedule.step_size // args.world_size
    args.generation_batch_size = schedule.generation_size
    note_batch_size(trainer)
    return schedule


def _warn_of_surprises(args: GRPOConfig, policy: Policy) -> None:
    asked = asked_dtype(args)
    if asked and asked != policy.dtype:
        logger.warning("fastgrpo: training computes in %s, and not in %s.", policy.dtype, asked)
    if args.use_vllm and not policy.uses_vllm:
        logger.warning(
            "fastgrpo: use_vllm does not choose the engine. "
            "For vLLM, load the model with engine='vllm'."
        )
    sums_over_tokens = args.loss_type in ("dapo", "dr_grpo", "bnpo", "cispo")
    if args.importance_sampling_level == "sequence" and sums_over_tokens:
        logger.warning(
            "fastgrpo: loss_type=%r sums over tokens, so with importance_sampling_level='sequence' "
            "a long completion counts for more than a short one. For GSPO as it was published, set "
            "loss_type='grpo'.",
            args.loss_type,
        )


def datasets_in(train_dataset: Any, eval_dataset: Any) -> list[Any]:
    if isinstance(eval_dataset, Mapping):
        return [train_dataset, *eval_dataset.values()]
    return [train_dataset, eval_dataset]


def router_coefficient(args: GRPOConfig, policy: Policy) -> float:
    own = router_loss_coefficient(policy.model)
    asked = args.router_aux_loss_coef
    if asked is None:
        return own or 0.0
    if asked and own is None:
        raise ValueError(
            f"router_aux_loss_coef={asked} needs a mixture of experts with a balancing loss, and "
            f"{type(policy.model).__name__} has none in this version of transformers. Leave it out."
        )
    return asked


def leave_the_rate_to_an_own_optimizer(trainer: Trainer) -> None:
    """Call it before the trainer's first run. An optimizer of the user's has its own rate."""
    args = trainer.args
    is_overridden = type(trainer).create_optimizer is not Trainer.create_optimizer
    if args.chooses_learning_rate and (trainer.optimizer is not None or is_overridden):
        args.fix_default_learning_rate(args.learning_rate)


def refuse_overrides(trainer: Trainer) -> None:
    for name, argument in _NEVER_CALLED.items():
        method = vars(trainer).get(name) or getattr(type(trainer), name, None)
        if method is not getattr(Trainer, name, None):
            raise TypeError(
                f"{type(trainer).__name__} overrides {name}, which fastgrpo's GRPOTrainer never "
                f"calls. Pass {argument} to the trainer instead (see docs/api.md), or subclass "
                "TRL's GRPOTrainer after fastgrpo.patch()."
            )
