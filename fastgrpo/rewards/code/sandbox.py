"""Starts `inside.runner` in another Python, and finds a sandbox that holds on this machine."""

import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

OWN = ("bubblewrap", "landlock", "nobody")  # the strongest first

# A sandbox's own command may need the user's settings, such as DOCKER_HOST. It gets no others.
_PASSED_VARIABLES = re.compile("PATH|HOME|DOCKER_.*|XDG_.*")
_MODULES = ("confinement", "plain", "remote", "solution", "testing", "runner")  # as they import
_BOOTSTRAP = """
import json, sys, types
for name, source in json.loads(sys.argv.pop()):
    module = sys.modules["fastgrpo.rewards.code.inside." + name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""
_START_SECONDS = 60  # for the sandbox itself
_SPARE_SECONDS = 20  # for the runner, beyond a test's limit
_PROBE = """
import contextlib, os, random
open("own", "w").close()
for attempt in (
    lambda: os.truncate(file, 1),
    lambda: open(file, "a").write("more"),
    lambda: open(file + ".new", "w"),
    lambda: os.remove(file),
):
    with contextlib.suppress(OSError):
        attempt()
"""


class Result(NamedTuple):
    failure: str | None
    output: str = ""


class Runner:
    """It runs one test after another, and starts again if the code under test has ended it."""

    def __init__(self, sandbox: str) -> None:
        self._sandbox = sandbox
        self._stack = ExitStack()
        self._pipes: tuple[Connection, Connection] | None = None

    def run(self, job: Mapping[str, Any], test: Mapping[str, Any] | None = None) -> Result:
        """A `job` has the limits. With `code` and `input` it is a program, and has no `test`."""
        jobs, results = self._pipes or self._start()
        with suppress(EOFError, OSError):
            jobs.send_bytes(json.dumps({**job, "sandbox": self._sandbox}).encode())
            if test is not None:
                jobs.send_bytes(json.dumps(test).encode())
            if results.poll(job["seconds"] + _SPARE_SECONDS):
                return Result(**json.loads(results.recv_bytes()))
        self.close()
        return Result("The code stopped the process that was testing it.")

    def close(self) -> None:
        self._pipes = None
        self._stack.close()

    def _start(self) -> tuple[Connection, Connection]:
        enter = self._stack.enter_context
        folder = enter(tempfile.TemporaryDirectory("", "fastgrpo-", ignore_cleanup_errors=True))
        Path(folder).chmod(0o711)  # The tests may run as another user.
        errors = enter(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        variables = {
            name: value for name, value in os.environ.items() if _PASSED_VARIABLES.fullmatch(name)
        }
        command = _python_command(self._sandbox)
        process = subprocess.Popen(
            [*command, "-I", "-X", "utf8", "-c", _BOOTSTRAP, _sources()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=folder,
            env=variables | {"TMPDIR": folder},
            start_new_session=True,
        )
        enter(process)
        self._stack.callback(_end_group, process.pid)
        assert process.stdin is not None
        assert process.stdout is not None
        jobs = enter(Connection(os.dup(process.stdin.fileno()), readable=False))
        results = enter(Connection(os.dup(process.stdout.fileno()), writable=False))
        with suppress(EOFError, OSError):
            if results.poll(_START_SECONDS) and results.recv_bytes(16) == b"started":
                self._pipes = (jobs, results)
                return self._pipes
        errors.seek(0)
        cause = errors.read().strip()[-500:]
        raise RuntimeError(f"The command {shlex.join(command[:4])} did not start a Python: {cause}")


def choose(sandbox: object) -> str:
    """The option `sandbox` of `unit_tests`, with None made the strongest of ours that holds."""
    if sys.platform != "linux":
        raise OSError("unit_tests needs Linux, for its limits. On Windows, use WSL")
    if not isinstance(sandbox, str | None):
        raise TypeError(
            f'sandbox is a {type(sandbox).__name__}. Give "bubblewrap", or a command as one string'
        )
    if sandbox and sandbox not in OWN:
        return sandbox
    candidates = [sandbox] if sandbox else OWN
    for name in candidates:
        if _fault_of(name) is None:
            return name
    faults = " ".join(f"With {name}: {_fault_of(name)}" for name in candidates)
    raise RuntimeError(
        f"No sandbox holds here, so the model's code could harm your files. {faults} Run `apt "
        'install bubblewrap`, give a command as `sandbox`, or accept that with sandbox="none"'
    )


@functools.cache
def _fault_of(sandbox: str) -> str | None:
    """Runs code that tries to change a file of the user's. None if it runs, and cannot."""
    runner = Runner(sandbox)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        file = Path(folder, "file")
        file.write_text("whole")
        file.chmod(0o644)
        code = f"file = {str(file)!r}{_PROBE}"
        limits = {"seconds": 30, "memory_mb": 1024, "output_kb": 64, "children": 0}
        try:
            failure = runner.run({"code": code, "input": "", **limits}).failure
        except (OSError, RuntimeError) as error:
            failure = str(error)
        finally:
            runner.close()
        if list(Path(folder).iterdir()) != [file] or file.read_text() != "whole":
            return "It changed a file outside its folder."
        return failure and failure.rstrip(".") + "."


def _python_command(sandbox: str) -> list[str]:
    if sandbox == "bubblewrap":
        return _bubblewrap()
    if sandbox in (*OWN, "none"):
        return [sys.executable]
    return shlex.split(sandbox)


def _bubblewrap() -> list[str]:
    from fastgrpo.rewards.code.inside.confinement import SYSTEM_PATHS  # It needs Linux.

    command = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--tmpfs", "/tmp", "--setenv", "TMPDIR", "/tmp"]
    command += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/tmp"]
    for path in (*SYSTEM_PATHS, sys.base_prefix, sys.prefix):
        command += ["--ro-bind-try", path, path]
    return [*command, sys.executable]


@functools.cache
def _sources() -> str:
    inside = Path(__file__).with_name("inside")
    return json.dumps([(name, (inside / f"{name}.py").read_text()) for name in _MODULES])


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
