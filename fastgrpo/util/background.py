"""Runs a user's function beside the training thread, with a time limit.

It runs in another thread, or on an event loop.
"""

import asyncio
import ctypes
import functools
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

Job = Callable[[], Any]
_starting_loop = threading.Lock()


class TimeLimitError(TimeoutError):
    """A call took longer than it was allowed to."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"It gave no result within {seconds:g} seconds.")
        self.seconds = seconds


class _Abandoned(BaseException):
    """Raised in a thread whose time is up. The user's `except Exception` does not catch it."""


class Worker:
    """A thread that runs one call after another.

    Some objects, such as a SQLite connection, must stay in one thread. The thread ends with this
    object, and never keeps Python from exiting.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def submit(self, function: Job, timeout: float | None = None) -> Future[Any]:
        """The future gets the result, which is awaited if need be.

        After `timeout` seconds it gets `TimeLimitError`.
        """
        if self._thread is None:
            self._jobs: SimpleQueue[Job | None] = SimpleQueue()
            self._thread = threading.Thread(
                target=_serve, args=[self._jobs], name="fastgrpo-worker", daemon=True
            )
            self._thread.start()
            weakref.finalize(self, self._jobs.put, None)
        future: Future[Any] = Future()
        has_returned = threading.Event()
        self._jobs.put(functools.partial(run_into, future, function, has_returned.set))

        def on_timeout() -> None:
            if not has_returned.is_set():  # Otherwise the event loop has the work.
                self.abandon()

        return limit_time(future, timeout, on_timeout)

    def abandon(self) -> None:
        """Interrupts the thread, since a loop in Python would slow down training for good.

        A call that is blocked is left to wait.
        """
        thread = self._thread
        self._thread = None
        if thread:
            self._jobs.put(None)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
            )


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    with suppress(_Abandoned):
        while True:
            job = jobs.get()
            if job is None:
                return
            job()
            del job  # It may hold the last reference to its worker.


def run_into(future: Future[Any], function: Job, on_return: Job = lambda: None) -> Future[Any]:
    """Calls `function` in this thread. An awaitable that it returns runs on the event loop."""
    try:
        result = function()
    except BaseException as error:
        if isinstance(error, _Abandoned) or _stops_the_program(error):
            raise
        on_return()
        _fail(future, error)
        return future
    on_return()
    if inspect.isawaitable(result):
        task = asyncio.run_coroutine_threadsafe(_await_into(future, result), event_loop())
        future.add_done_callback(lambda _: task.cancel())
    else:
        with suppress(InvalidStateError):
            future.set_result(result)
    return future


def _stops_the_program(error: BaseException) -> bool:
    """Ctrl-C and a signal's subclass of `SystemExit` do. A plain `exit()` only fails the call."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return isinstance(error, KeyboardInterrupt | SystemExit) and type(error) is not SystemExit


def limit_time(
    future: Future[Any], seconds: float | None, on_timeout: Job = lambda: None
) -> Future[Any]:
    def expire(seconds: float) -> None:
        if not future.done():
            on_timeout()
            _fail(future, TimeLimitError(seconds))

    if seconds is not None:
        timer = threading.Timer(seconds, expire, [seconds])
        timer.daemon = True
        timer.start()
        future.add_done_callback(lambda _: timer.cancel())
    return future


async def _await_into(future: Future[Any], result: Awaitable[Any]) -> None:
    try:
        future.set_result(await result)
    except BaseException as error:  # noqa: BLE001  (An `exit()` would end the loop for everyone.)
        _fail(future, error)


def _fail(future: Future[Any], error: BaseException) -> None:
    if not isinstance(error, Exception):
        error = RuntimeError(f"It was ended by {error!r}.")
    with suppress(InvalidStateError):  # Its time was up already.
        future.set_exception(error)


def event_loop() -> asyncio.AbstractEventLoop:
    """The one loop for all async functions, which runs in a thread of its own.

    A notebook's loop is busy running the cell, and a client that is bound to a loop needs that loop
    to last.
    """
    with _starting_loop:  # The cache alone would let each of several workers start a loop.
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    threading.Thread(target=loop.run_forever, name="fastgrpo-async", daemon=True).start()
    return loop


class _DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Python would wait at its exit for a usual executor's threads."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        return Worker().submit(functools.partial(function, *args, **keywords))
