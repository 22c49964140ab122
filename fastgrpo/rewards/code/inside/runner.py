"""The program in the sandbox. It reads jobs from its input, and runs each in new processes.

The code under test is a copy of this process, and could search its memory. So this process never
reads a test or an expected output.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NoReturn

from fastgrpo.rewards.code.inside.confinement import confine, guard_the_runner
from fastgrpo.rewards.code.inside.remote import Channel
from fastgrpo.rewards.code.inside.solution import load, run_program
from fastgrpo.rewards.code.inside.testing import ENDED_EARLY, PASSED, report_on

_LONGEST_REASON = 300


def main() -> None:
    jobs = Connection(os.dup(0), writable=False)
    results = Connection(os.dup(1), readable=False)
    guard_the_runner()
    results.send_bytes(b"started")
    while True:
        try:
            job = json.loads(jobs.recv_bytes())
        except EOFError:
            return
        trial = _Trial(job, jobs, results)
        results.send_bytes(json.dumps(trial.run()).encode())


class _Trial:
    """One test, with its own folder and processes.

    A program's process ends as any Python does, by way of these frames. So they clean up in no
    `finally`, and catch nothing.
    """

    def __init__(self, job: Mapping[str, Any], jobs: Connection, results: Connection) -> None:
        self._job = job
        self._jobs = jobs
        self._results = results
        self._folder = Path(tempfile.mkdtemp())
        (self._folder / "work").mkdir()
        (self._folder / "input").write_bytes(job.get("input", "").encode(errors="replace"))
        self._input = (self._folder / "input").open("rb")
        self._output = (self._folder / "output").open("w+b")
        self._errors = (self._folder / "errors").open("w+b")
        self._is_late = False

    def run(self) -> dict[str, Any]:
        """`failure` says why the test failed, or is None. `output` is what was printed."""
        failure = self._run_program() if "input" in self._job else self._run_test()
        _end_all_children()
        limit = self._job["output_kb"]
        if _size(self._output) + _size(self._errors) >= limit * 1024:
            failure = f"It printed more than {limit} kB."
        elif self._is_late:
            failure = f"It took more than {self._job['seconds']:g} seconds."
        output = "" if failure else _text(self._output)
        for stream in (self._input, self._output, self._errors):
            stream.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return {"failure": failure and failure[:_LONGEST_REASON], "output": output}

    def _run_program(self) -> str | None:
        def run() -> NoReturn:
            self._confine()
            run_program(self._job["code"])
            sys.exit()

        status = self._wait_for(_fork(run))
        if status == 0:
            return None
        *_, last_words = ["", *_text(self._errors).strip().splitlines()]
        return last_words or f"It exited with {status}."

    def _run_test(self) -> str | None:
        codes_end, tests_end = Pipe()

        def serve_the_code() -> None:
            tests_end.close()
            self._confine()
            Channel(codes_end, is_guarded=False).serve(load)

        code = _fork(_never_returning(serve_the_code))
        codes_end.close()
        reader, writer = os.pipe()  # The code's process was made before it, and cannot reach it.

        def run_the_test() -> None:
            test = json.loads(self._jobs.recv_bytes())
            self._confine()
            report = report_on(test, Channel(tests_end, is_guarded=True))
            os.write(writer, report.encode(errors="replace")[:_LONGEST_REASON])

        tester = _fork(_never_returning(run_the_test))
        tests_end.close()
        os.close(writer)
        self._wait_for(tester)
        os.kill(code, signal.SIGKILL)
        os.waitpid(code, 0)
        _end_all_children()
        with os.fdopen(reader, errors="replace") as pipe:
            report = pipe.read()
        return None if report == PASSED else report or ENDED_EARLY

    def _confine(self) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        self._jobs.close()
        self._results.close()
        for number, stream in enumerate((self._input, self._output, self._errors)):
            os.dup2(stream.fileno(), number)
        confine(self._job, self._folder)

    def _wait_for(self, child: int) -> int:
        """Its exit status. It is ended when its time is up."""

        def end(*_: object) -> None:
            self._is_late = True
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)

        signal.signal(signal.SIGALRM, end)
        signal.setitimer(signal.ITIMER_REAL, self._job["seconds"])
        _, status = os.waitpid(child, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return os.waitstatus_to_exitcode(status)


def _fork(run: Callable[[], NoReturn]) -> int:
    child = os.fork()
    if child == 0:
        run()
    return child


def _never_returning(function: Callable[[], None]) -> Callable[[], NoReturn]:
    leave = os._exit  # The code under test may replace it in `os`.

    def run() -> NoReturn:
        with suppress(BaseException):
            function()
        leave(0)

    return run


def _size(stream: IO[bytes]) -> int:
    return os.fstat(stream.fileno()).st_size


def _text(stream: IO[bytes]) -> str:
    return os.pread(stream.fileno(), _size(stream), 0).decode(errors="replace")


def _end_all_children() -> None:
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        for status in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                after_name = status.read_bytes().rpartition(b")")[2]
                parent = int(after_name.split()[1])
                if parent == os.getpid():
                    os.kill(int(status.parent.name), signal.SIGKILL)
