"""Sets TRL's trainers up around our scoring and engines."""

import copy
import logging
import traceback
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from accelerate.utils import gather_object

from fastgrpo.engine.params import sampling_overrides
from fastgrpo.episodes.prompts import warn_of_overlap
from fastgrpo.patches import trainer as shims
from fastgrpo.patches.architecture import context_limit
from fastgrpo.patches.loading import loading_as_we_do
from fastgrpo.patches.trl import configs, generation, modules, rehearsal, scoring
from fastgrpo.patches.trl.construction import field_names, weights_left_alone
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy import fast_paths, prepare
from fastgrpo.policy.memory import Checkpointing, resolved_checkpointing
from fastgrpo.policy.policy import Policy, VllmSettings
from fastgrpo.policy.precision import asked_dtype
from fastgrpo.policy.scoring import Scorer
from fastgrpo.policy.serving import vllm_engine
from fastgrpo.runs.run_logger import RunLogger
from fastgrpo.trl_bridge import coverage
from fastgrpo.trl_bridge.prompts import as_dataset, without_long_prompts
from fastgrpo.trl_bridge.protection import Protection
from fastgrpo.trl_bridge.rewards import with_own_arguments
from fastgrpo.trl_bridge.sampler import OUR_NAMES, TrlSampler
from fastgrpo.trl_bridge.scorer import LockstepScorer, TrlScorer
from fastgrpo.trl_bridge.seams import Seams, TrlReleaseError, rehearsed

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
        keywords["metric_for_best_model"] = (
            "reward"  # transformers would take the loss, which is rounding noise.
        )
    configs.build_grpo(
        config, keywords, construct, sampling_overrides(keywords.pop("vllm_sampling_params", None))
    )


def build_sft(trainer: Any, keywords: dict[str, Any], construct: Construct) -> None:
    config_class = modules.sft().SFTConfig
    moved = {name: keywords.pop(name) for name in _MOVED_TO_SFT_CONFIG if name in keywords}
    args = keywords.get("args") or config_class(output_dir="trainer_output")
    if moved and not isinstance(args, config_class):
        shared = field_names(args) & field_names(config_class)
        args = config_class(
            **{name: getattr(args, name) for name in shared if not name.startswith("_")}
        )
    _construct(
        trainer,
        keywords | {"args": args},
        construct,
        modules.sft(),
        configs.sft_spelling(args, moved),
    )


def build_grpo(trainer: Any, keywords: dict[str, Any], construct: Construct) -> None:
    try:
        _build_grpo(trainer, keywords, construct)
    except AttributeError as error:
        is_about_trl = error.obj is trainer or isinstance(error.obj, modules.grpo().GRPOConfig)
        if is_about_trl and _was_raised_by_us(error):
            raise TrlReleaseError(f"its {type(error.obj).__name__} has no {error.name}") from error
        raise


def _was_raised_by_us(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].startswith("fastgrpo.")


def _build_grpo(trainer: Any, keywords: dict[str, Any], construct: Construct) -> None:
    model, args = (
        keywords.get("model"),
        keywords.get("args") or modules.grpo().GRPOConfig(output_dir="trainer_output"),
    )
    if model is None:
        raise TypeError("GRPOTrainer needs a model. Pass one, or its name, as the first argument.")
    if not isinstance(args, modules.grpo().GRPOConfig):
        raise TypeError(
            f"args is a {type(args).__module__}.{type(args).__name__}. "
            "Import GRPOConfig and GRPOTrainer from the same place: both from trl, or both from fastgrpo."
        )
    obstacle = coverage.model_obstacle(model, keywords.get("processing_class"), args)
    not_sampling = obstacle or coverage.sampling_obstacle(
        args, is_ours=Policy.find(model) is not None
    )
    if not_sampling and getattr(args, "vllm_sampling_params", None):
        raise ValueError(
            f"vllm_sampling_params needs fastgrpo's engines, and {not_sampling}. Leave one of them out."
        )

    # TRL must not start a vLLM of its own, and its GenerationConfig would refuse vLLM's sampling settings.
    theirs = {
        name: value for name, value in _generation_kwargs(args).items() if name not in OUR_NAMES
    }
    no_engine = {
        "use_vllm": False,
        "vllm_enable_sleep_mode": False,
        "generation_kwargs": theirs or None,
    }
    changes = {} if not_sampling else no_engine
    data = {
        name: as_dataset(keywords[name])
        for name in ("train_dataset", "eval_dataset")
        if name in keywords
    }
    if Policy.find(model):
        prepare.check_quantisation(model)
    loaded = _construct(
        trainer, keywords | data | {"args": args}, construct, modules.grpo(), changes
    )
    trainer.reward_funcs = list(map(with_own_arguments, trainer.reward_funcs))
    trainer.add_callback(RunLogger())
    Protection(trainer, loaded)
    warn_of_overlap(keywords.get("train_dataset"), keywords.get("eval_dataset"))
    without_long_prompts(trainer, loaded.max_seq_length if loaded else None)

    # A model that was given by name can only now be looked at.
    if obstacle := obstacle or coverage.model_obstacle(
        trainer.model, trainer.processing_class, trainer.args
    ):
        logger.warning("fastgrpo: TRL's own code runs this trainer, since %s.", obstacle)
        return
    if coverage.zero_stage(args) is None:
        policy = loaded or _policy_for(trainer, uses_vllm=args.use_vllm and not not_sampling)
        prepare.check_gradient_flows(policy)
    else:  # DeepSpeed will cast the weights, and may partition them.
        policy = _policy_for(trainer, uses_vllm=False)
    _attach_seams(trainer, policy, args, not_sampling)


