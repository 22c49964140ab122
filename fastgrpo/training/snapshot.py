"""`Snapshot`: a copy of the trained weights, in the host's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Snapshot:
    def __init__(self, model: nn.Module, saved: list[Tensor] | None = None) -> None:
        """`saved` are the `weights` of an earlier snapshot. By default, the model's are copied."""
        self._model = model
        self.weights = saved or [weight.detach().to("cpu", copy=True) for weight in self._trained()]

    def _trained(self) -> list[nn.Parameter]:
        return [weight for weight in self._model.parameters() if weight.requires_grad]

    @torch.no_grad()
    def restore(self) -> None:
        for weight, saved in zip(self._trained(), self.weights, strict=True):
            weight.copy_(saved)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has these weights."""
        present = Snapshot(self._model)
        try:
            self.restore()
            yield
        finally:
            present.restore()
