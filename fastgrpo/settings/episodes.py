"""The limits of an episode."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, declared, option, validate

_LIMIT = Trait.FIXED | Trait.EVAL


@dataclass
class EpisodeSettings:
    max_turns: Annotated[int | None, Field(ge=1), _LIMIT] = option(
        None, "The most messages of the model's in an episode with tools, a game or an agent."
    )
    max_turn_length: Annotated[int | None, Field(ge=1), _LIMIT] = option(
        None, "The most tokens in one of those messages."
    )
    max_tool_calling_iterations: Annotated[int | None, Field(ge=0), _LIMIT] = option(
        None, "The most rounds of tool calls in an episode."
    )
    thinking_budget: Annotated[int | None, Field(ge=1), _LIMIT | Trait.PROMPTING | Trait.CARD] = (
        option(None, "Close a thought after this many tokens, and let the model answer.")
    )
    tool_timeout: Annotated[float | None, Field(gt=0, lt=1e9), _LIMIT] = option(
        60.0, "Seconds allowed for a call of a tool or an environment, or between an agent's calls."
    )
    reward_timeout: Annotated[float | None, Field(gt=0, lt=1e9), _LIMIT] = option(
        3600.0, "Seconds after which a call of a reward function stops the run."
    )
    tools_in_threads: Annotated[bool, _LIMIT] = option(
        True, "Run tools and environments beside the sampling. False runs them in turn."
    )
    max_concurrent_episodes: Annotated[int | None, Field(ge=1), _LIMIT] = option(
        None, "The most episodes under way at once, on each rank."
    )
    fetch_images: Annotated[bool, _LIMIT | Trait.NETWORK] = option(
        False, "Download the images that rows give by an http or https address."
    )

    def __post_init__(self) -> None:
        validate(self, declared(EpisodeSettings))

    @staticmethod
    def of(config: object) -> "EpisodeSettings":
        """A copy of these settings as `config` has them now."""
        values = {name: getattr(config, name) for name in declared(EpisodeSettings)}
        return EpisodeSettings(**values)

    def check_budget(self, max_completion_length: int | None) -> None:
        lengths = {
            "max_completion_length": max_completion_length,
            "max_turn_length": self.max_turn_length,
        }
        for name, most in lengths.items():
            if self.thinking_budget and most and self.thinking_budget >= most:
                raise ValueError(
                    f"thinking_budget={self.thinking_budget} leaves no room for an answer within "
                    f"{name}={most}. Lower the budget, or raise {name}."
                )
