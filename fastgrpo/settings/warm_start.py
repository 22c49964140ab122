"""The supervised warm-up that `fastgrpo train` can run before GRPO."""

from dataclasses import dataclass
from typing import Annotated

from fastgrpo.settings.declaring import Trait, option


@dataclass
class WarmStartSettings:
    warm_start_data: Annotated[str | None, Trait.PATH | Trait.CARD] = option(
        None, "Prompts with worked answers, for a supervised warm-up before GRPO."
    )
    warm_start_steps: int = option(30, "The steps of that warm-up, with 8 rows in each.")
    warm_start_learning_rate: float | None = option(
        None, "Its learning rate (default: 3e-4, or 2e-5 for all weights)."
    )
