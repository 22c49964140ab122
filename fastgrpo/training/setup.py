"""Turns the arguments of our `GRPOTrainer` into a model and a config that `transformers.Trainer` can run."""

import logging
from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer

from fastgrpo.episodes.task import InteractiveTask, Task
from fastgrpo.layers.lora import has_live_adapter
from fastgrpo.methods import attach_methods
from fastgrpo.patches.experts import router_loss_coefficient
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.trainer import CHECKPOINTING_FIELDS, rebuilt_arguments, use_one_gpu
from fastgrpo.policy import prepare
from fastgrpo.policy.loading import bits_as_saved, load, tokenizer_for
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import asked_dtype, default_device
from fastgrpo.policy.serving import vllm_engine
from fastgrpo.rewards.wrappers import ranks_groups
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


def prepare_model(
    model: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: peft.PeftConfig | None,
    args: GRPOConfig,
) -> tuple[nn.Module, Policy]:
    """`model` is a model, a Hub name or a folder."""
    ignore_old_torchao()
    if isinstance(model, str):
        device = torch.device("cpu") if args.use_cpu else default_device()
        hub = {"trust_remote_code": False}
        model = load(
            model,
            max_seq_length=None,
            dtype=None,
            bits=bits_as_saved(model, hub, None),
            device=device,
            hub=hub,
        )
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
    vllm_engine(policy, training=True)  # to learn now whether vLLM can serve what is trained
    attach_methods(model)
    if args.disable_dropout:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    return model, policy


def trainer_arguments(args: GRPOConfig, policy: Policy, schedule: Schedule) -> GRPOConfig:
    """The config as `Trainer` must see it: one batch for each optimizer step, in the model's precision."""
    if (asked := asked_dtype(args) or policy.dtype) != policy.dtype:
        logger.warning("fastgrpo: training computes in %s, and not in %s.", policy.dtype, asked)
    if args.use_vllm and not policy.uses_vllm:
        logger.warning(
            "fastgrpo: use_vllm does not choose the engine. For vLLM, load the model with engine='vllm'."
        )
    if args.importance_sampling_level == "sequence" and args.loss_type in (
        "dapo",
        "dr_grpo",
        "bnpo",
        "cispo",
    ):
        logger.warning(
            "fastgrpo: loss_type=%r sums over tokens, so with importance_sampling_level='sequence' a long completion "
            "counts for more than a short one. For GSPO as it was published, set loss_type='grpo'.",
            args.loss_type,
        )

    changes: dict[str, Any] = dict.fromkeys(
        CHECKPOINTING_FIELDS, False
    )  # `Scorer` decides for each micro-batch.
    if args.has_recipes_learning_rate and not has_live_adapter(policy.model):
        changes["learning_rate"] = (
            GRPOConfig.learning_rate
        )  # The recipe's is for an adapter, and would ruin a model.
    args = rebuilt_arguments(
        args,
        per_device_train_batch_size=schedule.step_size // args.world_size,
        gradient_accumulation_steps=1,
        generation_batch_size=schedule.generation_size,
        steps_per_generation=None,
        label_names=[],
        ddp_find_unused_parameters=False,  # The one pass that DDP sees uses them all.
        **prepare.precision_flags(policy),
        **changes,
    )
    use_one_gpu(args)
    return args


def check_combination(
    args: GRPOConfig, task: Task, rewards: Sequence[Any], *, has_rollout_func: bool
) -> None:
    """Refuses settings that would have no effect together, or a wrong one."""
    bounds = [
        name for name in ("thinking_budget", "max_turns", "max_turn_length") if getattr(args, name)
    ]
    if has_rollout_func and (isinstance(task, InteractiveTask) or bounds):
        raise ValueError(
            f"A rollout_func samples the episodes itself, so it cannot be combined with "
            f"{bounds[0] if bounds else 'tools or an environment'}. Leave one of the two out."
        )
    if args.probe_generations and any(map(ranks_groups, rewards)):
        raise ValueError(
            "A judge that ranks a group needs all of it at once, and probe_generations would show it in two parts. "
            "Leave probe_generations out, or let the judge score each completion alone."
        )


def router_coefficient(args: GRPOConfig, policy: Policy) -> float:
    own, asked = router_loss_coefficient(policy.model), args.router_aux_loss_coef
    if asked and own is None:
        raise ValueError(
            f"router_aux_loss_coef={asked} needs a mixture of experts with a balancing loss, and "
            f"{type(policy.model).__name__} has none in this version of transformers. Leave it out."
        )
    return (own or 0.0) if asked is None else asked


def refuse_overrides(trainer: Trainer) -> None:
    for name, argument in _NEVER_CALLED.items():
        if (vars(trainer).get(name) or getattr(type(trainer), name, None)) is not getattr(
            Trainer, name, None
        ):
            raise TypeError(
                f"{type(trainer).__name__} overrides {name}, which fastgrpo's GRPOTrainer never calls. Pass {argument} "
                "to the trainer instead (see docs/api.md), or subclass TRL's GRPOTrainer after fastgrpo.patch()."
            )
