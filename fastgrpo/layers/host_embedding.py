"""Keeps frozen input embeddings in the host's memory. A forward pass reads few of their rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels.backends import embedding_code


class HostEmbedding(nn.Embedding):
    """Its weight is neither a parameter nor a buffer.

    So `model.to` leaves it alone, and `model.device` ignores it.
    """

    _pinned_at = 0  # the weight's address when it was pinned; a copy or a resize changes it

    def forward(self, ids: Tensor) -> Tensor:
        if ids.device.type == "cuda" and self.weight.data_ptr() != self._pinned_at:
            self.weight.data = self.weight.data.pin_memory()
            self._pinned_at = self.weight.data_ptr()
        return embedding_code(ids.device, self.weight.dtype).rows_of(self.weight.detach(), ids)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pinned_at": 0}

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._registered():
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        with self._registered():
            super()._load_from_state_dict(*args)

    @contextmanager
    def _registered(self) -> Iterator[None]:
        self._buffers["weight"] = self.weight
        try:
            yield
        finally:
            del self._buffers["weight"]


def obstacle(model: PreTrainedModel) -> str | None:
    """Why the model's input embeddings cannot leave its device, or None if they can."""
    embeddings = model.get_input_embeddings()
    if hasattr(embeddings, "base_layer") or hasattr(embeddings, "original_module"):
        return "the adapter trains the embeddings"
    if any(weight is embeddings.weight for weight in model.get_output_embeddings().parameters()):
        return "the output layer has the same weights, and needs them on the GPU"
    if type(embeddings) is not nn.Embedding or embeddings.max_norm is not None:
        return f"{type(embeddings).__name__} does more than look up rows"
    return None


def move_to_host(model: PreTrainedModel) -> None:
    embeddings = model.get_input_embeddings()
    weight = embeddings.weight.detach().cpu()
    del embeddings.weight
    embeddings.__class__ = HostEmbedding
    vars(embeddings)["weight"] = weight


def bring_back(model: PreTrainedModel) -> bool:
    """Undoes `move_to_host`, and says whether there was anything to undo."""
    embeddings = model.get_input_embeddings()
    if not isinstance(embeddings, HostEmbedding):
        return False
    weight = vars(embeddings).pop("weight").detach().to(model.device)
    vars(embeddings).pop("_pinned_at", None)
    embeddings.__class__ = nn.Embedding  # type: ignore[assignment]
    embeddings.weight = nn.Parameter(weight, requires_grad=False)
    return True
