"""The limits of an episode."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class EpisodeSettings:
    """`GRPOConfig` has these fields too, and explains them."""

    max_turns: int | None = None
    max_turn_length: int | None = None
    max_tool_calling_iterations: int | None = None
    thinking_budget: int | None = None
    tool_timeout: float | None = 60.0
    tools_in_threads: bool = True
    max_concurrent_episodes: int | None = None
    fetch_images: bool = False

    @classmethod
    def of(cls, config: object) -> "EpisodeSettings":
        return cls(**{each.name: getattr(config, each.name) for each in fields(cls)})

    def __post_init__(self) -> None:
        for name in [
            name
            for name in vars(self)
            if name not in ("tool_timeout", "tools_in_threads", "fetch_images")
        ]:
            value, least = getattr(self, name), int(name != "max_tool_calling_iterations")
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(
                    f"{name}={value!r} is not valid. Give a whole number of at least {least}, or None."
                )
        if self.tool_timeout is not None and not 0 < self.tool_timeout < 1e9:
            raise ValueError(
                f"tool_timeout={self.tool_timeout!r} is not valid. Give seconds above 0, or None."
            )

    def check_budget(self, max_completion_length: int | None) -> None:
        for name, most in (
            ("max_completion_length", max_completion_length),
            ("max_turn_length", self.max_turn_length),
        ):
            if self.thinking_budget and most and self.thinking_budget >= most:
                raise ValueError(
                    f"thinking_budget={self.thinking_budget} leaves no room for an answer within {name}={most}. "
                    f"Lower the budget, or raise {name}."
                )
