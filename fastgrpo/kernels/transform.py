"""The scale, soft cap and temperature of logits, and constants that both backends share."""

import math
from dataclasses import dataclass

# Stands in for minus infinity, so that an absent token gives 0 * FLOOR and never 0 * inf.
FLOOR = -1e30

# Each row of a tile's probabilities is scaled to this sum before it is rounded to half precision.
# Unscaled, small probabilities would underflow in fp16. With a fixed factor, a nearly uniform row
# would overflow.
ROW_SUM = 1024.0

# The widest vocabulary tile. One Triton program holds a tile's row in registers.
TILE_WIDTH = 8192

# For a difference of logits below this, exp(-x) - 1 + x would cancel, so its Taylor series is used.
SERIES_LIMIT = 0.25


@dataclass(frozen=True)
class Transform:
    """`softcap * tanh(logit_scale * x / softcap) / temperature`.

    Without a cap it is `logit_scale * x / temperature`.
    """

    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")

    @property
    def gain(self) -> float:
        """The derivative at 0. Under a cap, it is elsewhere this times the slope, 1 - tanh^2."""
        return self.logit_scale / self.temperature

    @property
    def inner(self) -> float:
        """The factor before the tanh."""
        return self.gain if self.softcap is None else self.logit_scale / self.softcap

    @property
    def outer(self) -> float:
        """The factor after the tanh."""
        return 1.0 if self.softcap is None else self.softcap / self.temperature
