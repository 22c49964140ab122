"""`Endpoint`: what an agent is given to reach the model in one episode."""

import math
from dataclasses import dataclass, field

from fastgrpo.server.calls import TRAINED


@dataclass
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)  # It ends with the episode.
    seed: int  # for making up a problem. The episodes of a group share it.
    model: str = TRAINED
    # The credit of each call by its response's id, in the order of the responses.
    credits: dict[str, float | None] = field(default_factory=dict, repr=False)

    def credit(self, reward: float, response_id: str | None = None) -> None:
        """Adds a reward for one call, by default the one that was answered last."""
        if not math.isfinite(reward):
            raise ValueError(f"credit got {reward}. Give a finite number.")
        answered = list(self.credits)
        if not answered:
            raise ValueError("credit is for a call to the model, and none has been answered yet.")
        if response_id is None:
            response_id = answered[-1]
        if response_id not in answered:
            raise ValueError(
                f"No response in this episode has the id {response_id!r:.80}. Pass reply.id."
            )
        self.credits[response_id] = (self.credits[response_id] or 0.0) + float(reward)
