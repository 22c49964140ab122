"""Streams and events. All work is done at once and in order, so only a wait by the host has any effect."""

import contextlib
import itertools
import time

import torch

from tests.simulated_gpu.state import state, wait


class Event:
    def __init__(self, enable_timing=False, **options):
        self._is_timed, self._time = enable_timing, None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        """A stream waits, and the host does not."""

    def query(self):
        return True

    def synchronize(self):
        wait("Event.synchronize")

    def elapsed_time(self, end):
        """Milliseconds on the host, which say nothing about a card."""
        if not (self._is_timed and end._is_timed) or None in (self._time, end._time):
            raise RuntimeError(
                "Both events must be created with enable_timing=True and be recorded."
            )
        return 1000 * (end._time - self._time)


class Stream:
    """As in torch, new streams come in turn from a pool of 32."""

    _ids = itertools.cycle(range(1, 33))

    def __init__(self, device=None, priority=0, *, stream_id=None):
        self.device = torch.device("cuda", 0)
        self.stream_id = next(self._ids) if stream_id is None else stream_id

    def __eq__(self, other):
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self):
        return self.stream_id

    def wait_stream(self, stream):
        """This stream waits, and the host does not."""

    def wait_event(self, event):
        """This stream waits, and the host does not."""

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait("Stream.synchronize")


DEFAULT = Stream(stream_id=0)


def current_stream(device=None):
    return state.stream or DEFAULT


def set_stream(stream):
    state.stream = stream


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)
