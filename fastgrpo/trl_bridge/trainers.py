"""Builds TRL's configs and trainers. A model's `Policy` is looked up here, and passed on."""

import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from fastgrpo.engine.params import sampling_overrides
from fastgrpo.export.described import Description
from fastgrpo.patches import trainer as shims
from fastgrpo.patches.architecture import context_limit
from fastgrpo.patches.loading import loading_as_we_do
from fastgrpo.patches.trl import configs, modules
from fastgrpo.patches.trl.construction import field_names, weights_left_alone
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import prepare
from fastgrpo.policy.memory import Checkpointing, resolved_checkpointing
from fastgrpo.policy.policy import Policy, VllmSettings
from fastgrpo.policy.precision import asked_dtype
from fastgrpo.training.uploads import Uploads
from fastgrpo.trl_bridge import coverage
from fastgrpo.trl_bridge.attaching import attach_seams
from fastgrpo.trl_bridge.prompts import as_dataset, without_long_prompts
from fastgrpo.trl_bridge.protection import Protection
from fastgrpo.trl_bridge.rewards import with_own_arguments
from fastgrpo.trl_bridge.sampler import OUR_NAMES
from fastgrpo.trl_bridge.seams import TrlReleaseError

logger = logging.getLogger(__name__)

Construct = Callable[..., None]
# Early releases of SFTTrainer took these themselves.
_MOVED_TO_SFT_CONFIG = (
    "dataset_text_field",
    "max_seq_length",
    "dataset_num_proc",
    "packing",
    "dataset_kwargs",
)


def build_grpo_config(config: Any, keywords: dict[str, Any], construct: Construct) -> None:
    if keywords.get("load_best_model_at_end") and keywords.get("metric_for_best_model") is None:
        # transformers would take the loss, which is rounding noise.
        keywords["metric_for_best_model"] = "reward"
    overrides = sampling_overrides(keywords.pop("vllm_sampling_params", None))
    configs.build_grpo(config, keywords, construct, overrides)


def build_sft(trainer: Any, keywords: dict[str, Any], construct: Construct) -> None:
    config_class = modules.sft().SFTConfig
    moved = {name: keywords.pop(name) for name in _MOVED_TO_SFT_CONFIG if name in keywords}
    args = keywords.get("args") or config_class(output_dir="trainer_output")
    if moved and not isinstance(args, config_class):
        shared = field_names(args) & field_names(config_class)
        settings = {name: getattr(args, name) for name in shared if not name.startswith("_")}
        args = config_class(**settings)
    policy = _construct(
        trainer,
        keywords | {"args": args},
        construct,
        policy=Policy.find(keywords.get("model")),
        module=modules.sft(),
        changes=configs.sft_spelling(args, moved),
    )
    if policy:
        own = Policy.of(trainer.model)
        own.run = own.run.before_other_training()
        # Its `output_dir` may be that of a GRPO run too.
        trainer.push_to_hub = Uploads(trainer, lambda: Description.of(own)).push_to_hub


def build_grpo(trainer: Any, keywords: dict[str, Any], construct: Construct) -> None:
    try:
        _build_grpo(trainer, keywords, construct, Policy.find(keywords.get("model")))
    except AttributeError as error:
        is_about_trl = error.obj is trainer or isinstance(error.obj, modules.grpo().GRPOConfig)
        if is_about_trl and _was_raised_by_us(error):
            raise TrlReleaseError(f"its {type(error.obj).__name__} has no {error.name}") from error
        raise


