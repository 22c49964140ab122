"""Runs a model's own forward pass, with the LM head applied only at chosen positions, or nowhere.

A hook on the head selects the positions, so this needs no `logits_to_keep` and no knowledge of the
model's layout.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fastgrpo.kernels.scans import Recurrence
from fastgrpo.layers import image_placing
from fastgrpo.layers.image_tokens import AfterImage
from fastgrpo.patches.attention import MASKS_EVERY_ATTENTION, Attention, routed_attention
from fastgrpo.patches.recurrence import routed_recurrence
from fastgrpo.patches.vision import Keywords, changing_language_inputs


@dataclass(frozen=True)
class ModelInput:
    """One packed row with our `attention`, or right-padded rows for the model's own attention."""

    input_ids: Tensor
    position_ids: Tensor | None = None
    attention: Attention | None = None
    # Where to predict the next token, as indices into the flattened rows. None means everywhere.
    keep: Tensor | None = None
    # For a hybrid's other layers, what `attention` is for its attention layers.
    recurrence: Recurrence | None = None
    asks_routers: bool = False  # whether a mixture of experts computes its load-balancing loss
    # The places that hold or follow an image, until `with_images` has run.
    images: Sequence[AfterImage] = ()
    # Puts the images' features into the language model's call.
    change: Callable[[Keywords], Keywords] | None = None

    def kept(self, states: Tensor) -> Tensor:
        states = states.flatten(0, -2)
        return states if self.keep is None else states.index_select(0, self.keep)


def hidden_states(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """The input of the LM head, [kept positions, hidden size]. No logits are computed."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs.kept(args[0]))
        return args[0][..., :0, :]

    with (
        model.get_output_embeddings().register_forward_pre_hook(capture),
        _prepared(model, inputs) as keywords,
    ):
        model(**keywords)
    (states,) = captured
    return states


def logits(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """The model's own logits, [kept positions, vocabulary]."""
    narrowed = False

    def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        nonlocal narrowed
        narrowed = True
        return inputs.kept(args[0])[None]

    with (
        model.get_output_embeddings().register_forward_pre_hook(narrow),
        _prepared(model, inputs) as keywords,
    ):
        result = model(**keywords).logits
    return result[0] if narrowed else inputs.kept(result)


@contextmanager
def routed(model: PreTrainedModel, inputs: ModelInput) -> Iterator[None]:
    """Inside the block, the layers that mix tokens do so as `inputs` lays them out."""
    with routed_attention(model, inputs.attention), routed_recurrence(model, inputs.recurrence):
        yield


def with_images(model: PreTrainedModel, inputs: ModelInput) -> ModelInput:
    """Runs the tower, if its output is not at hand, and makes the images part of `inputs`."""
    if not inputs.images:
        return inputs
    placed = image_placing.place(
        model, inputs.images, inputs.input_ids.shape, inputs.position_ids, inputs.attention
    )
    return replace(inputs, images=(), **placed._asdict())


@contextmanager
def _prepared(model: PreTrainedModel, inputs: ModelInput) -> Iterator[dict[str, Any]]:
    """Gives the keywords with which to call the model inside the block."""
    inputs = with_images(model, inputs)
    keywords: dict[str, Any] = {"input_ids": inputs.input_ids, "use_cache": False}
    if inputs.position_ids is not None:
        keywords["position_ids"] = inputs.position_ids
        if inputs.attention and MASKS_EVERY_ATTENTION:
            # Given a 4D mask, transformers builds none of its own. Our attention never reads it.
            shape = (len(inputs.input_ids), 1, 1, 1)
            keywords["attention_mask"] = inputs.input_ids.new_zeros(shape, dtype=model.dtype)
    if inputs.asks_routers:
        keywords["output_router_logits"] = True
    with routed(model, inputs), ExitStack() as stack:
        if inputs.change:
            stack.enter_context(changing_language_inputs(model, inputs.change))
        yield keywords
