"""A time limit for the main thread, where a signal can interrupt even `9**9**9`."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from fastgrpo.util.background import TimeLimitError, limit_time, run_into

_AGAIN = 0.1  # seconds between alarms, for code that catches everything
_CLOCKS_DIFFER = 0.01  # seconds


class _Alarm(BaseException):
    """The user's `except Exception` does not catch it."""


def can_set_alarm() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def alarm_after(seconds: float | None) -> Iterator[None]:
    """The block raises `TimeLimitError`. In another thread than the main one, it has no limit."""
    if seconds is None or not can_set_alarm() or _rings_within(seconds):
        yield
        return
    own = _Alarm()
    started = time.monotonic()

    def ring(number: int, frame: FrameType | None) -> None:
        is_early = time.monotonic() < started + seconds - _CLOCKS_DIFFER
        if is_early and callable(outer_handler):  # The block has set an alarm of its own.
            outer_handler(number, frame)
        elif not _is_around_the_block(frame):
            raise own

    outer_handler = signal.signal(signal.SIGALRM, ring)
    outer_left, outer_interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN)
    try:
        yield
    except _Alarm as alarm:
        if alarm is not own:
            raise
        raise TimeLimitError(seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is ring:  # Or the block has put its own in place.
            signal.signal(signal.SIGALRM, outer_handler or signal.SIG_DFL)
        if outer_left:
            left = max(outer_left - (time.monotonic() - started), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, outer_interval)


def call_with_alarm(function: Callable[[], Any], seconds: float | None) -> Any:
    with alarm_after(seconds):
        return function()


def run_here(function: Callable[[], Any], seconds: float | None) -> Future[Any]:
    """Like `Worker.submit`, in this thread. The limit also holds for an awaitable result."""
    limited = functools.partial(call_with_alarm, function, seconds)
    return limit_time(run_into(Future(), limited), seconds)


def _rings_within(seconds: float) -> bool:
    left, _ = signal.getitimer(signal.ITIMER_REAL)
    return 0 < left <= seconds


def _is_around_the_block(frame: FrameType | None) -> bool:
    """Nothing would catch an alarm that is raised as the block is entered or left."""
    if frame is None:
        return False

    return frame.f_code.co_name == "alarm_after" or frame.f_globals is vars(contextlib)
