"""How far sampling may run ahead of training: as the measured drift allows, up to a ceiling."""

import math
from dataclasses import dataclass

# The drift is the mean squared difference between a token's log-prob when it was sampled and when
# it is trained on. M2PO (Zheng et al. 2025) found training stable below this.
MAX_DRIFT = 0.04
_NOTICEABLE_WAIT = 0.1  # seconds


@dataclass
class Lookahead:
    """All numbers count generation batches, beyond the one that training needs next."""

    ceiling: int
    allowed: int = 1
    reserve: int = 0  # that are sampled early, so that slow rewards have time to arrive

    def __post_init__(self) -> None:
        self.allowed = min(self.allowed, self.ceiling)

    def measured(self, age: float, drift: float) -> None:
        """Groups that were started `age` batches ago had this drift.

        The weights move about evenly, so the drift grows with the square of the age. That is
        trusted up to twice the age that has been seen.
        """
        if age >= 1:
            safe = age * math.sqrt(MAX_DRIFT / drift) if drift else math.inf
            self.allowed = int(min(self.ceiling, max(self.allowed, 2 * age + 1), safe))
        elif drift <= MAX_DRIFT:
            self.allowed = min(self.ceiling, max(self.allowed, 1))
        else:
            self.allowed = 0

    def waited(self, seconds: float) -> None:
        """Training had nothing to do but wait for rewards."""
        if seconds > _NOTICEABLE_WAIT:
            self.reserve = min(self.ceiling, 2 * self.reserve + 1)
