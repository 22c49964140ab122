"""The adapter's weights as its warm start left them. They are saved with it, for `evaluate` to compare with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import nn

from fastgrpo.policy.policy import Policy

FILE = "fastgrpo_warm_start.safetensors"


def remember(model: nn.Module) -> None:
    policy = Policy.of(model)
    trained = (
        (name, weight) for name, weight in policy.model.named_parameters() if weight.requires_grad
    )
    policy.warm_weights = {
        name: weight.detach().to("cpu", copy=True).contiguous() for name, weight in trained
    }


def save(model: nn.Module, folder: Path) -> None:
    if weights := Policy.of(model).warm_weights:
        save_file(weights, folder / FILE)
    else:
        (folder / FILE).unlink(missing_ok=True)  # It was an earlier adapter's.


def load(model: nn.Module, folder: Path) -> None:
    if (folder / FILE).exists():
        Policy.of(model).warm_weights = load_file(folder / FILE)


def are_kept(model: nn.Module) -> bool:
    """False if there was no warm start, or if the model now has another adapter."""
    policy = Policy.of(model)
    shapes = {name: weight.shape for name, weight in policy.model.named_parameters()}
    return bool(policy.warm_weights) and all(
        shapes.get(name) == x.shape for name, x in policy.warm_weights.items()
    )


@contextmanager
def applied(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model is as its warm start left it."""
    policy = Policy.of(model)
    with ExitStack() as stack:
        for name, weight in policy.warm_weights.items():
            parameter = policy.model.get_parameter(name)
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = weight.to(parameter.device, parameter.dtype)
        yield
