"""How rewards become advantages."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fastgrpo.settings.declaring import Trait, option


def _scale_by_name(value: object) -> object:
    """TRL also takes True and False."""
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


Scale = Annotated[Literal["group", "batch", "none"], BeforeValidator(_scale_by_name)]


@dataclass
class RewardSettings:
    reward_weights: Annotated[list[float] | None, Trait.FIXED | Trait.EVAL | Trait.CARD] = option(
        None, "One weight for each reward function."
    )
    scale_rewards: Scale = option(
        "group", "Divide advantages by the spread of the group, of the batch, or none."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = option(
        "sum_then_normalize", "Or normalize_then_sum."
    )
    turn_discount: Annotated[float | None, Field(ge=0, le=1), Trait.FIXED | Trait.CARD] = option(
        None,
        "Give each turn of a game or an agent its own advantage. A later turn's reward counts "
        "this much less for each turn between: 1 counts it fully, and 0 not at all.",
    )
