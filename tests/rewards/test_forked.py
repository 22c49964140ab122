"""`call_forked`, which puts a time limit on scorers, mathematics and tools."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fastgrpo.util.background import TimeLimitError, Worker
from fastgrpo.util.forks import call_forked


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


def sleepers():
    alive = psutil.process_iter(["cmdline", "status"])
    return [each for each in alive if each.info["cmdline"] == ["sleep", "87.654"]]


def wait_until_none_is_left():
    deadline = time.monotonic() + 10
    while sleepers():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("seconds", [0, 60])
def test_what_the_child_started_ends_with_it(seconds):
    def starts():
        subprocess.run("sleep 87.654 &", shell=True)
        subprocess.Popen(["sleep", "87.654"], start_new_session=True)
        time.sleep(seconds)

    with contextlib.suppress(TimeLimitError):
        call_forked(starts, 1)
    wait_until_none_is_left()


def test_python_exits_though_calls_are_still_under_way():
    program = """
import asyncio, subprocess, time
from fastgrpo.util.background import Worker
from fastgrpo.util.forks import call_forked
Worker().submit(lambda: asyncio.to_thread(time.sleep, 3600))
Worker().submit(lambda: call_forked(lambda: subprocess.run(["sleep", "87.654"])))
time.sleep(1)
"""
    subprocess.run([sys.executable, "-c", program], timeout=60, check=True)
    wait_until_none_is_left()
