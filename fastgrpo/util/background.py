"""Runs a user's function beside the training thread, with a time limit: in a thread, on an event loop, or forked."""

import asyncio
import ctypes
import functools
import inspect
import multiprocessing
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

Job = Callable[[], Any]
_starting_loop = threading.Lock()


class TimeLimitError(TimeoutError):
    """A call took longer than it was allowed to."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"It gave no result within {seconds:g} seconds.")


class _Abandoned(BaseException):
    """Raised inside a thread whose time is up. It is no `Exception`, so that the user's code does not catch it."""


class Worker:
    """A thread that runs one call after another. Some objects, such as a SQLite connection, must stay in one thread.

    The thread ends with this object, and never keeps Python from exiting.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def submit(self, function: Job, timeout: float | None = None) -> Future[Any]:
        """The future gets the result, which is awaited if need be. After `timeout` seconds it gets `TimeLimitError`."""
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
        limit_time(future, timeout, lambda: None if has_returned.is_set() else self._abandon())
        return future

    def _abandon(self) -> None:
        """A loop in Python would slow down training for good, so it is interrupted. A blocked call is left to wait."""
        thread, self._thread = self._thread, None
        if thread:
            self._jobs.put(None)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
            )


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    with suppress(_Abandoned):
        while job := jobs.get():
            job()
            del job  # It may hold the last reference to its worker.


def run_into(future: Future[Any], function: Job, on_return: Job = lambda: None) -> Future[Any]:
    """Calls `function` in this thread. If it returns an awaitable, that goes on running on the event loop."""
    try:
        result = function()
    except BaseException as error:
        is_stopping = (
            isinstance(error, KeyboardInterrupt | SystemExit) and type(error) is not SystemExit
        )
        if isinstance(error, _Abandoned) or (
            is_stopping and threading.current_thread() is threading.main_thread()
        ):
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
    with suppress(InvalidStateError):  # Its time was up already.
        future.set_exception(
            error if isinstance(error, Exception) else RuntimeError(f"It was ended by {error!r}.")
        )


def event_loop() -> asyncio.AbstractEventLoop:
    """A notebook's own loop is busy running the cell, and a client that is bound to a loop needs it to last."""
    with _starting_loop:  # The cache alone would let each of several workers start a loop.
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fastgrpo-async", daemon=True).start()
    return loop


def call_forked(function: Job, timeout: float | None = None) -> Any:
    """Calls `function` in a copy of this process. That can be stopped even inside compiled code, as in `9**9**9`."""
    context, started = multiprocessing.get_context("fork"), time.monotonic()
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send_outcome, args=(function, writer), daemon=True)
    child.start()
    writer.close()
    try:
        while not reader.poll(0.05):  # A worker can be interrupted only between two waits.
            if not child.is_alive() and not reader.poll():
                raise EOFError
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeLimitError(timeout)
        result, error = reader.recv()
    except EOFError:
        raise RuntimeError("Its process ended without a result.") from None
    finally:
        child.kill()
        child.join()
        reader.close()
    if error is not None:
        raise RuntimeError(error)
    return result


def _send_outcome(function: Job, writer: Connection) -> None:
    """An error travels as text, since not every exception can be unpickled."""
    try:
        writer.send((function(), None))
    except BaseException as error:  # noqa: BLE001
        writer.send((None, f"{type(error).__name__}: {error}"))
