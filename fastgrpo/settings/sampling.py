"""How the model writes its completions."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

_ASKING = Trait.EVAL | Trait.PROMPTING


@dataclass
class SamplingSettings:
    max_completion_length: Annotated[
        int | None, Field(ge=1), Trait.EVAL | Trait.CHAT | Trait.PROMPTING | Trait.CARD
    ] = option(512, "The most tokens in a completion.")
    temperature: Annotated[float, Field(gt=0), Trait.EVAL | Trait.CARD] = option(
        1.0, "The temperature of sampling and of scoring."
    )
    top_p: Annotated[float, Trait.EVAL] = option(
        1.0, "Sample from the likeliest tokens that hold this much probability."
    )
    top_k: Annotated[int | None, Trait.EVAL] = option(
        0, "Sample from this many of the likeliest tokens; 0 keeps all."
    )
    min_p: Annotated[float | None, Trait.EVAL] = option(
        None, "Drop tokens less likely than this share of the likeliest."
    )
    repetition_penalty: Annotated[float, _ASKING] = option(
        1.0, "Above 1, discourages tokens of the prompt and the completion so far."
    )
    generation_kwargs: Annotated[dict[str, Any] | None, _ASKING] = option(
        None, "More SamplingParams fields, such as stop."
    )
    vllm_sampling_params: Annotated[Any, Trait.FIXED | Trait.UNLISTED | _ASKING] = option(
        None, "A SamplingParams, whose changed fields override those above."
    )
    chat_template_kwargs: Annotated[dict[str, Any] | None, Trait.FIXED | _ASKING] = option(
        None, "Keywords for apply_chat_template."
    )
