"""The settings that belong to one command, or that mean something else there than in training."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option


@dataclass
class CommandSettings:
    """What `fastgrpo train` is to do with its other settings."""

    config: Annotated[str | None, Trait.NOT_KEPT] = option(
        None, "A YAML or TOML file of these settings. Flags override it."
    )
    dry_run: Annotated[bool, Trait.NOT_KEPT] = option(
        False, "Only sample a few groups, and show their rewards."
    )
    trust_job: Annotated[bool, Trait.NOT_KEPT | Trait.EVAL | Trait.CHAT] = option(
        False, "Follow a folder's job even if it runs code, though the folder was not trained here."
    )


@dataclass
class EvalSettings:
    data: str | None = option(
        None,
        "A file or a Hub data set, as for train (default: the run's held-out prompts, or the "
        "demo's).",
    )
    split: str | None = option(None, "Which split to use (default: test, if there are splits).")
    limit: Annotated[int | None, Field(ge=1)] = option(
        None, "Take only this many prompts, or play this many of an environment's problems."
    )
    num_generations: Annotated[int, Field(ge=1)] = option(4, "Completions for each prompt.")
    temperature: Annotated[float, Field(ge=0)] = option(1.0, "0 takes the likeliest token.")
    pass_reward: float = option(
        1.0, "The lowest value of the first reward function that counts as a pass."
    )
    seed: int = option(0, "The seed of the sampling.")
    warm_start: str | None = option(
        None, "Also compare with the adapter in this folder, if the warm-up was not fastgrpo's own."
    )
    against: str | None = option(
        None, "Also compare with this checkpoint, run or model, on the same prompts."
    )
    by: list[str] | None = option(None, "Also give the reward for each value of these columns.")
    everyday: bool = option(True, "Check whether the model has got worse at everyday prompts.")
    json: bool = option(False, "Print JSON in place of a table.")


@dataclass
class ChatSettings:
    image: str | None = option(None, "A picture to ask about.")
    temperature: Annotated[float, Field(ge=0)] = option(0.0, "0 takes the likeliest token.")


@dataclass
class ServeSettings:
    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs a key.")
    port: Annotated[int, Field(ge=0, le=65535)] = option(8000, "0 takes any that is free.")
