"""How the weights are updated, and when training stops."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

ADAPTER_LEARNING_RATE = 1e-5
WHOLE_MODEL_LEARNING_RATE = 1e-6


@dataclass
class LearningSettings:
    recipe: Annotated[Literal["trl", "fast"], Trait.FIXED | Trait.CARD] = option(
        "trl", "trl, or fast for the settings that learned soonest. Those that you give win."
    )
    # `GRPOConfig` replaces None by a number.
    learning_rate: Annotated[float, Field(ge=0), Trait.OPTIMIZER | Trait.CARD] = option(
        None,
        "The initial learning rate (default: 1e-5 or the recipe's for an adapter, and 1e-6 for a "
        "whole model).",
    )
    early_stopping_patience: Annotated[int | None, Field(ge=1)] = option(
        None,
        "Stop after this many evaluations in a row without a better held-out reward, and keep the "
        "best weights.",
    )
    disable_dropout: Annotated[bool, Trait.FIXED] = option(
        False, "Set every dropout layer's probability to 0."
    )
    gradient_checkpointing: Annotated[bool | None, Trait.FIXED] = option(
        None, "Recompute layers in backward. By default, as set at load."
    )
