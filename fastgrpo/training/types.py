"""The records that training makes from trajectories: Trajectory -> ScoredGroup -> Sample."""

from dataclasses import dataclass

from torch import Tensor

from fastgrpo.episodes.types import Logprobs
from fastgrpo.policy.packing import TokenSequence


@dataclass(frozen=True)
class Sample(TokenSequence):
    """A trajectory as the loss sees it, with log-probs of the scored tokens only. Checkpoints store these fields."""

    advantage: float
    engine_logprobs: Logprobs | None = None
    old_logprobs: Logprobs | None = None  # None while the policy is still the one that sampled it
    ref_logprobs: Logprobs | None = None
    entropy_mask: tuple[bool, ...] | None = (
        None  # True on the tokens that `top_entropy_quantile` keeps in this step
    )


def check_shape(function: str, result: object, argument: str, like: Tensor) -> None:
    """A user's function must return one value for each value of its `argument`."""
    if not isinstance(result, Tensor) or result.shape != like.shape:
        found = (
            f"the shape {tuple(result.shape)}"
            if isinstance(result, Tensor)
            else f"a {type(result).__name__}"
        )
        raise ValueError(
            f"{function} returned {found}. Return a tensor shaped like `{argument}`, {tuple(like.shape)}."
        )
