"""Turns gradient checkpointing on or off for one forward pass, whatever the model's own setting.

It relies on transformers' `gradient_checkpointing` and `_gradient_checkpointing_func` attributes. A layer is recomputed
after the forward call has returned, so that call's patches have to be applied again.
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
    """With `recompute`, backward runs each layer again under `patches()`. `on_host` keeps its input in CPU memory."""
    offload = Offload(model.device) if on_host and offload_works(model.device) else None
    # ZeRO-3 frees a recomputed layer's frozen weights until backward needs them, which would fail torch's shape check.
    check = "none" if hasattr(next(model.parameters()), "ds_id") else "default"

    def run_layer(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def patched(*args: Any, **kwargs: Any) -> Any:
            with patches():
                return layer(*args, **kwargs)

        with offload.parking(args[0]) if offload and args else nullcontext():
            return checkpoint(
                patched, *args, use_reentrant=False, determinism_check=check, **kwargs
            )

    with ExitStack() as stack:
        if offload:
            stack.callback(offload.close)
        for module in model.modules():
            if hasattr(module, "gradient_checkpointing"):
                stack.enter_context(
                    replaced(
                        module,
                        gradient_checkpointing=recompute,
                        _gradient_checkpointing_func=run_layer,
                    )
                )
        yield


def enable_input_require_grads(model: PreTrainedModel) -> None:
    """Replaces transformers' method of this name, which adds another unpicklable hook each time it is called."""
    embeddings = model.get_input_embeddings()
    if _require_grad not in embeddings._forward_hooks.values():
        model._require_grads_hook = embeddings.register_forward_hook(_require_grad)
        model._require_grads_hooks = [
            model._require_grads_hook
        ]  # for `disable_input_require_grads`


def _require_grad(_: nn.Module, __: object, output: Tensor) -> None:
    output.requires_grad_(True)
