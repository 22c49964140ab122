"""The policy as training began."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Reference:
    """A copy of the trainable parameters alone, so with an adapter the base model is shared."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (parameter, parameter.detach().clone()) for parameter in model.parameters() if parameter.requires_grad
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model is the reference. Nothing is copied."""
        current = [parameter.data for parameter, _ in self._saved]
        try:
            for parameter, saved in self._saved:
                parameter.data = saved
            yield
        finally:
            for (parameter, _), data in zip(self._saved, current, strict=True):
                parameter.data = data
