"""How the weights are updated, and when training stops."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

# For a run that is given no rate and cannot choose one, as with an optimizer other than AdamW.
ADAPTER_LEARNING_RATE = 1e-5
WHOLE_MODEL_LEARNING_RATE = 1e-6


@dataclass
class LearningSettings:
    recipe: Annotated[Literal["auto", "fast", "trl"], Trait.FIXED | Trait.CARD] = option(
        "auto",
        "auto, fast to train on half of each group, or trl for TRL's defaults. Those that "
        "you give win.",
    )
    # `GRPOConfig` replaces None by a number.
    learning_rate: Annotated[float, Field(ge=0), Trait.OPTIMIZER | Trait.CARD] = option(
        None, "The initial learning rate. By default, the run chooses one for each step."
    )
    detect_collapse: Annotated[bool, Trait.READ_AT_START] = option(
        True, "Keep the last good weights, and test the model against them when it seems worse."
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
