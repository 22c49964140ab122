"""Chooses the scoring and the sampling for a TRL trainer that has been built, and attaches them."""

import copy
import logging
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from accelerate.utils import gather_object

from fastgrpo.patches import trainer as shims
from fastgrpo.patches.trl import configs, generation, rehearsal, scoring
from fastgrpo.policy import fast_paths
from fastgrpo.policy.memory import Checkpointing
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.policy.serving import vllm_engine
from fastgrpo.trl_bridge import coverage
from fastgrpo.trl_bridge.sampler import OUR_NAMES, TrlSampler
from fastgrpo.trl_bridge.scorer import LockstepScorer, TrlScorer
from fastgrpo.trl_bridge.seams import Seams, TrlReleaseError, rehearsed

logger = logging.getLogger(__name__)


def attach_seams(
    trainer: Any,
    policy: Policy,
    asked: Any,
    *,
    checkpointing: Checkpointing,
    sampling_obstacle: str | None,
) -> None:
    """Put our scoring and sampling behind the trainer's calls, as far as they can serve it.

    `asked` is the user's own config. `sampling_obstacle` says why our engines cannot follow it.
    """
    is_deepspeed = coverage.zero_stage(asked) is not None
    scorer = _scorer(trainer, policy, checkpointing)
    keeps_groups = False
    if scorer and (is_deepspeed or fast_paths.packs(policy)):
        keeps_groups = coverage.order_is_free(trainer)

    if sampling_obstacle:
        logger.warning("fastgrpo: TRL's own generation runs, since %s.", sampling_obstacle)
        seams = Seams(None, scorer, keeps_groups)
    else:
        seams = Seams(_sampler(trainer, policy, asked), scorer, keeps_groups)
        # In a rehearsal, TRL's own scoring would run a model that DeepSpeed has not placed yet.
        if scorer or not is_deepspeed:
            seams = rehearsed(trainer, seams)
    seams.attach(trainer)

    if seams.sampler:
        vllm_engine(policy, training=True)
    if is_deepspeed:
        return
    if seams.sampler and _can_keep_an_engine(trainer, policy, seams):
        train = partial(_with_one_engine, seams.sampler, trainer.train)
        trainer.train = update_wrapper(train, trainer.train)
    if seams.keeps_groups:
        most_tokens = Scorer(policy).plan(checkpointing).most_tokens
        # Ranks that took different numbers of micro-batches would wait for each other for ever.
        most_tokens = min(gather_object([most_tokens]))
        _one_group_a_batch(trainer, most_tokens, policy.max_seq_length)


def _scorer(trainer: Any, policy: Policy, checkpointing: Checkpointing) -> scoring.ScoreRows | None:
    obstacle = coverage.scoring_obstacle(trainer, policy.model.config)
    if obstacle:
        logger.warning("fastgrpo: TRL's own scoring runs, since %s.", obstacle)
        return None
    stage = coverage.zero_stage(trainer.args)
    if stage is None:
        scorer = TrlScorer(trainer, policy, checkpointing)
        if scorer.is_correct(trainer.model):
            return scorer
        return None
    if stage == 3:
        logger.warning(
            "fastgrpo: the model's own layers run, "
            "since ZeRO-3 gathers a weight only for its module."
        )
    recomputes = any(getattr(trainer.args, name) for name in shims.CHECKPOINTING_FIELDS)
    return LockstepScorer(trainer, policy, recomputes).first_call


def _sampler(trainer: Any, policy: Policy, asked: Any) -> TrlSampler:
    if asked.use_vllm and not policy.uses_vllm:
        logger.warning(
            "fastgrpo: the built-in engine samples. For vLLM, load the model with engine='vllm'."
        )
    if asked.use_vllm and not hasattr(asked, "top_k"):
        # The value there is transformers' default, which vLLM would not have used.
        trainer.generation_config.top_k = None

    exact = generation.takes_exact_completions(trainer)
    if asked.use_vllm and not exact:
        if rehearsal.has_rollout_func(trainer):
            raise TrlReleaseError(
                "it does not find where this release would give vLLM to rollout_func"
            )
        if getattr(asked, "vllm_importance_sampling_correction", False):
            logger.warning(
                "fastgrpo: this TRL cannot be given the engine's log-probs, "
                "so it does not correct for vLLM."
            )
    given = configs.generation_kwargs(asked)
    overrides = {name: value for name, value in given.items() if name in OUR_NAMES}
    overrides |= getattr(asked, "vllm_sampling_params", None) or {}
    return TrlSampler(policy, overrides, exact, stands_in_for_vllm=asked.use_vllm and exact)


def _can_keep_an_engine(trainer: Any, policy: Policy, seams: Seams) -> bool:
    """Whether one engine should last for the whole of `train`.

    Only our scoring releases an engine when the update needs its memory. vLLM gains nothing, since
    it keeps its graphs anyway.
    """
    plans_the_update = seams.scorer is not None and coverage.has_usual_loss(trainer)
    return plans_the_update and policy.device.type == "cuda" and not policy.uses_vllm


def _with_one_engine(
    sampler: TrlSampler, train: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with sampler.keeping_its_engine():
        return train(*args, **kwargs)


def _one_group_a_batch(trainer: Any, most_tokens: int, max_seq_length: int) -> None:
    """If memory allows, run a prompt's completions together, so that the prompt is run only once.

    The batch grows to a whole group, and the accumulation steps shrink to match.
    """
    args = trainer.args
    factor, rest = divmod(args.num_generations, args.per_device_train_batch_size)
    completion = args.max_completion_length or max_seq_length
    generous_guess = min(max_seq_length, 4 * completion)
    prompt = getattr(args, "max_prompt_length", None) or generous_guess
    fits = prompt + args.num_generations * completion <= most_tokens
    if factor > 1 and not rest and args.steps_per_generation % factor == 0 and fits:
        args = copy.copy(args)
        args.per_device_train_batch_size *= factor
        args.gradient_accumulation_steps //= factor
        args.steps_per_generation //= factor
        trainer.args = args
        shims.note_batch_size(trainer)
