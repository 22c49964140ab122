import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from fastgrpo.engine import tuning
from fastgrpo.kernels.cards import T4
from tests import tiny


@pytest.fixture(autouse=True)
def _offline_on_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.fail(
            "This test needs a GPU. To run it on a simulated one, set SIMULATED_GPU=75.",
            pytrace=False,
        )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def half(monkeypatch):
    """The half precision that this card has arithmetic for. With GPU_AS_A_T4=1, a newer card takes a T4's paths."""
    if not os.environ.get("GPU_AS_A_T4"):
        return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    for module in ("policy.precision", "training.config"):
        monkeypatch.setattr(f"fastgrpo.{module}.has_bf16", lambda device: device.type != "cuda")
    for module in ("decode_triton", "experts_triton"):
        monkeypatch.setattr(f"fastgrpo.kernels.{module}.card_of", lambda _: T4)
    return torch.float16


@pytest.fixture
def bits(request):
    """The size of the base weights. It is 4, unless a test asks for both with `in_16_and_4_bits`."""
    if (bits := getattr(request, "param", 4)) == 4:
        pytest.importorskip("bitsandbytes")
    return bits


@pytest.fixture
def load(folder_of, bits):
    """Loads a tiny model as a user would on this card, in its own precision, and with offloading."""
    options = {"dtype": None, "load_in_4bit": bits == 4, "use_gradient_checkpointing": "offload"}
    return lambda lora=None: tiny.load(folder_of(), lora, **options)


@dataclass
class Seen:
    replays: int = 0
    pinned_shapes: list = field(default_factory=list)

    @property
    def offloaded_layers(self):
        """A layer's input has three dimensions, and the self-check's tensor has one."""
        return sum(len(shape) == 3 for shape in self.pinned_shapes)


@pytest.fixture
def seen(monkeypatch):
    """Counts replays of CUDA graphs and buffers in pinned memory, so that no test can pass by a slower path."""
    seen, replay, empty = Seen(), torch.cuda.CUDAGraph.replay, torch.empty

    def counted_replay(graph):
        seen.replays += 1
        replay(graph)

    def counted_empty(*args, **options):
        tensor = empty(*args, **options)
        if options.get("pin_memory"):
            seen.pinned_shapes.append(tensor.shape)
        return tensor

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted_replay)
    monkeypatch.setattr(torch, "empty", counted_empty)
    return seen


@pytest.fixture(autouse=True)
def winner(monkeypatch):
    """Which product is said to win each race, so that a test's path does not depend on timing. None times them."""
    winner, timed = SimpleNamespace(name="fused"), tuning.dense_wins
    monkeypatch.setattr(
        tuning,
        "dense_wins",
        lambda *race: timed(*race) if winner.name is None else winner.name == "dense",
    )
    return winner
