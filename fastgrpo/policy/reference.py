"""The reference model for the KL penalty: the policy as it was when training began."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn


class Reference:
    """A copy of the trainable parameters alone, so with an adapter the base model is shared."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters: dict[str, nn.Parameter] = {}
        self._saved: dict[str, Tensor] = {}

    def capture(self) -> None:
        """Copy the weights, unless that was done. Until then the model is its own reference."""
        if self._saved:
            return
        parameters = self._model.named_parameters()
        self._parameters = {name: weight for name, weight in parameters if weight.requires_grad}
        self._saved = {name: weight.detach().clone() for name, weight in self._parameters.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model is the reference. Nothing is copied."""
        current = {name: parameter.data for name, parameter in self._parameters.items()}
        try:
            for name, parameter in self._parameters.items():
                parameter.data = self._saved[name]
            yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.data = current[name]

    def save(self, path: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in self._saved.items()}, path)

    def load(self, path: Path) -> None:
        tensors = load_file(path)
        found = {name: tensor.shape for name, tensor in tensors.items()}
        expected = {name: tensor.shape for name, tensor in self._saved.items()}
        if found != expected:
            raise ValueError(
                f"{path.parent} was trained with another adapter or model than this one. "
                "Make the model as that run did, with the same rank and target_modules."
            )
        for name, tensor in tensors.items():
            self._saved[name].copy_(tensor)
