"""A simulated GPU, on which the code's CUDA branches run with real values on a machine that has no GPU.

    SIMULATED_GPU=75 pytest tests/gpu
    python -m tests.simulated_gpu 75 -m fastgrpo doctor

The number is a compute capability from `cards.py`. With SIMULATED_TRITON=1 our Triton kernels run in Triton's
interpreter. Otherwise their torch versions run, which is much faster. Child processes inherit both settings.

Tensors stay on the CPU. Their storage is marked as being on the GPU, and `.device` then says cuda:0. The simulator
raises where a card would: on a mix of devices, on a generator of the other device, on `.numpy()`, and on a wait for
the GPU while a graph is captured. It knows nothing of speed, races between streams, the rounding of CUDA's own
kernels, or the operations that CUDA's autocast treats differently from the CPU's.

This module imports no torch, so a process that never imports torch pays nothing.
"""

import os
import sys
from pathlib import Path

from tests.simulated_gpu.cards import CARDS, card_named
from tests.simulated_gpu.installation import install
from tests.simulated_gpu.state import counts

__all__ = ["CARDS", "activate", "counts", "environment", "install", "is_active"]

_STARTUP = str(Path(__file__).with_name("startup"))


def is_active():
    return bool(os.environ.get("SIMULATED_GPU"))


def environment(card, *, triton=None):
    """The variables under which a new Python process runs on `card`, such as 75."""
    card_named(card)
    paths = [
        path
        for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if path not in ("", _STARTUP)
    ]
    variables = {
        "SIMULATED_GPU": str(card),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # A real card, if there is one, stays out of it.
        "PYTHONPATH": os.pathsep.join([_STARTUP, *paths]),
    }
    if triton is not None:
        variables["SIMULATED_TRITON"] = str(int(triton))
    return os.environ | variables


def activate():
    """Puts this process and its children on the card that SIMULATED_GPU names, if it names one."""
    if is_active():
        os.environ.update(environment(os.environ["SIMULATED_GPU"]))
        sys.path.insert(0, _STARTUP)  # `doctor` builds its child's PYTHONPATH from this.
        install()
