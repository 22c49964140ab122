"""`unit_tests`: runs the code of a completion against its row's tests, in other processes."""

import json
import os
import re
import shlex
import textwrap
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fastgrpo.data.chats import from_cell
from fastgrpo.rewards.code.sandbox import python_command, run_job
from fastgrpo.rewards.texts import answers_of

_COLUMNS = ("tests", "test_list", "test")  # ours, MBPP's and HumanEval's
_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+]*)[^\n]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_PYTHON_FENCES = ("", "python", "python3", "py")
_DEFINITION = re.compile(r"^\s*(?:def|class|async def) ", re.MULTILINE)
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
    """1 if the completion's Python code passes all of its row's tests, else 0.

    The `tests` column holds one test or a list of them, and a row without any gets None. A test is
    Python code, such as `assert add(1, 2) == 3`, or `{"input": ..., "output": ...}` for a whole
    program. The limits hold for each test. With `partial_credit`, the reward is the share of the
    tests that pass.

    Without a `sandbox`, the code can read your files and use the network. `sandbox="bubblewrap"`
    prevents that, and so can any command that starts a Python, such as
    "docker run --rm -i --network none python:3.12 python".
    """
    limits = {
        "seconds": max_seconds,
        "memory_mb": max_memory_mb,
        "output_kb": max_output_kb,
        "children": max_children,
    }
    _check_limits(limits)
    command = python_command(sandbox)
    column = tests_column or _usual_column(keywords)
    if column not in keywords:
        raise ValueError(
            f"The data has no column {column!r}. Add it, or name another with tests_column"
        )

    jobs = []
    for index, answer in enumerate(answers_of(completions, keywords)):
        job = {
            "code": _code_in(answer),
            "tests": _tests_in(keywords[column][index]),
            "runs_all": bool(partial_credit),
            **limits,
        }
        for name in ("entry_point", "test_setup_code"):
            if name in keywords and isinstance(keywords[name][index], str):
                job[name] = keywords[name][index]
        jobs.append(json.dumps(job))

    distinct = set(jobs)  # Equal completions are run once.
    with ThreadPoolExecutor(_CORES) as pool:
        results = pool.map(lambda each: _judge(each, command), distinct)
        verdicts = dict(zip(distinct, results, strict=True))
    log_extra = keywords.get("log_extra")
    if log_extra:
        log_extra("tests", [verdicts[each].note for each in jobs])
    return [verdicts[each].reward for each in jobs]


def _check_limits(limits: Mapping[str, object]) -> None:
    for name, value in limits.items():
        is_in_range = isinstance(value, int | float) and 0 <= value < 1e9
        if not is_in_range or (value == 0 and name != "children"):
            raise ValueError(f"max_{name}={value!r:.40} is not valid. Give a number above 0")


def _usual_column(keywords: Mapping[str, Any]) -> str:
    for name in _COLUMNS:
        if name in keywords:
            return name
    return "tests"


def _code_in(answer: str) -> str:
    """The last block of Python that defines something, since an example often follows it."""
    blocks = [code for kind, code in _FENCED.findall(answer) if kind.lower() in _PYTHON_FENCES]
    defining = [code for code in blocks if _DEFINITION.search(code)]
    if defining:
        code = defining[-1]
    elif blocks:
        code = blocks[-1]
    elif "</answer>" in answer:
        code = re.sub(r"\A.*<answer>(.*)</answer>.*\Z", r"\1", answer, flags=re.DOTALL)
    else:
        code = answer
    return textwrap.dedent(code)


def _tests_in(cell: Any) -> list[Any]:
    tests = []
    for test in _as_list(cell):
        if test is None or test != test:  # pandas fills an empty cell with NaN.
            continue
        if isinstance(test, str):
            if test.strip():
                tests.append(test)
        elif _is_input_and_output(test):
            tests.append(test)
        else:
            raise ValueError(
                f"A test is {test!r:.80}. "
                'It must be Python code, or {"input": "...", "output": "..."}'
            )
    return tests


def _as_list(cell: Any) -> Sequence[Any]:
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        parsed = from_cell(cell)  # A CSV holds a list as text.
        if isinstance(parsed, list | dict):
            cell = parsed
    if isinstance(cell, Mapping) and {"inputs", "outputs"} <= cell.keys():
        pairs = zip(cell["inputs"], cell["outputs"], strict=True)
        return [{"input": given, "output": wanted} for given, wanted in pairs]
    if isinstance(cell, list | tuple):
        return cell
    return [cell]


def _is_input_and_output(test: object) -> bool:
    if not isinstance(test, Mapping):
        return False
    return isinstance(test.get("input"), str) and isinstance(test.get("output"), str)


def _judge(job: str, command: list[str]) -> _Verdict:
    work = json.loads(job)
    if not work["tests"]:
        return _Verdict(None, "The row has no tests.")
    if not work["code"].strip():
        return _Verdict(0.0, "The answer has no code.")
    # Each test may run twice: with the code, and without it.
    timeout = _START_SECONDS + (len(work["tests"]) + 1) * 2 * work["seconds"]
    with _free_cores:
        output, errors = run_job(job, command, timeout)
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
        note = (
            "The tests pass even without any code. Make them call it, or add an entry_point column."
        )
        return _Verdict(None, note)
    share = failures.count(None) / len(work["tests"])
    reward = share if work["runs_all"] else float(share == 1)
    return _Verdict(reward, _note(failures))


def _note(failures: list[str | None]) -> str:
    for number, why in enumerate(failures, 1):
        if why:
            return f"Test {number}: {why}"
    return "All tests passed."
