"""Puts the simulator in place, one library at a time, as each is imported."""

import contextlib
import functools
import os
import sys

from tests.simulated_gpu.cards import card_named
from tests.simulated_gpu.imports import after_import, around_import


@functools.cache
def install():
    after_import("torch", _simulate_torch)
    after_import("accelerate.state", _show_the_card)
    after_import("triton.runtime.interpreter", _watch_launches)
    after_import("fastgrpo.kernels.backends", _choose_kernels)
    around_import("bitsandbytes", _without_the_card)
    sys.modules["xformers"] = (
        None  # Its attention is native CUDA code, so here it counts as not installed.
    )


def _simulate_torch(_):
    from tests.simulated_gpu import torch_api

    torch_api.simulate(card_named(os.environ["SIMULATED_GPU"]))


def _show_the_card(accelerate_state):
    """Newer accelerate asks `torch.accelerator`. That is not simulated, since torch's own C++ relies on its answer."""
    import torch

    accelerate_state.PartialState.default_device = torch.device("cuda")


def _watch_launches(interpreter):
    from tests.simulated_gpu import launches

    launches.watch(interpreter)


def _choose_kernels(backends):
    applies = backends._triton_applies

    def triton_applies(device):
        return (device.type == "meta" or os.environ.get("SIMULATED_TRITON") == "1") and applies(
            device
        )

    backends._triton_applies = triton_applies


@contextlib.contextmanager
def _without_the_card(_):
    """bitsandbytes picks its native library as it is imported, and must pick the one for CPUs."""
    import torch

    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = is_available
