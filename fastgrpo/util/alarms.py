"""A time limit for the main thread, where a signal can interrupt even `9**9**9`."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from fastgrpo.util.background import TimeLimitError

_AGAIN = 0.1  # seconds between alarms, for code that catches everything
_CLOCKS_DIFFER = 0.01  # seconds


class _Alarm(BaseException):
    """The user's `except Exception` does not catch it."""


def can_set_alarm() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def call_with_alarm(function: Callable[[], Any], seconds: float | None) -> Any:
    """It raises `TimeLimitError`. In another thread than the main one, there is no limit."""
    if seconds is None or not can_set_alarm():
        return function()
    outer_left, outer_interval = signal.getitimer(signal.ITIMER_REAL)
    if 0 < outer_left <= seconds:
        return function()
    own = _Alarm()
    is_running = True

    started = time.monotonic()

    def ring(number: int, frame: FrameType | None) -> None:
        is_early = time.monotonic() < started + seconds - _CLOCKS_DIFFER
        if is_early and callable(outer_handler):  # The function has set an alarm of its own.
            outer_handler(number, frame)
        elif is_running:
            raise own

    outer_handler = signal.signal(signal.SIGALRM, ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN)
            return function()
        finally:
            is_running = False
    except _Alarm as alarm:
        if alarm is not own:
            raise
        raise TimeLimitError(seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is ring:  # Or the function has put its own in place.
            signal.signal(signal.SIGALRM, outer_handler or signal.SIG_DFL)
        if outer_left:
            left = max(outer_left - (time.monotonic() - started), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, outer_interval)
