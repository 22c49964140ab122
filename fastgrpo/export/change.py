"""`Change`: what training did to the weights, and how much of that survives rounding."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastgrpo.export.weights import ExportError, Weight

logger = logging.getLogger(__name__)

ROWS = 32  # of each tensor
_LEAST_KEPT = 0.95
_NEAR = 0.9  # as a share of the distance from a type's values that chance would give

Rounding = Callable[[Weight], Tensor]  # the weight's `value`, as a form would store it


class Kept(NamedTuple):
    share: float
    error: float  # its standard error, since a few rows stand for all

    @property
    def is_enough(self) -> bool:
        return self.share + 3 * self.error >= _LEAST_KEPT


@dataclass(frozen=True)
class Change:
    samples: list[Weight]  # the first rows of the tensors that have changed

    @classmethod
    def of(cls, weights: Iterable[Weight], *, has_adapter: bool) -> "Change":
        if not has_adapter:
            matrices = [weight.first(ROWS) for weight in weights if weight.value.ndim > 1]
            return cls(_from_half_precision(matrices))
        change = cls([weight.first(ROWS) for weight in weights if weight.before is not None])
        if not any(_difference(sample).any() for sample in change.samples):
            logger.warning(
                "fastgrpo: the adapter changes nothing, so this export is the base model. Is it "
                "trained?"
            )
        return change

    def kept_by(self, rounding: Rounding) -> Kept:
        """Rounding errors that do not depend on the change cancel out, and are no loss."""
        return self.kept_in(lambda sample: rounding(sample) - rounding(sample.untrained()))

    def kept_in(self, stored_difference: Callable[[Weight], Tensor]) -> Kept:
        kept = 0.0
        total = 0.0
        variance = 0.0
        for sample in self.samples:
            difference = _difference(sample).double()
            terms = stored_difference(sample).double() * difference
            kept += terms.sum().item()
            total += difference.square().sum().item()
            variance += (terms - difference.square()).square().sum().item()
        if not total:
            return Kept(1.0, 0.0)
        return Kept(kept / total, math.sqrt(variance) / total)


def as_dtype(dtype: torch.dtype) -> Rounding:
    return lambda weight: weight.value.to(dtype).float()


def require(kept: Kept, form: str, way_out: str, *, force: bool) -> None:
    """Raises if `form` loses the change, unless the user insists."""
    if kept.is_enough:
        return
    loss = f"rounding to {form} keeps only {max(kept.share, 0):.0%} of what training changed"
    if not force:
        raise ExportError(
            f"Nothing was saved, since {loss}. {way_out} To have it all the same, pass force=True "
            "(--force)."
        )
    logger.warning("fastgrpo: %s, so this is nearer to the base model than it should be.", loss)


def _difference(sample: Weight) -> Tensor:
    return sample.value - sample.untrained().value


def _from_half_precision(matrices: list[Weight]) -> list[Weight]:
    """For a model that was trained whole, whose first weights are gone.

    Those were in half precision. If the weights are still nearer to that type's values than chance
    would have them, then the nearest values are the first ones. If not, the change is too large
    for rounding to lose it.
    """
    if not matrices:
        return []
    values = torch.cat([matrix.value.flatten() for matrix in matrices])
    for dtype in (torch.bfloat16, torch.float16):
        distance = (values - values.to(dtype)).norm()
        elsewhere = values * math.e
        by_chance = (elsewhere - elsewhere.to(dtype)).norm() / math.e
        if distance < _NEAR * by_chance:
            return [matrix.changed_from(matrix.value.to(dtype).float()) for matrix in matrices]
    return []