def _was_raised_by_us(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals["__name__"].startswith("fastgrpo.")


def _build_grpo(
    trainer: Any, keywords: dict[str, Any], construct: Construct, policy: Policy | None
) -> None:
    """`policy` is None if fastgrpo did not load the model."""
    model: Any = keywords.get("model")
    args = keywords.get("args") or modules.grpo().GRPOConfig(output_dir="trainer_output")
    _check_model_and_config(model, args)
    model_obstacle = coverage.model_obstacle(model, keywords.get("processing_class"), args)
    sampling_obstacle = model_obstacle or coverage.sampling_obstacle(
        args, is_ours=policy is not None
    )
    if sampling_obstacle and getattr(args, "vllm_sampling_params", None):
        raise ValueError(
            f"vllm_sampling_params needs fastgrpo's engines, and {sampling_obstacle}. "
            "Leave one of them out."
        )

    changes = {} if sampling_obstacle else _without_trls_engine(args)
    arguments = keywords | {"args": args}
    for name in ("train_dataset", "eval_dataset"):
        if name in keywords:
            arguments[name] = as_dataset(keywords[name])
    if policy:
        prepare.check_quantisation(model)
    policy = _construct(
        trainer, arguments, construct, policy=policy, module=modules.grpo(), changes=changes
    )

    trainer.reward_funcs = [with_own_arguments(function) for function in trainer.reward_funcs]
    without_long_prompts(trainer, policy.max_seq_length if policy else None)
    protection = Protection(trainer, policy)
    if trainer.args.eval_strategy != "no":
        protection.subjects.check(trainer.eval_dataset)
    prepare.warn_if_not_mergeable(trainer.model)

    if not model_obstacle:  # A model that was given by name has only now been loaded.
        model_obstacle = coverage.model_obstacle(
            trainer.model, trainer.processing_class, trainer.args
        )
    if model_obstacle:
        logger.warning("fastgrpo: TRL's own code runs this trainer, since %s.", model_obstacle)
        return

    if coverage.zero_stage(args) is None:
        if policy is None:
            policy = _new_policy(trainer, uses_vllm=args.use_vllm and not sampling_obstacle)
        prepare.check_gradient_flows(policy)
    else:  # DeepSpeed will cast the weights, and may partition them.
        policy = _new_policy(trainer, uses_vllm=False)
    attach_seams(
        trainer,
        policy,
        args,
        checkpointing=_checkpointing(args, policy),
        sampling_obstacle=sampling_obstacle,
    )


def _check_model_and_config(model: object, args: object) -> None:
    if model is None:
        raise TypeError("GRPOTrainer needs a model. Pass one, or its name, as the first argument.")
    if not isinstance(args, modules.grpo().GRPOConfig):
        raise TypeError(
            f"args is a {type(args).__module__}.{type(args).__name__}. "
            "Import GRPOConfig and GRPOTrainer from the same place: "
            "both from trl, or both from fastgrpo."
        )


def _without_trls_engine(args: Any) -> dict[str, Any]:
    """The changes to TRL's config that leave sampling to our engines.

    TRL must not start a vLLM of its own, and its `GenerationConfig` would refuse vLLM's settings.
    """
    given = configs.generation_kwargs(args)
    theirs = {name: value for name, value in given.items() if name not in OUR_NAMES}
    return {"use_vllm": False, "vllm_enable_sleep_mode": False, "generation_kwargs": theirs or None}


def _construct(
    trainer: Any,
    keywords: dict[str, Any],
    construct: Construct,
    *,
    policy: Policy | None,
    module: Any,
    changes: dict[str, Any],
) -> Policy | None:
    """Build the trainer on a copy of its config with `changes`.

    `module` is TRL's module for this trainer. Returns the trainer's own copy of `policy`.
    """
    if "tokenizer" in keywords and keywords.get("processing_class") is None:  # its former name
        keywords["processing_class"] = keywords.pop("tokenizer")
    args = keywords["args"]
    if policy is None:
        with loading_as_we_do():
            keywords["args"] = configs.changed(args, changes)
            construct(**keywords)
        return None

    # Left to itself, TRL would load a tokenizer without a chat template that the user has just set.
    if keywords.get("processing_class") is None:
        keywords["processing_class"] = policy.tokenizer
    processor = keywords["processing_class"]
    tokenizer = getattr(processor, "tokenizer", processor)
    policy = prepare.policy_for_trainer(policy, tokenizer, args)
    keywords["args"] = configs.changed(args, changes | _following_model(policy, args))
    shims.use_one_gpu(keywords["args"])
    with loading_as_we_do(), weights_left_alone(keywords["model"], module):
        construct(**keywords)
    trainer.train = partial(_train, trainer)
    shims.ensure_loss_scaling(trainer.accelerator)
    return policy


def _train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    prepare.keep_trainable_in_fp32(trainer.model)
    with shims.forward_restored(trainer.model):
        return type(trainer).train(trainer, *args, **kwargs)


def _following_model(policy: Policy, args: Any) -> dict[str, Any]:
    """The changes to a config for the precision and checkpointing that the model was loaded for."""
    changes: dict[str, Any] = prepare.precision_flags(policy)
    checkpointing = _checkpointing(args, policy)
    if checkpointing is not None:
        changes |= dict.fromkeys(shims.CHECKPOINTING_FIELDS, bool(checkpointing))
    # The reentrant kind gives an adapter no gradient unless the embeddings have one.
    options = args.gradient_checkpointing_kwargs or {"use_reentrant": False}
    changes["gradient_checkpointing_kwargs"] = options
    return changes


def _checkpointing(args: Any, policy: Policy) -> Checkpointing:
    """The user's choice, made in the config or at load. TRL's default does not count as one."""
    given = None
    for name in shims.CHECKPOINTING_FIELDS:
        if configs.was_given(args, name):
            given = getattr(args, name)
            break
    return resolved_checkpointing(policy.checkpointing, given)


def _new_policy(trainer: Any, *, uses_vllm: bool) -> Policy:
    """A policy that follows the trainer's settings. It is not attached to the model."""
    base = base_model(trainer.model)
    args = trainer.args
    dtype = None
    if trainer.accelerator.native_amp or trainer.is_deepspeed_enabled:
        dtype = asked_dtype(args)
    policy = Policy(base, trainer.processing_class, dtype or base.dtype, context_limit(base.config))
    policy.partitioned = coverage.zero_stage(args) == 3
    if uses_vllm:
        policy.max_seq_length = (
            getattr(args, "vllm_max_model_length", None)
            or getattr(args, "vllm_max_model_len", None)
            or policy.max_seq_length
        )
        policy.vllm = VllmSettings()
    return policy