def _construct(
    trainer: Any,
    keywords: dict[str, Any],
    construct: Construct,
    module: Any,
    changes: dict[str, Any],
) -> Policy | None:
    """Build the trainer on a copy of its config with `changes`. Returns its policy, if the model is one of ours."""
    if "tokenizer" in keywords and keywords.get("processing_class") is None:  # its former name
        keywords["processing_class"] = keywords.pop("tokenizer")
    args = keywords["args"]
    if (policy := Policy.find(keywords.get("model"))) is None:
        with loading_as_we_do():
            construct(**keywords | {"args": configs.changed(args, changes)})
        return None

    # Left to itself, TRL would load a tokenizer without the chat template that the user has just set.
    if keywords.get("processing_class") is None:
        keywords["processing_class"] = policy.tokenizer
    tokenizer = getattr(keywords["processing_class"], "tokenizer", keywords["processing_class"])
    policy = prepare.policy_for_trainer(policy, tokenizer, args)
    args = configs.changed(args, changes | _following_model(policy, args))
    shims.use_one_gpu(args)
    with loading_as_we_do(), weights_left_alone(keywords["model"], module):
        construct(**keywords | {"args": args})
    trainer.train = partial(_train, trainer)
    shims.ensure_loss_scaling(trainer.accelerator)
    return policy


def _train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    prepare.keep_trainable_in_fp32(trainer.model)
    with shims.forward_restored(trainer.model):
        return type(trainer).train(trainer, *args, **kwargs)


def _following_model(policy: Policy, args: Any) -> dict[str, Any]:
    """The precision and the checkpointing that the model was loaded for."""
    changes: dict[str, Any] = prepare.precision_flags(policy)
    if (checkpointing := _checkpointing(args, policy)) is not None:
        changes |= dict.fromkeys(shims.CHECKPOINTING_FIELDS, bool(checkpointing))
    # The reentrant kind gives an adapter no gradient unless the embeddings have one.
    return changes | {
        "gradient_checkpointing_kwargs": args.gradient_checkpointing_kwargs
        or {"use_reentrant": False}
    }


def _checkpointing(args: Any, policy: Policy) -> Checkpointing:
    """The user's choice, made in the config or at load. A default of TRL's does not count as one."""
    given = (
        getattr(args, name) for name in shims.CHECKPOINTING_FIELDS if configs.was_given(args, name)
    )
    return resolved_checkpointing(policy.checkpointing, next(given, None))


def _policy_for(trainer: Any, *, uses_vllm: bool) -> Policy:
    """Settings for a model that we didn't load. Only the trainer holds them, so the model is left as it was."""
    base, args = base_model(trainer.model), trainer.args
    is_mixed = trainer.accelerator.native_amp or trainer.is_deepspeed_enabled
    dtype = (asked_dtype(args) if is_mixed else None) or base.dtype
    policy = Policy(base, trainer.processing_class, dtype, context_limit(base.config))
    policy.partitioned = coverage.zero_stage(args) == 3
    if uses_vllm:
        lengths = (
            getattr(args, name, None) for name in ("vllm_max_model_length", "vllm_max_model_len")
        )
        policy.max_seq_length = next(filter(None, lengths), policy.max_seq_length)
        policy.vllm = VllmSettings()
    return policy


