"""The program that `unit_tests` starts. It reads a job from its input, and runs each test in a process of its own.

It is sent as text to whichever Python the sandbox has, so it uses nothing but the standard library. The code under test
never runs in this process, and never has its output. A test counts as passed only if its process reports a random
word after the test's last line, which no `exit` and no `print` does.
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
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # for prctl
_SPAWNING = ("os.fork", "os.forkpty", "os.system", "os.posix_spawn", "os.exec", "subprocess.Popen")


def main() -> None:
    job = json.load(sys.stdin)
    print("started", flush=True)
    ctypes.CDLL(None).prctl(
        _SET_CHILD_SUBREAPER, 1
    )  # A process that leaves its parent is then still ours to end.
    failures: list[str | None] = []
    for test in job["tests"]:
        failures.append(failure_of(job, job["code"], test))
        if failures[-1] and not job["runs_all"]:
            break
    is_vacuous = not any(failures) and not any(failure_of(job, "", test) for test in job["tests"])
    print(json.dumps([failures, is_vacuous]))


def failure_of(job: dict[str, Any], code: str, test: Any) -> str | None:
    """Why the test fails, or None if it passes."""
    folder, word, (reader, writer) = tempfile.mkdtemp(), os.urandom(16).hex(), os.pipe()
    with (
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        given.write(b"" if isinstance(test, str) else test["input"].encode(errors="replace"))
        given.seek(0)
        if not (child := os.fork()):
            in_child(job, code, test, folder, [given, output, errors], writer, word)
        os.close(writer)
        report = wait_for(child, reader, job["seconds"])
        end_all_children()
        os.close(reader)
        shutil.rmtree(folder, ignore_errors=True)
        if (
            sum(os.fstat(file.fileno()).st_size for file in (output, errors))
            >= job["output_kb"] * 1024
        ):
            return f"It printed more than {job['output_kb']} kB."
        if report != word:
            return report
        output.seek(0)
        if not isinstance(test, str) and lines_of(
            output.read().decode(errors="replace")
        ) != lines_of(test["output"]):
            return "Its output was wrong."
    return None


def lines_of(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def wait_for(child: int, reader: int, seconds: float) -> str:
    deadline, has_ended = time.monotonic() + seconds, False
    while time.monotonic() < deadline:
        if select.select([reader], [], [], 0.02)[0] and (report := os.read(reader, 300)):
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
                if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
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
    write, leave, getpid, own = (
        os.write,
        os._exit,
        os.getpid,
        os.getpid(),
    )  # The code may replace these in `os`.
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream.fileno(), number)
        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        confine(job, folder)
        (run_test if isinstance(test, str) else run_program)(job, code, test)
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
    # Linux counts all of a user's processes and threads, so this limit only stops a flood. The hook below is exact.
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
    give_up_root(folder)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    started, most = mmap.mmap(-1, 8), job["children"]  # All descendants share this count.

    def count_children(event: str, _: object) -> None:
        if event in _SPAWNING:
            if (count := int.from_bytes(started[:], "big")) >= most:
                raise PermissionError(
                    f"The code may start {most} other processes. max_children allows more."
                )
            started[:] = (count + 1).to_bytes(8, "big")

    sys.addaudithook(count_children)


def give_up_root(folder: str) -> None:
    """Notebooks run as root, whom some limits do not bind. It stays so if nobody else could import Python's modules."""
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


def run_program(job: dict[str, Any], code: str, test: object) -> None:
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    try:
        exec(compile(code, "solution.py", "exec"), vars(module))
    except SystemExit as ending:  # A program may end so. Its output decides.
        if ending.code:
            raise RuntimeError(f"It exited with {ending.code!r}.") from None


def run_test(job: dict[str, Any], code: str, test: str) -> None:
    tree, plain_builtins = ast.parse(test), dict(vars(builtins))
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left, node.comparators = (
                checked(node.left),
                [checked(side) for side in node.comparators],
            )
    compiled, run = compile(ast.fix_missing_locations(tree), "test.py", "exec"), exec
    sys.modules["solution"] = solution = types.ModuleType("solution")
    run(compile(code, "solution.py", "exec"), vars(solution))

    sys.modules["__main__"] = module = types.ModuleType("__main__")
    names = vars(module)
    names.update(
        vars(solution), __name__="__main__", __builtins__=plain_builtins, _comparable=comparable
    )
    run(job.get("test_setup_code", ""), names)
    if "unittest" in test:
        vars(__import__("unittest"))["main"] = lambda *_, **__: (
            None
        )  # It would exit. Its cases are run below.
    run(compiled, names)
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            run_definition(node.name, names, job.get("entry_point"))


def run_definition(name: str, names: dict[str, Any], entry_point: str | None) -> None:
    """Runs what a test has only defined: HumanEval's `check`, a function as for pytest, or a class of them."""
    value, unittest = names[name], sys.modules.get("unittest")
    if name == "check" and entry_point:
        value(eval(entry_point, names))
    elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
    elif name.startswith("Test") and isinstance(value, type):
        for method in [method for method in dir(value) if method.startswith("test")]:
            getattr(value(), method)()
    elif name.startswith("test"):
        value()


def checked(side: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_comparable", ast.Load()), [side], [])


def comparable(value: Any) -> Any:
    """Models have learned to return an object that equals everything, which would pass any `assert f(x) == y`."""
    if type(value).__module__ == "solution":
        with suppress(AttributeError, TypeError):
            if value == object():
                raise AssertionError("The code returned an object that equals everything.")
    return value


if __name__ == "__main__":
    main()
