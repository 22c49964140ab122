"""Lets Ctrl-C and SIGTERM stop a run only at moments when its weights can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
# Two signals within this many seconds count as one, since `timeout` and launchers also signal the
# process group.
_ECHO = 1.0


class Terminated(SystemExit):
    """The process got SIGTERM."""


class Signals:
    def __init__(self) -> None:
        self._received: int | None = None
        self._when = 0.0
        self._allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside the block a signal waits for an `allowed` block, or for the end.

        A second Ctrl-C does not wait. A signal that the program ignores, or handles itself, is
        left to it.
        """
        is_main_thread = threading.current_thread() is threading.main_thread()
        with ExitStack() as stack:
            stack.callback(setattr, self, "_received", None)
            for number, default in _DEFAULTS.items():
                if is_main_thread and signal.getsignal(number) == default:
                    signal.signal(number, self._receive)
                    stack.callback(signal.signal, number, default)
            yield
            self._raise_received()

    @contextmanager
    def allowed(self, allow: bool = True) -> Iterator[None]:
        """A signal stops the block at once, so it must change no weight. False suspends that."""
        outer = self._allowed
        try:
            self._allow(allow)
            yield
        finally:
            self._allow(outer)

    def _allow(self, allow: bool) -> None:
        self._allowed = allow
        if allow:
            self._raise_received()

    def _receive(self, number: int, _: object) -> None:
        if self._received is None:
            self._received = number
            self._when = time.monotonic()
        is_second_ctrl_c = number == signal.SIGINT and time.monotonic() > self._when + _ECHO
        if self._allowed or is_second_ctrl_c:
            self._allowed = False
            self._raise_received()

    def _raise_received(self) -> None:
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received is not None:
            raise Terminated(128 + self._received)
