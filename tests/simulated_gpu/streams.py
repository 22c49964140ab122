"""Streams and events. All work is done at once and in order, so only a wait by the host has any effect."""

import time

from tests.simulated_gpu.state import wait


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
            raise RuntimeError("Both events must be created with enable_timing=True and be recorded.")
        return 1000 * (end._time - self._time)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = device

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
