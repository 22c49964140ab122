"""Calls a function in a copy of this process, and leaves nothing of that copy running."""

import atexit
import ctypes
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress
from typing import Any

import psutil

from fastgrpo.util.background import Job, TimeLimitError

_SET_PARENT_DEATH_SIGNAL = 1  # for prctl
_forking = threading.RLock()
_children: dict[int, Any] = {}  # for each call under way, a shared number with its process's id


def call_forked(function: Job, timeout: float | None = None) -> Any:
    """Unlike a thread, the copy can be stopped inside any compiled code."""
    import pebble

    fork = multiprocessing.get_context("fork")
    start = pebble.concurrent.process(mp_context=fork)(_pickled_result)
    child = fork.RawValue("i", 0)
    with _forking:  # A child forked meanwhile would hold this one's pipe open, and hide its death.
        future = start(function, child)
    deadline = time.monotonic() + (timeout or math.inf)
    _children[id(child)] = child
    try:
        while not future.done():  # A worker can be interrupted only between two waits.
            if time.monotonic() > deadline:
                raise TimeLimitError(timeout or 0)
            futures.wait([future], timeout=0.05)
        return pickle.loads(future.result())
    except pebble.ProcessExpired:
        raise RuntimeError("Its process ended without a result.") from None
    finally:
        del _children[id(child)]
        _end(child.value, is_running=not future.done())
        futures.wait([future], timeout=1)
        future.cancel()


def _pickled_result(function: Job, own_id: Any) -> bytes:
    """Runs in the child. An error travels as text, since not every exception can be unpickled."""
    os.setpgid(0, 0)
    own_id.value = os.getpid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A handler could not run inside compiled code.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    try:
        return pickle.dumps(function())
    except BaseException as error:  # noqa: BLE001
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    finally:
        _end_descendants(os.getpid())


def _end(child: int, *, is_running: bool) -> None:
    if not child:
        return
    if is_running:
        _end_descendants(child)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)


def _end_descendants(parent: int) -> None:
    """Some may have left its process group."""
    with suppress(psutil.Error):
        for process in psutil.Process(parent).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


@atexit.register
def _end_all() -> None:
    for child in list(_children.values()):
        _end(child.value, is_running=True)
