"""`GRPOConfig`. A field that TRL has means what it means there, with TRL's default."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from fastgrpo.engine.params import SamplingParams, sampling_overrides
from fastgrpo.patches import launch
from fastgrpo.patches.trainer import (
    CHECKPOINTING_FIELDS,
    HAS_WARMUP_RATIO,
    keep_tokens_out_of_pickles,
    warmup_steps,
)
from fastgrpo.policy.precision import default_device, has_bf16
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training.recipes import RECIPES

logger = logging.getLogger(__name__)

_CHOICES = {
    "recipe": tuple(RECIPES),
    "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo"),
    "importance_sampling_level": ("token", "sequence"),
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "kl_estimator": ("k3", "exact"),
    "vllm_importance_sampling_mode": (
        "token_truncate",
        "token_mask",
        "sequence_truncate",
        "sequence_mask",
    ),
}
_AT_LEAST = {
    "num_generations": 2,
    "num_generations_eval": 1,
    "num_iterations": 1,
    "steps_per_generation": 1,
    "generation_batch_size": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "max_prompt_length": 1,
    "max_completion_length": 1,
    "max_tokens_per_batch": 1,
    "max_staleness": 0,
    "early_stopping_patience": 1,
    "flat_group_retries": 0,
    "probe_generations": 2,
    "beta": 0,
    "router_aux_loss_coef": 0,
    "epsilon": 0,
    "epsilon_high": 0,
}
_STEPS_BETWEEN_EVALUATIONS = 20
_WHOLE_NUMBERS = ("max_staleness", "flat_group_retries", "probe_generations")
_ABOVE_ZERO = ("temperature", "delta", "sapo_temperature_pos", "sapo_temperature_neg")
_SET_BY_THE_TRAINER = {"n", "temperature", "max_tokens", "seed"}
_SHARDING = (
    "it needs the same micro-batches on every rank, and here each rank makes its own. For a model too big "
    "for one GPU, call fastgrpo.patch() and use TRL's GRPOTrainer with DeepSpeed"
)
# Fields of TrainingArguments that this trainer would have to ignore, each with the way out.
_REFUSED = {
    "deepspeed": _SHARDING,
    "fsdp": _SHARDING,
    "auto_find_batch_size": "micro-batches already follow free memory, or max_tokens_per_batch",
    "torch_compile": "packed batches change shape at every step",
    "use_liger_kernel": "the head is already fused",
    "label_smoothing_factor": "GRPO has no labels",
    "remove_unused_columns": "every column goes to the reward functions",
    "dataloader_num_workers": "prompts are read in the training process",
    "gradient_checkpointing_kwargs": "checkpointing is always the non-reentrant kind",
    "activation_checkpointing_kwargs": "checkpointing is always the non-reentrant kind",
}


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def extra_sampling(generation_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    extra = dict(generation_kwargs or {})
    allowed = {field.name for field in dataclasses.fields(SamplingParams)} - _SET_BY_THE_TRAINER
    if unknown := sorted(extra.keys() - allowed):
        raise ValueError(
            f"generation_kwargs cannot set {unknown[0]!r}. It takes {', '.join(sorted(allowed))}."
        )
    return extra


@dataclass
class GRPOConfig(TrainingArguments):
    """The settings of `GRPOTrainer`, on top of transformers' `TrainingArguments`."""

    learning_rate: float = option(
        1e-6, "The initial learning rate. A LoRA adapter wants 1e-5 to 5e-4."
    )
    logging_steps: float = option(10, "Log every this many optimizer steps.")
    remove_unused_columns: bool = option(False, "Must stay False.")
    gradient_checkpointing: bool | None = option(
        None, "Recompute layers in backward. By default, as set at load."
    )
    overwrite_output_dir: bool = option(
        False, "Delete an earlier run's checkpoints, once a step has worked."
    )

    if not HAS_WARMUP_RATIO:
        warmup_ratio: float | None = option(
            None, "The share of the steps over which the learning rate rises."
        )

    num_generations: int = option(8, "Completions for each prompt.")
    num_generations_eval: int | None = option(None, "Completions for each prompt in evaluation.")
    max_prompt_length: int | None = option(None, "Skip prompts of more tokens than this.")
    max_completion_length: int | None = option(512, "The most tokens in a completion.")
    shuffle_dataset: bool = option(True, "Shuffle the training prompts.")
    generation_batch_size: int | None = option(
        None, "Completions sampled at once (default: one optimizer step's)."
    )
    steps_per_generation: int | None = option(
        None, "Sets generation_batch_size to this many device batches."
    )
    max_tokens_per_batch: int | None = option(
        None, "Tokens in one forward pass. By default, what fits in memory."
    )

    temperature: float = option(1.0, "The temperature of sampling and of scoring.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this much probability.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 keeps all.")
    min_p: float | None = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = option(
        1.0, "Above 1, discourages tokens of the prompt and the completion so far."
    )
    generation_kwargs: dict[str, Any] | None = option(
        None, "More SamplingParams fields, such as stop."
    )
    vllm_sampling_params: Any = option(
        None, "A SamplingParams, whose changed fields override those above."
    )
    chat_template_kwargs: dict[str, Any] | None = option(None, "Keywords for apply_chat_template.")
    use_vllm: bool = option(
        False, "Use a rollout_func's log-probs in the correction. It chooses no engine."
    )
    vllm_importance_sampling_correction: bool = option(
        True, "Weight by the trainer's probability over the engine's."
    )
    vllm_importance_sampling_mode: str = option(
        "token_truncate", "Or token_mask, sequence_truncate, sequence_mask."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "The highest such weight.")
    vllm_importance_sampling_clip_min: float | None = option(None, "The lowest such weight.")
    vllm_importance_sampling_cap: float | None = option(
        None, "TRL's older name for the clip_max setting."
    )

    loss_type: str = option("dapo", "grpo, dapo, dr_grpo, bnpo, cispo or sapo.")
    importance_sampling_level: str = option("token", "token, or sequence for GSPO.")
    num_iterations: int = option(1, "How many times each generation batch is trained on.")
    epsilon: float = option(0.2, "How far the ratio may fall before it is clipped.")
    epsilon_high: float | None = option(
        None, "How far the ratio may rise (default: epsilon). For cispo, its cap (5)."
    )
    delta: float | None = option(None, "A cap on the ratio for negative advantages too.")
    sapo_temperature_pos: float = option(
        1.0, "The sharpness of sapo's gate for positive advantages."
    )
    sapo_temperature_neg: float = option(
        1.05, "The sharpness of sapo's gate for negative advantages."
    )
    mask_truncated_completions: bool = option(
        False, "Give no gradient to completions that hit the length limit."
    )
    entropy_coef: float = option(
        0.0, "The weight of a bonus for the mean entropy, which keeps the model exploring."
    )
    top_entropy_quantile: float = option(
        1.0, "Train only on this share of the tokens, those of the highest entropy."
    )
    off_policy_mask_threshold: float | None = option(
        None, "Drop a completion of negative advantage above this mean KL."
    )
    disable_dropout: bool = option(False, "Set every dropout layer's probability to 0.")

    beta: float = option(0.0, "The weight of the KL to the policy as training began.")
    kl_estimator: str = option(
        "k3", "k3, TRL's estimate from the sampled token, or exact, over the vocabulary."
    )
    use_bias_correction_kl: bool = option(
        True, "Weight k3 by the ratio, which makes its gradient unbiased."
    )

    reward_weights: list[float] | None = option(None, "One weight for each reward function.")
    scale_rewards: str = option(
        "group", "Divide advantages by the spread of the group, of the batch, or none."
    )
    multi_objective_aggregation: str = option("sum_then_normalize", "Or normalize_then_sum.")

    log_completions: bool = option(False, "Print the latest completions with each log.")
    num_completions_to_print: int | None = option(
        None, "How many completions to print (default: all)."
    )

    recipe: str = option(
        "trl", "trl, or fast for the settings that learned soonest. Those that you give win."
    )
    max_staleness: int = option(
        0, "Sample ahead, and train on completions that were begun up to this many steps ago."
    )
    flat_group_retries: int = option(
        0, "How many other prompts may be tried for a group whose rewards are all equal."
    )
    probe_generations: int | None = option(
        None, "Sample this many first, and the rest only if their rewards differ."
    )
    skip_flat_prompts: bool = option(
        False, "Come back less often to prompts whose rewards were all equal."
    )

    max_turns: int | None = option(
        None, "The most messages of the model's in an episode with tools or an environment."
    )
    max_turn_length: int | None = option(None, "The most tokens in one of those messages.")
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of tool calls in an episode."
    )
    thinking_budget: int | None = option(
        None, "Close a thought after this many tokens, and let the model answer."
    )
    tool_timeout: float | None = option(
        60.0, "Seconds allowed for one call of a tool or of an environment."
    )
    tools_in_threads: bool = option(
        True, "Run tools and environments beside the sampling. False runs them in turn."
    )
    max_concurrent_episodes: int | None = option(
        None, "The most episodes under way at once, on each rank."
    )

    router_aux_loss_coef: float | None = option(
        None, "The weight of a mixture's balancing loss (default: the model's)."
    )
    fetch_images: bool = option(
        False, "Download the images that rows give by an http or https address."
    )
    early_stopping_patience: int | None = option(
        None,
        "Stop after this many evaluations in a row without a better held-out reward, and keep the best weights.",
    )

    def __new__(cls, *positional: Any, **keywords: Any) -> "GRPOConfig":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                similar = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
                advice = (
                    f"Did you mean {similar[0]!r}? If not, leave it out."
                    if similar
                    else "Leave it out."
                )
                raise TypeError(f"fastgrpo's GRPOConfig does not implement {name!r}. {advice}")
        config = super().__new__(cls)
        # A dataclass cannot tell a default from the same value given by the user, so that is noted here.
        given, recipe = (
            {*keywords, *known[: len(positional)]},
            RECIPES.get(keywords.get("recipe", cls.recipe), ()),
        )
        config._from_recipe = {name for name in recipe if name not in given}
        return config

    def __post_init__(self) -> None:
        self._from_recipe: set[str]
        for name in self._from_recipe:
            setattr(self, name, RECIPES[self.recipe][name])
        self.scale_rewards = {"true": "group", "false": "none"}.get(
            str(self.scale_rewards).lower(), self.scale_rewards
        )
        if self.epsilon_high is None and self.loss_type == "cispo":
            self.epsilon_high = 5.0
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap
        if self.early_stopping_patience is not None:
            self._keep_the_best()
        self.metric_for_best_model: str | None
        is_ranked = self.load_best_model_at_end or self.lr_scheduler_type == "reduce_lr_on_plateau"
        if is_ranked and self.metric_for_best_model is None:
            self.metric_for_best_model = (
                "reward"  # transformers would take the loss, which here is rounding noise.
            )
        if not HAS_WARMUP_RATIO:
            self.warmup_steps: float = warmup_steps(self.warmup_steps, self.warmup_ratio)
        # As a dict, so that a checkpoint's copy of this config opens without vLLM.
        self.vllm_sampling_params = sampling_overrides(self.vllm_sampling_params)
        self.temperature = self.vllm_sampling_params.get("temperature", self.temperature)
        self.max_completion_length = self.vllm_sampling_params.get(
            "max_tokens", self.max_completion_length
        )
        self.check()
        self._follow_device()
        launch.prepare(on_cpu=self.use_cpu)

        # transformers turns an unset value into False, and we need to tell the two apart.
        checkpointing = self.requested_checkpointing
        for name in CHECKPOINTING_FIELDS:
            setattr(self, name, False)
        super().__post_init__()
        for name in CHECKPOINTING_FIELDS:
            setattr(self, name, checkpointing)
        keep_tokens_out_of_pickles(self)
        self.sampling_params(self.num_generations)

    @property
    def has_recipes_learning_rate(self) -> bool:
        return (
            "learning_rate" in self._from_recipe
            and self.learning_rate == RECIPES[self.recipe]["learning_rate"]
        )

    @property
    def requested_checkpointing(self) -> bool | None:
        values = (getattr(self, name) for name in CHECKPOINTING_FIELDS)
        return next((value for value in values if value is not None), None)

    def sampling_params(self, n: int, **changes: Any) -> SamplingParams:
        extra = extra_sampling(self.generation_kwargs)
        settings: dict[str, Any] = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k or 0,
            "min_p": self.min_p or 0.0,
            "repetition_penalty": self.repetition_penalty,
            "max_tokens": self.max_completion_length,
        }
        return SamplingParams(n=n, **settings | extra | self.vllm_sampling_params | changes)

    def check(self) -> None:
        """Raises if a setting is not valid. The trainer asks again at each step, since fields can be assigned to."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is not implemented. Choose from {', '.join(choices)}."
                )
        for name in _WHOLE_NUMBERS:
            if not isinstance(value := getattr(self, name), int) and (
                value is not None or name != "probe_generations"
            ):
                raise ValueError(
                    f"{name}={value!r} is not a whole number. Give one, such as {name}=4."
                )
        for name, lowest in _AT_LEAST.items():
            if (value := getattr(self, name)) is not None and not value >= lowest:
                raise ValueError(f"{name}={value!r} is too small. It must be at least {lowest}.")
        for name in _ABOVE_ZERO:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name}={value!r} is too small. It must be above 0.")
        if not 0 <= self.top_entropy_quantile <= 1:
            raise ValueError(
                f"top_entropy_quantile={self.top_entropy_quantile!r} is not a share. Give 0 to 1."
            )
        for name, reason in _REFUSED.items():
            if (value := getattr(self, name, None)) and value != {"use_reentrant": False}:
                raise ValueError(
                    f"fastgrpo's GRPOConfig does not implement {name!r}: {reason}. Leave it out."
                )
        EpisodeSettings.of(self).check_budget(self.max_completion_length)
        if sharding := launch.asked_sharding():
            raise ValueError(
                f"fastgrpo's GRPOTrainer cannot run under {sharding}: {_SHARDING}. Launch without it."
            )
        low, high = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        if high is not None and not high > (low or 0):
            raise ValueError(
                f"vllm_importance_sampling_clip_max={high!r} must be above clip_min, and above 0."
            )
        if self.max_staleness and not self.vllm_importance_sampling_correction:
            raise ValueError(
                f"max_staleness={self.max_staleness} trains on completions from older weights, which needs "
                "vllm_importance_sampling_correction. Leave that True, or set max_staleness=0."
            )
        for name, field_name in (
            ("temperature", "temperature"),
            ("max_tokens", "max_completion_length"),
        ):
            if self.vllm_sampling_params.get(name, value := getattr(self, field_name)) != value:
                raise ValueError(
                    f"{field_name}={value!r} differs from {name} in vllm_sampling_params. Set only one."
                )
        if self.generation_batch_size and self.steps_per_generation:
            raise ValueError(
                "generation_batch_size and steps_per_generation say the same thing. Set only one of them."
            )
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("loss_type='dr_grpo' divides by max_completion_length. Set it.")

    def _keep_the_best(self) -> None:
        """Any evaluation may be the best, so each needs a checkpoint."""
        self.load_best_model_at_end = True
        self.eval_strategy: Any = "steps" if self.eval_strategy == "no" else self.eval_strategy
        self.eval_steps: float = self.eval_steps or _STEPS_BETWEEN_EVALUATIONS
        self.save_strategy, self.save_steps = self.eval_strategy, self.eval_steps
        self.save_total_limit: int = self.save_total_limit or 2

    def _follow_device(self) -> None:
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()
        if self.use_cpu:
            self.dataloader_pin_memory = False
        elif self.bf16 and not has_bf16(default_device()):
            logger.warning("fastgrpo: this GPU has no bfloat16, so bf16=True becomes fp16=True.")
            self.bf16: bool = False
            self.fp16 = True
