"""Makes a transformers model call our attention function inside a `with` block.

It relies on transformers' attention interface. The function is passed in a context variable,
because some models and some releases drop keyword arguments on the way to the layer.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.patches.attributes import replaced

# Takes query, key and value, each [batch, heads, tokens, size].
# Returns [batch, tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]

# Older transformers builds a mask over the whole row for an unknown attention function.
MASKS_EVERY_ATTENTION = importlib.util.find_spec("transformers.masking_utils") is None
_NAME = "fastgrpo"
_current: ContextVar[Attention] = ContextVar("fastgrpo_attention")


class UnsupportedAttention(Exception):
    """The layer asks for something that our attention functions don't do."""


def is_marked_as_plain_attention(model: PreTrainedModel) -> bool:
    """Whether transformers marks the model as having replaceable attention, and no other state."""
    is_replaceable = getattr(model, "_supports_attention_backend", True)
    is_stateful = getattr(model, "_is_stateful", False)
    return is_replaceable and not is_stateful


@contextmanager
def routed_attention(model: PreTrainedModel, attention: Attention | None) -> Iterator[None]:
    """Inside the block, every attention layer of `model` calls `attention`, unless that is None."""
    if attention is None:
        yield
        return
    ALL_ATTENTION_FUNCTIONS[_NAME] = _dispatch
    token = _current.set(attention)
    try:
        with replaced(model.config.get_text_config(), _attn_implementation=_NAME):
            yield
    finally:
        _current.reset(token)


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    for name in ("position_bias", "indices"):  # ALiBi and its relatives, and sparse attention
        if kwargs.get(name) is not None:
            raise UnsupportedAttention(name)
    options = AttentionOptions(
        scale=kwargs.get("scaling") or query.shape[-1] ** -0.5,
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout") or 0.0,
        sinks=kwargs.get("s_aux"),
    )
    attention = _current.get()
    # Under autocast, the rotary embedding may have widened the queries and keys.
    return attention(query.to(value.dtype), key.to(value.dtype), value, options), None
