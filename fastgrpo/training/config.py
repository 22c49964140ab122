"""`GRPOConfig`, the flat way to give the trainer's settings. `fastgrpo.settings` declares them."""

import dataclasses
import difflib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from fastgrpo.engine.params import SamplingParams, sampling_of, sampling_overrides
from fastgrpo.patches import launch
from fastgrpo.patches.trainer import (
    CHECKPOINTING_FIELDS,
    HAS_WARMUP_RATIO,
    keep_tokens_out_of_pickles,
    warmup_steps,
)
from fastgrpo.policy.precision import default_device, has_bf16
from fastgrpo.settings import transformers_fields
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.declaring import Derived, Setting, Trait, declared, option, validate
from fastgrpo.settings.learning import ADAPTER_LEARNING_RATE, WHOLE_MODEL_LEARNING_RATE
from fastgrpo.training.recipes import RECIPES

logger = logging.getLogger(__name__)

_PROMPTS_IN_A_STEP = 4
# Scripts for TRL multiply its default device batch by these.
_OTHER_BATCH_SIZES = (
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
)
_STEPS_BETWEEN_EVALUATIONS = 10
_STEPS_BETWEEN_EVALUATIONS_TO_STOP_EARLY = 20


@dataclass
class GRPOConfig(TrainingSettings, TrainingArguments):
    """The settings of `GRPOTrainer`, on top of transformers' `TrainingArguments`.

    A field that TRL has means what it means there.
    """

    if not HAS_WARMUP_RATIO:
        warmup_ratio: Annotated[float | None, Trait.FIXED] = option(
            None, "The share of the steps over which the learning rate rises."
        )

    _has_own_learning_rate = True  # for a config from an old pickle
    _is_default_rate_fixed = False

    def __new__(cls, *positional: Any, **keywords: Any) -> "GRPOConfig":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise TypeError(_describe_unknown(name, known))
        config = super().__new__(cls)
        # A dataclass cannot tell a default from the same value given by the user, so this notes it.
        given = dict(zip(known, positional, strict=False)) | keywords
        config._given = {name for name, value in given.items() if value is not None}
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate":
            self._has_own_learning_rate = not isinstance(value, Derived | None)
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        self._follow_recipe()
        self._derive_defaults()
        self.check()
        self._follow_device()
        launch.prepare(on_cpu=self.use_cpu)

        # transformers turns an unset value into False, and we need to tell the two apart.
        checkpointing = self.requested_checkpointing
        for name in CHECKPOINTING_FIELDS:
            setattr(self, name, False)
        TrainingArguments.__post_init__(self)
        for name in CHECKPOINTING_FIELDS:
            setattr(self, name, checkpointing)
        keep_tokens_out_of_pickles(self)
        self.sampling_params(self.num_generations)
        names = ("recipe", "per_device_train_batch_size", "lr_scheduler_type")
        self._defaults = {name: getattr(self, name) for name in names if name not in self._given}

    @property
    def has_own_learning_rate(self) -> bool:
        """Whether a rate was given or assigned. If not, the field holds a default."""
        return self._has_own_learning_rate

    @property
    def chooses_learning_rate(self) -> bool:
        """If so, `learning_rate` is only the unit of the schedule. The rule is made for AdamW."""
        if self.has_own_learning_rate or self._is_default_rate_fixed:
            return False
        optimizer = OptimizerNames(self.optim).value.removeprefix("paged_")
        return optimizer.startswith("adamw") and "learning_rate" not in RECIPES[self.recipe]

    def learning_rate_for(self, has_adapter: bool) -> float:
        """The user's own rate, or else the default for an adapter or for a whole model."""
        if self.has_own_learning_rate:
            return self.learning_rate
        default = ADAPTER_LEARNING_RATE if has_adapter else WHOLE_MODEL_LEARNING_RATE
        return RECIPES.get(self.recipe, {}).get("learning_rate", default)

    def is_left_alone(self, name: str) -> bool:
        """Whether the recipe, the batch size or the schedule was neither given nor assigned."""
        return name in self._defaults and getattr(self, name) == self._defaults[name]

    def take_defaults_of(self, given: "GRPOConfig", *, has_adapter: bool) -> None:
        """For a trainer's own copy of `given`, to which every field was passed."""
        names = filter(given.is_left_alone, given._defaults)
        self._defaults = {name: getattr(self, name) for name in names}
        if given.has_other_batch_sizes:
            self._defaults.pop("per_device_train_batch_size", None)
        if not given.has_own_learning_rate:
            self.learning_rate = given.learning_rate_for(has_adapter)
            self._has_own_learning_rate = False

    def fix_default_learning_rate(self, rate: float) -> None:
        """The run will not choose its rate, and this one is not the user's own either."""
        self.learning_rate = rate
        self._has_own_learning_rate = False
        self._is_default_rate_fixed = True

    @property
    def has_other_batch_sizes(self) -> bool:
        settings = declared(TrainingSettings)
        return any(getattr(self, name) != settings[name].default for name in _OTHER_BATCH_SIZES)

    @property
    def requested_checkpointing(self) -> bool | None:
        for name in CHECKPOINTING_FIELDS:
            if getattr(self, name) is not None:
                return getattr(self, name)
        return None

    def sampling_params(self, n: int, **changes: Any) -> SamplingParams:
        return sampling_of(vars(self), n=n, **changes)

    def check(self) -> None:
        """Raises if a setting is not valid. The trainer asks at each step, as fields can change."""
        validate(self, declared(TrainingSettings))
        self._check_what_is_implemented()
        self.check_budget(self.max_completion_length)
        self._check_correction()
        self._check_combinations()

    def _check_what_is_implemented(self) -> None:
        for name, reason in transformers_fields.REFUSED.items():
            value = getattr(self, name, None)
            if value and value != {"use_reentrant": False}:
                raise ValueError(
                    f"fastgrpo's GRPOConfig does not implement {name!r}: {reason}. Leave it out."
                )
        sharding = launch.asked_sharding()
        if sharding:
            raise ValueError(
                f"fastgrpo's GRPOTrainer cannot run under {sharding}: "
                f"{transformers_fields.WHY_NO_SHARDING}. Launch without it."
            )

    def _check_correction(self) -> None:
        low = self.vllm_importance_sampling_clip_min or 0
        high = self.vllm_importance_sampling_clip_max
        if high is not None and not high > low:
            raise ValueError(
                f"vllm_importance_sampling_clip_max={high!r} must be above clip_min, and above 0."
            )
        if self.max_staleness and not self.vllm_importance_sampling_correction:
            raise ValueError(
                f"max_staleness={self.max_staleness} trains on completions from older weights, "
                "which needs vllm_importance_sampling_correction. Leave that True, or set "
                "max_staleness=0."
            )

    def _check_combinations(self) -> None:
        twins = {"temperature": "temperature", "max_completion_length": "max_tokens"}
        for name, in_vllm in twins.items():
            value = getattr(self, name)
            if self.vllm_sampling_params.get(in_vllm, value) != value:
                raise ValueError(
                    f"{name}={value!r} differs from {in_vllm} in vllm_sampling_params. "
                    "Set only one."
                )
        if self.generation_batch_size and self.steps_per_generation:
            raise ValueError(
                "generation_batch_size and steps_per_generation say the same thing. Set only one "
                "of them."
            )
        if (self.num_generations_trained or 0) > self.num_generations:
            raise ValueError(
                f"num_generations_trained={self.num_generations_trained} is more than the "
                f"{self.num_generations} that are sampled. Lower it, or raise num_generations."
            )
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("loss_type='dr_grpo' divides by max_completion_length. Set it.")

    def _follow_recipe(self) -> None:
        self._given: set[str]
        for name, value in RECIPES.get(self.recipe, {}).items():
            if name not in self._given and name != "learning_rate":
                setattr(self, name, value)
        if not self.has_own_learning_rate:
            self.learning_rate = Derived(self.learning_rate_for(has_adapter=True))
        group_size = declared(TrainingSettings)["num_generations"].checked(self.num_generations)
        if self.recipe == "fast" and self.num_generations_trained is None:
            self.num_generations_trained: int | None = max(group_size // 2, 2)
        if self.per_device_train_batch_size is None:
            self.per_device_train_batch_size: int = _PROMPTS_IN_A_STEP * group_size
            if self.has_other_batch_sizes:
                self.per_device_train_batch_size = RECIPES["trl"]["per_device_train_batch_size"]

    def _derive_defaults(self) -> None:
        """Sets the fields that follow from others."""
        for name in ("output_dir", "save_steps"):  # transformers lets these be None.
            if getattr(self, name) is None:
                setattr(self, name, declared(TrainingSettings)[name].default)
        if self.epsilon_high is None and self.loss_type == "cispo":
            self.epsilon_high = 5.0
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap
        if self.early_stopping_patience is not None:
            self._keep_the_best()
        if self.eval_strategy == "steps":
            self._space_evaluations()

        self.metric_for_best_model: str | None
        is_ranked = self.load_best_model_at_end or self.lr_scheduler_type == "reduce_lr_on_plateau"
        if is_ranked and self.metric_for_best_model is None:
            # transformers would take the loss, which here is rounding noise.
            self.metric_for_best_model = "reward"
        if not HAS_WARMUP_RATIO:
            self.warmup_steps: float = warmup_steps(self.warmup_steps, self.warmup_ratio)

        # It is kept as a dict, so that a checkpoint's copy of this config opens without vLLM.
        overrides = sampling_overrides(self.vllm_sampling_params)
        self.vllm_sampling_params = overrides
        self.temperature = overrides.get("temperature", self.temperature)
        self.max_completion_length = overrides.get("max_tokens", self.max_completion_length)

    def _keep_the_best(self) -> None:
        """Any evaluation may be the best, so each needs a checkpoint."""
        self.load_best_model_at_end = True
        self.eval_strategy: Any
        if self.eval_strategy == "no":
            self.eval_strategy = "steps"
        self.eval_steps: float = self.eval_steps or _STEPS_BETWEEN_EVALUATIONS_TO_STOP_EARLY
        self.save_strategy = self.eval_strategy
        self.save_steps: float = self.eval_steps
        self.save_total_limit: int = self.save_total_limit or 2

    def _space_evaluations(self) -> None:
        """transformers would evaluate at every log, and refuse to save between evaluations."""
        if not self.eval_steps and "logging_steps" not in self._given:
            self.eval_steps = _STEPS_BETWEEN_EVALUATIONS
        interval = self.eval_steps or self.logging_steps
        if self.load_best_model_at_end and "save_steps" not in self._given and interval >= 1:
            self.save_steps = math.ceil(self.save_steps / interval) * interval

    def _follow_device(self) -> None:
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()
        if self.use_cpu:
            self.dataloader_pin_memory = False
        elif self.bf16 and not has_bf16(default_device()):
            logger.warning("fastgrpo: this GPU has no bfloat16, so bf16=True becomes fp16=True.")
            self.bf16: bool = False
            self.fp16 = True


def _describe_unknown(name: str, known: list[str]) -> str:
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    advice = "Leave it out."
    if similar:
        advice = f"Did you mean {similar[0]!r}? If not, leave it out."
    return f"fastgrpo's GRPOConfig does not implement {name!r}. {advice}"


def _all_settings() -> dict[str, Setting]:
    settings = dict(declared(TrainingSettings))
    for field in dataclasses.fields(GRPOConfig):
        if field.init and field.name not in settings:
            settings[field.name] = transformers_fields.as_setting(field)
    return settings


# Every keyword of `GRPOConfig`, with the installed release of transformers.
CONFIG_SETTINGS: Mapping[str, Setting] = _all_settings()
