"""Help for a model that is never right by itself."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option


@dataclass
class TeachingSettings:
    hint_column: Annotated[str | None, Trait.FIXED | Trait.CARD] = option(
        None, "A column of worked solutions. A prompt that fails is sampled from the start of one."
    )
    hint_pass_reward: Annotated[float, Field(allow_inf_nan=False)] = option(
        1.0, "For hints, the lowest value of the first reward function that counts as a pass."
    )
    teacher_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = option(
        1.0, "The weight of each token's KL to the teacher, beside its advantage."
    )
    teacher_tokens: Annotated[int | None, Field(ge=1), Trait.CARD] = option(
        None, "Distil only this many of each completion's first tokens."
    )
    offload_teacher: Annotated[bool, Trait.FIXED] = option(
        False, "Keep the teacher's layers in the host's memory between its passes."
    )
