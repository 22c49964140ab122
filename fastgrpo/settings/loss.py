"""The loss: its objective, its KL term, and its correction for the engine's log-probs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

LossType = Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo"]
CorrectionMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass
class LossSettings:
    loss_type: Annotated[LossType, Trait.CARD] = option(
        "dapo", "grpo, dapo, dr_grpo, bnpo, cispo or sapo."
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "token, or sequence for GSPO."
    )
    epsilon: Annotated[float, Field(ge=0)] = option(
        0.2, "How far the ratio may fall before it is clipped."
    )
    epsilon_high: Annotated[float | None, Field(ge=0)] = option(
        None, "How far the ratio may rise (default: epsilon). For cispo, its cap (5)."
    )
    delta: Annotated[float | None, Field(gt=0)] = option(
        None, "A cap on the ratio for negative advantages too."
    )
    sapo_temperature_pos: Annotated[float, Field(gt=0)] = option(
        1.0, "The sharpness of sapo's gate for positive advantages."
    )
    sapo_temperature_neg: Annotated[float, Field(gt=0)] = option(
        1.05, "The sharpness of sapo's gate for negative advantages."
    )
    mask_truncated_completions: bool = option(
        False, "Give no gradient to completions that hit the length limit."
    )
    entropy_coef: float = option(
        0.0, "The weight of a bonus for the mean entropy, which keeps the model exploring."
    )
    top_entropy_quantile: Annotated[float, Field(ge=0, le=1)] = option(
        1.0, "Train only on this share of the tokens, those of the highest entropy."
    )
    off_policy_mask_threshold: float | None = option(
        None, "Drop a completion of negative advantage above this mean KL."
    )
    router_aux_loss_coef: Annotated[float | None, Field(ge=0), Trait.FIXED] = option(
        None, "The weight of a mixture's balancing loss (default: the model's)."
    )

    beta: Annotated[float, Field(ge=0), Trait.CARD] = option(
        0.0, "The weight of the KL to the policy as training began."
    )
    kl_estimator: Literal["k3", "exact"] = option(
        "k3", "k3, TRL's estimate from the sampled token, or exact, over the vocabulary."
    )
    use_bias_correction_kl: bool = option(
        True, "Weight k3 by the ratio, which makes its gradient unbiased."
    )

    use_vllm: Annotated[bool, Trait.UNLISTED] = option(
        False, "Use a rollout_func's log-probs in the correction. It chooses no engine."
    )
    vllm_importance_sampling_correction: bool = option(
        True, "Weight by the trainer's probability over the engine's."
    )
    vllm_importance_sampling_mode: CorrectionMode = option(
        "token_truncate", "Or token_mask, sequence_truncate, sequence_mask."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "The highest such weight.")
    vllm_importance_sampling_clip_min: float | None = option(None, "The lowest such weight.")
    vllm_importance_sampling_cap: Annotated[float | None, Trait.FIXED] = option(
        None, "TRL's older name for the clip_max setting."
    )
