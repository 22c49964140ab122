"""The program that `unit_tests` starts. It reads a job, and runs each test in its own process.

It is sent as text to whichever Python the sandbox has, so it uses nothing but the standard library.
The code under test never runs in this process, and cannot write to its output. A test counts as
passed only if its process reports a random word after the test's last line, which no `exit` and no
`print` does.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import json
import mmap
import os
import resource
import select
import shutil
import signal
import sys
import tempfile
import time
import types
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_NOBODY = 65534
_SPARE_THREADS = 64
_SET_PARENT_DEATH_SIGNAL = 1  # for prctl
_SET_CHILD_SUBREAPER = 36
_SPAWNING = ("os.fork", "os.forkpty", "os.system", "os.posix_spawn", "os.exec", "subprocess.Popen")


def main() -> None:
    job = json.load(sys.stdin)
    print("started", flush=True)
    # A process that leaves its parent then becomes our child, so we can still end it.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    failures: list[str | None] = []
    for test in job["tests"]:
        failures.append(failure_of(job, job["code"], test))
        if failures[-1] and not job["runs_all"]:
            break
    is_vacuous = not any(failures) and not any(failure_of(job, "", test) for test in job["tests"])
    print(json.dumps([failures, is_vacuous]))


def failure_of(job: dict[str, Any], code: str, test: Any) -> str | None:
    """Why the test fails, or None if it passes."""
    folder = tempfile.mkdtemp()
    word = os.urandom(16).hex()
    reader, writer = os.pipe()
    with (
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        is_program = not isinstance(test, str)
        if is_program:
            given.write(test["input"].encode(errors="replace"))
            given.seek(0)
        child = os.fork()
        if child == 0:
            in_child(
                job, code, test, folder, streams=[given, output, errors], writer=writer, word=word
            )
        os.close(writer)
        report = wait_for(child, reader, job["seconds"])
        end_all_children()
        os.close(reader)
        shutil.rmtree(folder, ignore_errors=True)
        printed = os.fstat(output.fileno()).st_size + os.fstat(errors.fileno()).st_size
        if printed >= job["output_kb"] * 1024:
            return f"It printed more than {job['output_kb']} kB."
        if report != word:
            return report
        if is_program:
            output.seek(0)
            text = output.read().decode(errors="replace")
            if lines_of(text) != lines_of(test["output"]):
                return "Its output was wrong."
    return None


def lines_of(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def wait_for(child: int, reader: int, seconds: float) -> str:
    """What the child reports, or why it has reported nothing."""
    deadline = time.monotonic() + seconds
    has_ended = False
    while time.monotonic() < deadline:
        readable, _, _ = select.select([reader], [], [], 0.02)
        if readable:
            report = os.read(reader, 300)
            if report:
                return report.decode(errors="replace")
        if has_ended:
            return "It exited before the end of the test."
        has_ended = os.waitpid(child, os.WNOHANG)[0] == child
    return f"It took more than {seconds:g} seconds."


def end_all_children() -> None:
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


def in_child(
    job: dict[str, Any],
    code: str,
    test: Any,
    folder: str,
    streams: list[IO[bytes]],
    writer: int,
    word: str,
) -> None:
    """Never returns."""
    # The code under test may replace these in `os`.
    write = os.write
    leave = os._exit
    getpid = os.getpid
    own = getpid()
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream.fileno(), number)
        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        confine(job, folder)
        if isinstance(test, str):
            run_test(job, code, test)
        else:
            run_program(code)
        sys.stdout.flush()
        report = word
    except SystemExit:
        report = "It exited before the end of the test."
    except BaseException as error:  # noqa: BLE001
        report = f"{type(error).__name__}: {error}".rstrip(": ")
    finally:
        with suppress(BaseException):
            if getpid() == own:
                write(writer, report.encode(errors="replace")[:300])
        leave(0)


def confine(job: dict[str, Any], folder: str) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(
        HOME=folder, TMPDIR=folder, PATH=os.defpath, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    )
    tempfile.tempdir = folder
    set_limits(job)
    give_up_root(folder)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    limit_children(job["children"])


def set_limits(job: dict[str, Any]) -> None:
    # Linux counts all of a user's processes and threads, so its limit on them only stops a flood.
    # `limit_children` is exact.
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    for kind, value in (
        (resource.RLIMIT_AS, job["memory_mb"] * 2**20),
        (resource.RLIMIT_FSIZE, job["output_kb"] * 1024),
        (resource.RLIMIT_CPU, job["seconds"] * (job["children"] + 1) + 2),
        (resource.RLIMIT_NPROC, running + job["children"] + _SPARE_THREADS),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # The sandbox has set a lower limit.
            resource.setrlimit(kind, (int(value), int(value)))


def limit_children(most: int) -> None:
    started = mmap.mmap(-1, 8)  # All descendants share this count.

    def count_children(event: str, _: object) -> None:
        if event in _SPAWNING:
            count = int.from_bytes(started[:], "big")
            if count >= most:
                raise PermissionError(
                    f"The code may start {most} other processes. max_children allows more."
                )
            started[:] = (count + 1).to_bytes(8, "big")

    sys.addaudithook(count_children)


def give_up_root(folder: str) -> None:
    """Becomes the user `nobody`, unless that user could not import Python's modules.

    Notebooks run as root, whom some limits do not bind.
    """
    paths = [path for path in sys.path if Path(path).exists()]
    with suppress(OSError):  # This is not root, or the sandbox has only one user.
        os.chown(folder, _NOBODY, _NOBODY)
        os.seteuid(_NOBODY)
        can_import = all(os.access(path, os.R_OK, effective_ids=True) for path in (*paths, folder))
        os.seteuid(0)
        if can_import:
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)


def run_program(code: str) -> None:
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    try:
        exec(compile(code, "solution.py", "exec"), vars(module))
    except SystemExit as ending:  # A program may end so. Its output decides.
        if ending.code:
            raise RuntimeError(f"It exited with {ending.code!r}.") from None


def run_test(job: dict[str, Any], code: str, test: str) -> None:
    # These are taken before the code runs, since it may replace them.
    plain_builtins = dict(vars(builtins))
    run = exec
    tree = ast.parse(test)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left = checked(node.left)
            node.comparators = [checked(side) for side in node.comparators]
    compiled = compile(ast.fix_missing_locations(tree), "test.py", "exec")
    sys.modules["solution"] = solution = types.ModuleType("solution")
    run(compile(code, "solution.py", "exec"), vars(solution))

    sys.modules["__main__"] = module = types.ModuleType("__main__")
    names = vars(module)
    names.update(
        vars(solution), __name__="__main__", __builtins__=plain_builtins, _comparable=comparable
    )
    run(job.get("test_setup_code", ""), names)
    if "unittest" in test:
        # `unittest.main` would exit. The test's cases are run below.
        vars(__import__("unittest"))["main"] = lambda *_, **__: None
    run(compiled, names)
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            run_definition(node.name, names, job.get("entry_point"))


def run_definition(name: str, names: dict[str, Any], entry_point: str | None) -> None:
    """Runs what a test has only defined: HumanEval's `check`, a test function or a test class."""
    value = names[name]
    unittest = sys.modules.get("unittest")
    if name == "check" and entry_point:
        value(eval(entry_point, names))
    elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
    elif name.startswith("Test") and isinstance(value, type):
        for method in dir(value):
            if method.startswith("test"):
                getattr(value(), method)()
    elif name.startswith("test"):
        value()


def checked(side: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_comparable", ast.Load()), [side], [])


def comparable(value: Any) -> Any:
    """Refuses an object that equals everything, which would pass any `assert f(x) == y`."""
    if type(value).__module__ == "solution":
        with suppress(AttributeError, TypeError):
            if value == object():
                raise AssertionError("The code returned an object that equals everything.")
    return value


if __name__ == "__main__":
    main()
