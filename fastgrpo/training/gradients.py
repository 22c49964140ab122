"""Skips steps whose gradient is infinite or NaN, and stops a run in which that keeps happening."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

# A loss scaler halves its scale at each such step, from 2**16. After this many, the scale is not
# the cause.
_PATIENCE = 20


@dataclass
class GradientGuard:
    dtype: torch.dtype
    _in_a_row: int = 0

    def skips(self, model: nn.Module, *, has_scaler: bool) -> bool:
        """Whether this step is skipped. A loss scaler skips it by itself, from the gradient."""
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        largest = largest_magnitude(gradients)
        if math.isfinite(largest):
            if largest:  # A step with nothing to learn from proves nothing.
                self._in_a_row = 0
            return False
        self._in_a_row += 1
        if self._in_a_row == _PATIENCE:
            self._in_a_row = 0
            raise FloatingPointError(self._advice())
        if not has_scaler:
            model.zero_grad()
            logger.warning("fastgrpo: the gradient is not finite, so this step is skipped.")
        return True

    def _advice(self) -> str:
        cure = "Lower learning_rate"
        if self.dtype == torch.float16:
            cure = "Load the model with dtype=torch.float32, or lower learning_rate"
        return (
            f"The gradient was not finite in {_PATIENCE} steps in a row, and none of them changed "
            f"the weights. {cure} and resume from an earlier checkpoint. "
            "With scale_rewards='none', check that the rewards are not huge."
        )


def largest_magnitude(tensors: Iterable[Tensor]) -> float:
    """It is NaN if any value is."""
    extremes = [extreme for tensor in tensors for extreme in tensor.aminmax()]
    return torch.stack(extremes).abs().max().item()
