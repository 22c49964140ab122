"""`unit_tests`: runs the code of a completion against its row's tests, in a sandbox."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastgrpo.rewards.code import problems
from fastgrpo.rewards.code.problems import Exchange, Problem
from fastgrpo.rewards.code.sandbox import Runner, choose
from fastgrpo.rewards.texts import answers_of

_ROW_COLUMNS = ("entry_point", "test_imports", "test_setup_code")
# Programs that fought over a core would run out of time, so all calls together use each core once.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
_free_cores = threading.Semaphore(_CORES)


class _Attempt(NamedTuple):
    code: str
    problem: Problem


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
    shared_process: bool = False,
    **keywords: Any,
) -> list[float | None]:
    """1 if the completion's Python code passes all of its row's tests, else 0.

    The `tests` column holds one test or a list of them, and a row without any gets None. A test is
    Python code, such as `assert add(1, 2) == 3`, or `{"input": ..., "output": ...}` for a whole
    program. The limits hold for each test. With `partial_credit`, the reward is the share of the
    tests that pass.

    The code runs in the first of "bubblewrap", "landlock" and "nobody" that holds on this machine.
    `sandbox` may name one, or "none", or be any command that starts a Python, such as
    "docker run --rm -i --network none python:3.12 python". A test runs in another process than the
    code, so that the code cannot fake a pass. `shared_process` gives that up.
    """
    limits = {
        "seconds": max_seconds,
        "memory_mb": max_memory_mb,
        "output_kb": max_output_kb,
        "children": max_children,
    }
    _check_limits(limits)
    attempts = _attempts(completions, tests_column, keywords)
    if not shared_process and any(problems.reach_into_the_code(x.problem) for x in attempts):
        raise ValueError(
            "A test patches or subclasses the code, which needs both in one process. Code could "
            "then fake a pass. Remove such tests, or accept that with shared_process=True"
        )

    judge = _Judge(choose(sandbox), limits, bool(partial_credit), bool(shared_process))
    verdicts = judge.verdicts(set(attempts))  # Equal completions are run once.
    log_extra = keywords.get("log_extra")
    if log_extra:
        log_extra("tests", [verdicts[each].note for each in attempts])
    return [verdicts[each].reward for each in attempts]


vars(unit_tests)["columns"] = (*problems.COLUMNS, *_ROW_COLUMNS)  # that it may read


def _check_limits(limits: Mapping[str, object]) -> None:
    for name, value in limits.items():
        is_in_range = isinstance(value, int | float) and 0 <= value < 1e9
        if not is_in_range or (value == 0 and name != "children"):
            raise ValueError(f"max_{name}={value!r:.40} is not valid. Give a number above 0")


def _attempts(
    completions: Sequence[Any], column: str | None, keywords: Mapping[str, Any]
) -> list[_Attempt]:
    column = column or next((name for name in problems.COLUMNS if name in keywords), "tests")
    if column not in keywords:
        raise ValueError(
            f"The data has no column {column!r}. Add it, or name another with tests_column"
        )
    prompts = keywords.get("prompts") or [""] * len(completions)
    attempts = []
    for index, answer in enumerate(answers_of(completions, keywords)):
        row = {name: keywords[name][index] for name in _ROW_COLUMNS if name in keywords}
        problem = problems.read(row, keywords[column][index], prompts[index])
        attempts.append(_Attempt(problems.code_in(answer, problem), problem))
    return attempts


@dataclass
class _Judge:
    sandbox: str
    limits: Mapping[str, float]
    partial_credit: bool
    shares_process: bool

    def verdicts(self, attempts: set[_Attempt]) -> dict[_Attempt, _Verdict]:
        waiting = list(attempts)
        verdicts = {}

        def work() -> None:
            with _free_cores, closing(Runner(self.sandbox)) as runner:
                while waiting:
                    try:
                        attempt = waiting.pop()
                    except IndexError:  # Another worker took the last one.
                        return
                    verdicts[attempt] = self._verdict(runner, attempt)

        with ThreadPoolExecutor(_CORES) as pool:
            try:
                for worker in [pool.submit(work) for _ in range(_CORES)]:
                    worker.result()
            finally:
                waiting.clear()  # After Ctrl-C, only the attempts that have begun are finished.
        return verdicts

    def _verdict(self, runner: Runner, attempt: _Attempt) -> _Verdict:
        tests = attempt.problem.tests
        if not tests:
            return _Verdict(None, "The row has no tests.")
        if not attempt.code.strip():
            return _Verdict(0.0, "The answer has no code.")
        failures = []
        for number, test in enumerate(tests, 1):
            failure = self._failure(runner, attempt, test)
            if failure:
                failures.append(f"Test {number}: {failure}")
            if failure and not self.partial_credit:
                return _Verdict(0.0, failures[0])
        if failures:
            return _Verdict(1 - len(failures) / len(tests), failures[0])

        without_code = _Attempt("", attempt.problem)
        if any(self._failure(runner, without_code, test) for test in tests):
            return _Verdict(1.0, "All tests passed.")
        advice = "Make them call it, or add an entry_point column."
        return _Verdict(None, f"The tests pass even without any code. {advice}")

    def _failure(self, runner: Runner, attempt: _Attempt, test: str | Exchange) -> str | None:
        if isinstance(test, Exchange):
            result = runner.run({**self.limits, "code": attempt.code, "input": test.input})
            if not result.failure and _lines(result.output) != _lines(test.output):
                return "Its output was wrong."
            return result.failure
        described = {
            "source": test,
            "setup": attempt.problem.setup,
            "entry_point": attempt.problem.entry_point,
            "code": attempt.code,
            "stub": attempt.problem.stub,
            "shares_process": self.shares_process,
        }
        return runner.run(self.limits, described).failure


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
