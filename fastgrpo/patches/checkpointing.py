"""Turns gradient checkpointing on or off for one forward pass, whatever the model's own setting.

It relies on transformers' `gradient_checkpointing` and `_gradient_checkpointing_func` attributes. A
layer is recomputed after the forward call has returned, so that call's patches have to be applied
again.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from fastgrpo.kernels.offload import Offload, offload_works
from fastgrpo.patches.attributes import replaced


@contextmanager
def checkpointed(
    model: PreTrainedModel,
    patches: Callable[[], AbstractContextManager[object]],
    *,
    recompute: bool,
    on_host: bool,
) -> Iterator[None]:
    """With `recompute`, the backward pass runs each layer again, inside `patches()`.

    With `on_host`, each layer's input waits for that in CPU memory.
    """
    offload = None
    if on_host and offload_works(model.device):
        offload = Offload(model.device)
    # ZeRO-3 frees a recomputed layer's frozen weights until backward needs them, which would fail
    # torch's shape check.
    is_partitioned = hasattr(next(model.parameters()), "ds_id")
    check = "none" if is_partitioned else "default"

    def run_layer(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def patched(*args: Any, **kwargs: Any) -> Any:
            with patches():
                return layer(*args, **kwargs)

        parking: AbstractContextManager[object] = nullcontext()
        if offload and args:
            parking = offload.parking(args[0])
        with parking:
            return checkpoint(
                patched, *args, use_reentrant=False, determinism_check=check, **kwargs
            )

    settings = {"gradient_checkpointing": recompute, "_gradient_checkpointing_func": run_layer}
    with ExitStack() as stack:
        if offload:
            stack.callback(offload.close)
        for module in model.modules():
            if hasattr(module, "gradient_checkpointing"):
                stack.enter_context(replaced(module, **settings))
        yield


def enable_input_require_grads(model: PreTrainedModel) -> None:
    """Replaces transformers' method of this name, which adds an unpicklable hook at every call."""
    embeddings = model.get_input_embeddings()
    if _require_grad not in embeddings._forward_hooks.values():
        hook = embeddings.register_forward_hook(_require_grad)
        # `disable_input_require_grads` looks for the hook under one of these names.
        model._require_grads_hook = hook
        model._require_grads_hooks = [hook]


def _require_grad(_: nn.Module, __: object, output: Tensor) -> None:
    output.requires_grad_(True)
