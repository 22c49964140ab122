"""Checks that a file holds the adapter's change, on a few rows of each tensor that it changes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

logger = logging.getLogger(__name__)

ROWS = 32
_MIN_KEPT = 0.8


class ExportError(RuntimeError):
    """The exported weights would not match the trained model."""


@dataclass
class Verifier:
    has_adapter: bool
    _samples: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def record(self, name: str, value: Tensor, before: Tensor | None) -> None:
        if before is not None:
            self._samples[name] = (
                value[:ROWS].float().cpu().clone(),
                before[:ROWS].float().cpu().clone(),
            )

    def check(self, read: Callable[[str], Tensor], form: str, tolerance: float) -> None:
        """`read` gives a tensor's first rows from the file. `form` may round by `tolerance`."""
        kept = 0.0
        total = 0.0
        for name, (value, before) in self._samples.items():
            written = read(name)[:ROWS].float().cpu()
            if not (written - value).norm() <= tolerance * value.norm():
                raise ExportError(
                    f"{name} was written incorrectly. Nothing was saved; try save_lora."
                )
            kept += ((written - before) * (value - before)).sum().item()
            total += (value - before).square().sum().item()
        if self.has_adapter and not total:
            logger.warning(
                "fastgrpo: the adapter changes nothing, so this export is the base model. Is it "
                "trained?"
            )
        elif kept < _MIN_KEPT * total:
            logger.warning(
                "fastgrpo: rounding to %s keeps only %.0f%% of the adapter's change, so this "
                "export is nearer to the base model than it should be. Export as merged_16bit "
                "with dtype='float32' (--dtype float32), or save the adapter separately with "
                "save_lora.",
                form,
                100 * max(kept / total, 0),
            )
