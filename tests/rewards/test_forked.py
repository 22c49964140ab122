"""`call_forked`, which puts a time limit on scorers, mathematics and tools."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastgrpo.util.background import TimeLimitError, Worker, call_forked


def test_a_closure_needs_no_pickling_and_its_changes_are_lost():
    lock, seen = threading.Lock(), []
    assert call_forked(lambda: seen.append(lock.locked()) or seen) == [False]
    assert seen == []
    assert call_forked(lambda: "x" * 10**6) == "x" * 10**6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1 / 0, "^ZeroDivisionError: division by zero$"),
        (lambda: lambda: None, "local object|pickle"),
        (lambda: os._exit(1), "ended without a result"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "ended without a result"),
    ],
)
def test_a_failure_is_reported_without_waiting_for_the_limit(function, message):
    with pytest.raises(RuntimeError, match=message):
        call_forked(function, 60)


@pytest.mark.parametrize("endless", ["9**9**9", "sum(range(10**18))"])
def test_compiled_code_is_stopped_on_time(endless):
    before, started = multiprocessing.active_children(), time.monotonic()
    with pytest.raises(TimeLimitError, match=r"within 0\.2 seconds"):
        call_forked(lambda: eval(endless), 0.2)
    assert time.monotonic() - started < 3
    assert set(multiprocessing.active_children()) <= set(before)


def test_the_child_ends_when_its_worker_runs_out_of_time():
    before = set(multiprocessing.active_children())
    future = Worker().submit(lambda: call_forked(lambda: time.sleep(60)), 0.5)
    assert isinstance(future.exception(), TimeLimitError)
    deadline = time.monotonic() + 10
    while set(multiprocessing.active_children()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_death_is_noticed_while_other_children_live():
    with ThreadPoolExecutor(8) as pool:
        pairs = [
            (
                pool.submit(call_forked, lambda: os._exit(1)),
                pool.submit(call_forked, lambda: time.sleep(60), 3),
            )
            for _ in range(4)
        ]
        for dying, living in pairs:
            assert isinstance(dying.exception(), RuntimeError)
            assert not living.done()
