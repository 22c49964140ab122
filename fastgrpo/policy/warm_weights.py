"""The adapter's weights as its warm start left them.

They are saved with the adapter, so that `evaluate` can tell what GRPO has added to the warm start.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file

from fastgrpo.policy.policy import Policy
from fastgrpo.runs.model_files import WARM_WEIGHTS


def capture(policy: Policy) -> None:
    """Keep a copy of the trainable weights as they are now."""
    policy.origin.warm_weights = {
        name: weight.detach().to("cpu", copy=True).contiguous()
        for name, weight in policy.model.named_parameters()
        if weight.requires_grad
    }


def save(policy: Policy, folder: Path) -> None:
    if policy.origin.warm_weights:
        save_file(policy.origin.warm_weights, folder / WARM_WEIGHTS)
    else:
        (folder / WARM_WEIGHTS).unlink(missing_ok=True)  # It was an earlier adapter's.


def restore(policy: Policy, folder: Path) -> None:
    """Read what `save` wrote, if anything. The model's own weights do not change."""
    if (folder / WARM_WEIGHTS).exists():
        policy.origin.warm_weights = load_file(folder / WARM_WEIGHTS)


def are_usable(policy: Policy) -> bool:
    """False if there was no warm start, or if the model now has another adapter."""
    kept = policy.origin.warm_weights
    if not kept:
        return False
    shapes = {name: weight.shape for name, weight in policy.model.named_parameters()}
    return all(shapes.get(name) == weight.shape for name, weight in kept.items())


@contextmanager
def swapped_in(policy: Policy) -> Iterator[None]:
    """Inside the block, the model is as its warm start left it."""
    with ExitStack() as stack:
        for name, weight in policy.origin.warm_weights.items():
            parameter = policy.model.get_parameter(name)
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = weight.to(parameter.device, parameter.dtype)
        yield
