"""`unit_tests`: runs the code of a completion against its row's tests, in other processes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastgrpo.data.chats import from_cell
from fastgrpo.rewards.texts import answers_of

_COLUMNS = ("tests", "test_list", "test")  # ours, MBPP's and HumanEval's
_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+]*)[^\n]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_START_SECONDS = 60  # for the sandbox itself
# Programs that fought over a core would run out of time, so all calls together use each core once.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
_free_cores = threading.Semaphore(_CORES)


class _Verdict(NamedTuple):
    reward: float | None
    note: str


def unit_tests(
    completions: Sequence[Any],
    *,
    tests_column: str | None = None,
    max_seconds: float = 5.0,
    max_memory_mb: int = 1024,
    max_output_kb: int = 1024,
    max_children: int = 0,
    partial_credit: bool = False,
    sandbox: str | None = None,
    **keywords: Any,
) -> list[float | None]:
    """1 if the completion's Python code passes all of its row's tests, else 0. None for a row without tests.

    The `tests` column holds one test or a list of them. A test is Python code, such as `assert add(1, 2) == 3`, or
    `{"input": ..., "output": ...}` for a whole program. The limits hold for each test. With `partial_credit`, the
    reward is the share of the tests that pass.

    Without a `sandbox`, the code can read your files and use the network. `sandbox="bubblewrap"` prevents that, and so
    can any command that starts a Python, such as "docker run --rm -i --network none python:3.12 python".
    """
    limits = {
        "seconds": max_seconds,
        "memory_mb": max_memory_mb,
        "output_kb": max_output_kb,
        "children": max_children,
    }
    for name, value in limits.items():
        if (
            not isinstance(value, int | float)
            or not 0 <= value < 1e9
            or (not value and name != "children")
        ):
            raise ValueError(f"max_{name}={value!r:.40} is not valid. Give a number above 0")
    command, column = (
        _command(sandbox),
        tests_column or next((name for name in _COLUMNS if name in keywords), None),
    )
    if column not in keywords:
        raise ValueError(
            f"The data has no column {column or 'tests'!r}. Add it, or name another with tests_column"
        )

    def job(index: int, answer: str) -> str:
        row = {
            name: keywords[name][index]
            for name in ("entry_point", "test_setup_code")
            if name in keywords
        }
        work = {
            "code": _code_in(answer),
            "tests": _tests_in(keywords[column][index]),
            "runs_all": bool(partial_credit),
        }
        return json.dumps(
            work | limits | {name: value for name, value in row.items() if isinstance(value, str)}
        )

    jobs = [job(index, answer) for index, answer in enumerate(answers_of(completions, keywords))]
    with ThreadPoolExecutor(_CORES) as pool:  # Equal completions are run once.
        verdicts = dict(
            zip(
                distinct := set(jobs),
                pool.map(lambda each: _judge(each, command), distinct),
                strict=True,
            )
        )
    if log_extra := keywords.get("log_extra"):
        log_extra("tests", [verdicts[each].note for each in jobs])
    return [verdicts[each].reward for each in jobs]


def _code_in(answer: str) -> str:
    """The last block of Python that defines something, since an example of its use often follows it."""
    blocks = [
        code
        for kind, code in _FENCED.findall(answer)
        if kind.lower() in ("", "python", "python3", "py")
    ]
    defining = [
        code for code in blocks if re.search(r"^\s*(?:def|class|async def) ", code, re.MULTILINE)
    ]
    bare = (
        re.sub(r"\A.*<answer>(.*)</answer>.*\Z", r"\1", answer, flags=re.DOTALL)
        if "</answer>" in answer
        else answer
    )
    return textwrap.dedent((defining or blocks or [bare])[-1])


def _tests_in(cell: Any) -> list[Any]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and cell.lstrip().startswith(
        ("[", "{")
    ):  # A CSV holds a list as text.
        cell = listed if isinstance(listed := from_cell(cell), list | dict) else cell
    if isinstance(cell, Mapping) and {"inputs", "outputs"} <= cell.keys():
        cell = [
            {"input": given, "output": wanted}
            for given, wanted in zip(cell["inputs"], cell["outputs"], strict=True)
        ]
    tests = [
        each
        for each in (cell if isinstance(cell, list | tuple) else [cell])
        if each == each and each is not None
    ]
    for test in tests:
        is_program = isinstance(test, Mapping) and all(
            isinstance(test.get(key), str) for key in ("input", "output")
        )
        if not (is_program or isinstance(test, str)):
            raise ValueError(
                f'A test is {test!r:.80}. It must be Python code, or {{"input": "...", "output": "..."}}'
            )
    return [test for test in tests if not isinstance(test, str) or test.strip()]


def _command(sandbox: object) -> list[str]:
    if sys.platform != "linux":
        raise OSError("unit_tests needs Linux, for its limits. On Windows, use WSL")
    if not isinstance(sandbox, str | None):
        raise TypeError(
            f'sandbox is a {type(sandbox).__name__}. Give "bubblewrap", or a command as one string'
        )
    if sandbox != "bubblewrap":
        return shlex.split(sandbox) if sandbox else [sys.executable]
    visible = (
        "/usr",
        "/bin",
        "/lib",
        "/lib64",
        "/etc/alternatives",
        "/etc/ld.so.cache",
        sys.base_prefix,
        sys.prefix,
    )
    mounts = [word for path in visible for word in ("--ro-bind-try", path, path)]
    own = [
        "--tmpfs",
        "/tmp",
        "--setenv",
        "TMPDIR",
        "/tmp",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
        "--chdir",
        "/tmp",
    ]
    return [
        "bwrap",
        "--unshare-all",
        "--die-with-parent",
        "--cap-drop",
        "ALL",
        *own,
        *mounts,
        sys.executable,
    ]


def _judge(job: str, command: list[str]) -> _Verdict:
    work = json.loads(job)
    if not work["tests"]:
        return _Verdict(None, "The row has no tests.")
    if not work["code"].strip():
        return _Verdict(0.0, "The answer has no code.")
    with _free_cores:
        output, errors = _run(
            job, command, _START_SECONDS + (len(work["tests"]) + 1) * 2 * work["seconds"]
        )
    started, *lines = output.splitlines() or [""]
    if started != "started":
        raise RuntimeError(
            f"The command {shlex.join(command[:8])} did not start a Python: {errors.strip()[-500:]}"
        )
    try:
        failures, passes_without_code = json.loads(lines[-1])
    except (ValueError, LookupError, TypeError):
        return _Verdict(0.0, "The code stopped the process that was testing it.")
    if passes_without_code:
        return _Verdict(
            None,
            "The tests pass even without any code. Make them call it, or add an entry_point column.",
        )
    share = failures.count(None) / len(work["tests"])
    first = next(
        (f"Test {number}: {why}" for number, why in enumerate(failures, 1) if why),
        "All tests passed.",
    )
    return _Verdict(share if work["runs_all"] else float(share == 1), first)


def _run(job: str, command: list[str], timeout: float) -> tuple[str, str]:
    """A sandbox's own command may need the user's settings, such as DOCKER_HOST. It gets no other variables."""
    needed = {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch("PATH|HOME|DOCKER_.*|XDG_.*", name)
    }
    source, pipe = Path(__file__).with_name("runner.py").read_text(), subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(prefix="fastgrpo-tests-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [*command, "-I", "-X", "utf8", "-c", source],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=folder,
            env=needed | {"TMPDIR": folder},
            start_new_session=True,
            text=True,
            errors="replace",
        ) as process,
    ):
        Path(folder).chmod(0o711)  # The tests may run as another user.
        try:
            return process.communicate(job, timeout)
        except subprocess.TimeoutExpired as error:
            return (error.output or b"").decode(
                errors="replace"
            ), f"It gave no result in {timeout:g} seconds."
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
