"""`Snapshot`: a copy of the trained weights, in the host's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def trained_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class Snapshot:
    def __init__(self, model: nn.Module, saved: list[Tensor] | None = None) -> None:
        """`saved` are the `weights` of an earlier snapshot. By default, the model's are copied."""
        self._model = model
        trained = trained_weights(model)
        self.weights = saved or [weight.detach().to("cpu", copy=True) for weight in trained]

    @torch.no_grad()
    def restore(self) -> None:
        for weight, saved in zip(trained_weights(self._model), self.weights, strict=True):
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
