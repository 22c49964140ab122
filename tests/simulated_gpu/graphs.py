"""CUDA graphs as tapes. As on a card, a capture changes no memory, and a replay runs none of the caller's Python."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu import randomness, streams
from tests.simulated_gpu.memory import tensors_in, unwatched
from tests.simulated_gpu.state import counts, state


@contextlib.contextmanager
def on_the_card():
    """For work that the card would do by itself, unseen by any mode, by autograd or by autocast."""
    with (
        unwatched(),
        _disable_current_modes(),
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


class Tape:
    """Each call really runs while it is recorded, so that later ones get valid inputs. `undo` takes the writes back."""

    def __init__(self):
        self._calls = []
        self._originals = {}
        self._generators = {randomness.default_generator: randomness.default_generator.get_state()}

    def record(self, function, args, kwargs, written):
        for storage in (tensor.untyped_storage() for tensor in written):
            if storage.data_ptr() not in self._originals:
                self._originals[storage.data_ptr()] = (storage, storage.clone())
        if (generator := kwargs.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())
        result = function(*args, **kwargs)
        self._calls.append((function, _frozen(args), _frozen(kwargs), _frozen(tensors_in(result))))
        return result

    def undo(self):
        for storage, original in self._originals.values():
            if storage.nbytes() == original.nbytes():  # An `out=` argument may have been resized.
                storage.copy_(original)
        for generator, original in self._generators.items():
            generator.set_state(original)
        self._originals.clear()

    def play(self):
        for function, args, kwargs, outputs in self._calls:
            for output, fresh in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                if output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


def _frozen(value):
    """A graph keeps addresses and shapes, and does not notice if a Python tensor is later pointed elsewhere."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return value


_captured = weakref.WeakSet()


class CUDAGraph:
    """As in torch, resetting one frees the cuBLAS workspace of all graphs from its stream (pytorch#193402)."""

    def __init__(self, keep_graph=False):
        self._tape = None
        self._stream = None
        self._has_workspace = True

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if state.tape is not None or self._tape is not None:
            raise RuntimeError(
                "A capture is under way, or this CUDAGraph instance already owns a captured graph."
            )
        state.tape = Tape()
        self._stream = streams.current_stream()
        _captured.add(self)

    def capture_end(self):
        self._tape, state.tape = state.tape, None
        counts.captures += 1
        with on_the_card():
            self._tape.undo()

    def replay(self):
        if self._tape is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if not self._has_workspace:
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered (cuBLAS's workspace was freed)"
            )
        counts.replays += 1
        with on_the_card():
            self._tape.play()

    def reset(self):
        if self._tape is not None:
            for other in _captured:
                other._has_workspace &= other._stream != self._stream
        self._tape = None

    def register_generator_state(self, generator):
        """A tape draws from any generator that it recorded."""


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()