def _attach_seams(trainer: Any, policy: Policy, asked: Any, not_sampling: str | None) -> None:
    """`asked` is the user's own config, and `not_sampling` the reason why our engines cannot serve it."""
    checkpointing = _checkpointing(asked, policy)
    is_deepspeed = coverage.zero_stage(asked) is not None
    scorer = _scorer(trainer, policy, checkpointing)
    keeps_groups = (
        bool(scorer)
        and (is_deepspeed or fast_paths.packs(policy))
        and coverage.order_is_free(trainer)
    )
    if not_sampling:
        logger.warning("fastgrpo: TRL's own generation runs, since %s.", not_sampling)
        seams = Seams(None, scorer, keeps_groups)
    else:
        seams = Seams(_sampler(trainer, policy, asked), scorer, keeps_groups)
        if (
            scorer or not is_deepspeed
        ):  # TRL's own scoring would run the model, which DeepSpeed has not placed yet.
            seams = rehearsed(trainer, seams)
    seams.attach(trainer)
    if seams.sampler:
        vllm_engine(policy, training=True)
    # Our scoring releases an engine whose memory it needs. vLLM keeps its graphs even when it is released.
    plans_the_update = (
        seams.scorer is not None and coverage.has_usual_loss(trainer) and not is_deepspeed
    )
    if seams.sampler and plans_the_update and policy.device.type == "cuda" and not policy.uses_vllm:
        trainer.train = update_wrapper(
            partial(_with_one_engine, seams.sampler, trainer.train), trainer.train
        )
    if seams.keeps_groups and not is_deepspeed:
        # Ranks that took different numbers of micro-batches would wait for each other for ever.
        most_tokens = min(gather_object([Scorer(policy).plan(checkpointing).most_tokens]))
        _one_group_a_batch(trainer, most_tokens, policy.max_seq_length)


def _with_one_engine(
    sampler: TrlSampler, train: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with sampler.keeping_its_engine():
        return train(*args, **kwargs)


def _scorer(trainer: Any, policy: Policy, checkpointing: Checkpointing) -> scoring.ScoreRows | None:
    if obstacle := coverage.scoring_obstacle(trainer, policy.model.config):
        logger.warning("fastgrpo: TRL's own scoring runs, since %s.", obstacle)
        return None
    stage = coverage.zero_stage(trainer.args)
    if stage is None:
        scorer = TrlScorer(trainer, policy, checkpointing)
        return scorer if scorer.is_correct(trainer.model) else None
    if stage == 3:
        logger.warning(
            "fastgrpo: the model's own layers run, since ZeRO-3 gathers a weight only for its module."
        )
    recomputes = any(getattr(trainer.args, name) for name in shims.CHECKPOINTING_FIELDS)
    return LockstepScorer(trainer, policy, recomputes).first_call


def _one_group_a_batch(trainer: Any, most_tokens: int, max_seq_length: int) -> None:
    """If memory allows, run a prompt's completions together to share it, and lower the accumulation steps to match."""
    args = trainer.args
    factor, rest = divmod(args.num_generations, args.per_device_train_batch_size)
    completion = args.max_completion_length or max_seq_length
    prompt = getattr(args, "max_prompt_length", None) or min(
        max_seq_length, 4 * completion
    )  # a generous guess
    fits = prompt + args.num_generations * completion <= most_tokens
    if factor > 1 and not rest and args.steps_per_generation % factor == 0 and fits:
        args = trainer.args = copy.copy(args)
        args.per_device_train_batch_size *= factor
        args.gradient_accumulation_steps //= factor
        args.steps_per_generation //= factor
        shims.note_batch_size(trainer)


def _sampler(trainer: Any, policy: Policy, asked: Any) -> TrlSampler:
    if asked.use_vllm and not policy.uses_vllm:
        logger.warning(
            "fastgrpo: the built-in engine samples. For vLLM, load the model with engine='vllm'."
        )
    if asked.use_vllm and not hasattr(asked, "top_k"):
        trainer.generation_config.top_k = (
            None  # transformers' default, which vLLM would not have had
        )

    exact = generation.takes_exact_completions(trainer)
    if asked.use_vllm and not exact:
        if rehearsal.has_rollout_func(trainer):
            raise TrlReleaseError(
                "it does not find where this release would give vLLM to rollout_func"
            )
        if getattr(asked, "vllm_importance_sampling_correction", False):
            logger.warning(
                "fastgrpo: this TRL cannot be given the engine's log-probs, so it does not correct for vLLM."
            )
    overrides = {
        name: value for name, value in _generation_kwargs(asked).items() if name in OUR_NAMES
    }
    overrides |= getattr(asked, "vllm_sampling_params", None) or {}
    return TrlSampler(policy, overrides, exact, stands_in_for_vllm=asked.use_vllm and exact)


def _generation_kwargs(args: Any) -> dict[str, Any]:
    return getattr(args, "generation_kwargs", None) or {}
