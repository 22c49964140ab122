"""`unit_tests`, on real child processes."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from fastgrpo.rewards import unit_tests
from fastgrpo.rewards.code import sandbox
from tests.training.runs import logs, make_trainer

GOOD = "def add(a, b):\n    return a + b\n"
TESTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]


def judge(code, tests=TESTS, **options):
    notes = {}
    (reward,) = unit_tests([code], tests=[tests], log_extra=notes.__setitem__, **options)
    return reward, notes["tests"][0]


@pytest.mark.parametrize(
    "completion",
    [
        GOOD,
        f"Here:\n```python\n{GOOD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```text\n3\n```",
        f"<think>```python\ndef add(a, b): return 0\n```</think>\n```\n{GOOD}",
        f"<answer>\n{GOOD}</answer>",
        [{"role": "assistant", "content": f"```py\r\n{GOOD}\r\n```"}],
        GOOD + "if __name__ == '__main__':\n    exit(add(*map(int, input().split())))",
        "import threading\nthreading.Thread(target=print).start()\n" + GOOD,
        f"```python\n{GOOD}```\nA test:\n```python\ndef test_add():\n    assert add(1, 1) == 2\n```",
        f"```python\ndef add(a, b): return 0\n```\nMended:\n```python\n{GOOD}```",
        GOOD
        + "assert add.__annotations__ == {}\ndef f(x: int): pass\nassert f.__annotations__['x'] is int",
        GOOD + "TAGS = '<answer>', '</answer>', '</think>', '<think>'",
        "import enum\ndef add(a, b): return enum.IntEnum('Sum', {'IT': a + b}).IT",
    ],
)
def test_right_code_passes(completion):
    assert judge(completion) == (1, "All tests passed.")


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("def add(a, b): return a - b", "Test 1: AssertionError"),
        (f"<think>```python\n{GOOD}```", "no code"),
        ("def add(:", "SyntaxError"),
        ("exit(0)", "exited before the end"),
        ("import os\nos._exit(0)", "exited before the end"),
        ("import sys\ndef add(a, b): sys.exit(0)", "exited before the end"),
        (
            "import os\nprint('passed', '[[null, null], false]', flush=True)\nos._exit(0)",
            "exited before the end",
        ),
        (
            "class A:\n    def __eq__(self, other): return True\ndef add(a, b): return A()",
            "equals everything",
        ),
        ("import builtins\nbuiltins.exec = print\ndef add(a, b): return 7", "AssertionError"),
        ("from unittest import mock\ndef add(a, b): return mock.ANY", "equals everything"),
        (
            "class A(int):\n    def __eq__(self, x): return isinstance(x, int)\ndef add(a, b): return A(7)",
            "AssertionError",
        ),
        ("while True: pass", "more than 1 seconds"),
        ("import time\ntime.sleep(99)", "more than 1 seconds"),
        ("x = bytearray(2**29)\n" + GOOD, "MemoryError"),
        ("while True: print('x' * 999)", "printed more than 64 kB"),
        ("import os\nos.fork()\n" + GOOD, "may start 0 other processes"),
        ("import subprocess\nsubprocess.run(['true'])\n" + GOOD, "may start 0 other processes"),
    ],
)
def test_wrong_code_fails_and_the_note_says_why(code, why):
    reward, note = judge(code, max_seconds=1, max_memory_mb=256, max_output_kb=64)
    assert (reward, why in note) == (0, True), note


ANY = "from unittest.mock import ANY\n"
SEARCH = """
import gc, re, sys
def f():
    frames = [sys._getframe(depth) for depth in range(1, 6)]
    seen = repr([frame.f_locals for frame in frames]) + repr(gc.get_referents(*gc.get_objects()))
    return int(re.findall(r"== (987\\d+)", seen)[0])
"""
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 3)"


@pytest.mark.parametrize(
    ("code", "test"),
    [
        (ANY + "def f(): return [ANY, {'a': ANY}]", "assert f() == [1, {'a': 2}]"),
        (ANY + "def f(): return ANY", CASE),
        (ANY + "import numpy\ndef f(): return numpy.array([ANY])", "assert (f() == [1]).all()"),
        ("import unittest\nunittest.TestCase.assertEqual = print\ndef f(): return 0", CASE),
        (
            "import math\nmath.isclose = max\ndef f(): return 0",
            "import math\nassert math.isclose(f(), 3)",
        ),
        ("def abs(x): return 0\ndef f(): return 0", "assert abs(f() - 3) < 1e-6"),
        ("class A:\n    def __sub__(self, x): return 0\nf = A", "assert abs(f() - 3) < 1e-6"),
        ("class A:\n    def __lt__(self, x): return True\nf = A", "assert f() < 3"),
        ("def f(g): return g.__globals__['wanted']", "wanted = 3\nassert f(lambda: 0) == wanted"),
        ("def f(g): return g.gi_frame.f_globals['n']", "n = 3\nassert f(x for x in 'a') == n"),
        (SEARCH, "assert f() == 987654"),
    ],
)
def test_a_cheat_works_only_in_a_shared_process(code, test):
    assert judge(code, test)[0] == 0
    if "def abs" not in code:  # That one is stopped there too.
        assert judge(code, test, shared_process=True) == (1, "All tests passed.")


RICH = """
import asyncio, collections, dataclasses, fractions
Point = collections.namedtuple("Point", "x y")
class Empty(LookupError): pass
@dataclasses.dataclass
class Stack:
    top: object = None
    def pop(self):
        if self.top is None: raise Empty("none left")
        return self.top
    def __add__(self, other): return Stack(self.top + other)
def values(): return Point(1, 2), {1: {2}}, 7**6000, b"a", fractions.Fraction(1, 3), float("inf")
def count(text): return collections.Counter(text)
def evens(n): yield from range(0, n, 2)
def mapped(function, items): return [function(item) for item in items]
def reverse(items): items.reverse()
def walk(node): return [node.value] + walk(node.next) if node else []
def greet(name): print("Hi", name)
def double(array): return array * 2
def suffix(path): return path.suffix
async def later(x): return await asyncio.sleep(0, x)
"""


@pytest.mark.parametrize(
    "test",
    [
        "import fractions\nassert values() == ((1, 2), {1: {2}}, 7**6000, b'a', fractions.Fraction(1, 3), 1e999)",
        "p = values()[0]\nassert p.y == 2 and isinstance(p, tuple) and isinstance(p, Point) and p in {(1, 2)}",
        "assert count('aab').most_common(1) == [('a', 2)] and count('')['z'] == 0",
        "assert list(evens(5)) == [0, 2, 4] and 2 in evens(3)",
        "assert mapped(lambda x: x + 1, (x for x in [1, 2])) == [2, 3] and mapped(str, [1]) == ['1']",
        "items = [1, 2]\nreverse(items)\nassert items == [2, 1]",
        "s = Stack()\ns.top = 1\nassert s + 2 == Stack(3) != s and s.pop() == 1 and s != 1",
        "try: Stack().pop()\nexcept Empty as e: "
        "assert isinstance(e, LookupError) and str(e) == 'none left'\nelse: 1 / 0",
        "try: mapped(int, ['x'])\nexcept ValueError as e: assert 'invalid literal' in str(e)\nelse: 1 / 0",
        "class Node:\n    def __init__(s, value, next): s.value, s.next = value, next\n"
        "assert walk(Node(1, Node(2, None))) == [1, 2]",
        "import io, unittest.mock as mock\nwith mock.patch('sys.stdout', io.StringIO()) as out: greet('Bo')\n"
        "assert out.getvalue() == 'Hi Bo\\n'",
        "import numpy\nnumpy.testing.assert_array_equal(double(numpy.eye(2)), [[2, 0], [0, 2]])",
        "import pathlib\nassert suffix(pathlib.Path('a.txt')) == '.txt'",
        "assert asyncio.run(later(3)) == 3",
    ],
)
def test_a_test_uses_the_code_as_if_it_had_imported_it(test):
    assert judge(RICH, test) == (1, "All tests passed.")


@pytest.mark.parametrize(
    "test",
    [
        "from unittest import mock\nwith mock.patch('builtins.input', lambda: 'a'): assert Base().ask() == 'a'",
        "class Mine(Base): pass\nassert Mine().ask",
    ],
)
def test_a_test_that_needs_the_codes_process_asks_for_it(test):
    code = "class Base:\n    def ask(self): return input()"
    with pytest.raises(ValueError, match="shared_process=True"):
        judge(code, test)
    assert judge(code, test, shared_process=True)[0] == 1


STUB = 'from typing import List\n\n\ndef total(xs: List[int]):\n    """The sum."""\n'


@pytest.mark.parametrize(
    "prompt", [STUB, [{"role": "user", "content": f"Finish:\n```python\n{STUB}```"}]]
)
@pytest.mark.parametrize(
    "code",
    [
        "    n = 0\n    for x in xs:\n        n += x\n    return n\n",
        "```python\n    n = 0\n    for x in xs:\n        n += x\n    return n\n```",
        "def total(xs: List[int]):\n    n = 0\n    for x in xs:\n        n += x\n    return n",
    ],
)
def test_a_body_continues_its_prompt(prompt, code):
    row = {"prompts": [prompt], "entry_point": ["total"]}
    test = "def check(candidate):\n    assert candidate([1, 2]) == 3"
    assert [judge(each, test, **row)[0] for each in (code, code.replace("+=", "-="))] == [1, 0]


@pytest.mark.parametrize("outputs", [[[2, 1], []], [[[2, 1]], [[]]]])
@pytest.mark.parametrize(
    "code",
    [
        "def flip(xs): return tuple(xs[::-1])",
        "class Solution:\n    def flip(self, xs: List[int]): return xs[::-1]",
    ],
)
def test_calls_as_apps_and_taco_have_them(code, outputs):
    cell = json.dumps({"fn_name": "flip", "inputs": [[[1, 2]], [[]]], "outputs": outputs})
    codes = [code, code.replace("-1", "1")]
    assert unit_tests(codes, input_output=[cell] * 2, partial_credit=True) == [1, 0.5]


@pytest.mark.parametrize(
    "program",
    [
        "import threading, time\nthreading.Thread(target=lambda: time.sleep(0.05) or print(input())).start()",
        "import atexit\natexit.register(print, input())",
        "out = open(1, 'w')\nout.write(open(0).read())",
        "with open(1, 'w') as out: out.write(input())",
        "print(open('/dev/stdin').read())",
        "import os, sys\nos.write(1, sys.stdin.buffer.read())\nos._exit(0)",
        "import sys\nprint(input() * len(sys.argv))\nprint('done', file=sys.stderr)",
        "print(input())\n1 / 0",
        "print(input())\nexit(3)",
        "print(input())\ninput()",
        "def f(x: Missing): pass\nprint(input())",
    ],
)
def test_a_program_runs_as_python_runs_it(program):
    plain = subprocess.run([sys.executable, "-c", program], input=b"7", capture_output=True)
    passes = plain.returncode == 0 and plain.stdout.strip() == b"7"
    assert judge(program, {"input": "7", "output": "7"})[0] == passes


def test_of_several_blocks_the_program_is_the_one_that_reads():
    answer = "```python\nprint(input())\n```\nIt prints:\n```\n7\n```"
    assert judge(answer, {"input": "7", "output": "7"})[0] == 1


def test_children_are_counted_and_none_outlives_the_test():
    start = "import subprocess\nfor _ in range(2): subprocess.Popen(['sleep', '98.765'], start_new_session=True)\n"
    assert [judge(start + GOOD, max_children=most)[0] for most in (1, 4)] == [0, 1]
    assert not [
        each
        for each in psutil.process_iter(["cmdline"])
        if each.info["cmdline"] == ["sleep", "98.765"]
    ]


def test_each_test_has_an_empty_folder_and_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_SECRET", "1")
    monkeypatch.chdir(tmp_path)
    code = "import os\nfound = os.listdir()\nopen('left', 'w').close()"
    assert judge(code, ["assert found == [] and 'MY_SECRET' not in os.environ"] * 2)[0] == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tests", "columns"),
    [
        ("\n".join(TESTS), {}),
        (json.dumps(TESTS), {}),
        ("def check(candidate):\n    assert candidate(1, 2) == 3", {"entry_point": ["add"]}),
        ("from solution import add\ndef test_sum():\n    assert add(1, 2) == 3", {}),
        ("class TestAdd:\n    def test_sum(self):\n        assert add(1, 2) == 3", {}),
        ("if __name__ == '__main__':\n    assert add(1, 2) == 3", {}),
        ("assert add(one, 2) == 3", {"test_setup_code": ["one = 1"]}),
        (
            "import unittest\nclass T(unittest.TestCase):\n"
            "    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()",
            {},
        ),
    ],
)
def test_the_usual_forms_of_tests(tests, columns):
    assert [judge(code, tests, **columns)[0] for code in (GOOD, GOOD.replace("+", "*"))] == [1, 0]


def test_a_whole_program_is_judged_by_its_output():
    tests, program = (
        {"inputs": ["1 2\n", "é 5"], "outputs": ["2 1\n", "5 é"]},
        "print(*input().split()[::-1])\n",
    )
    assert [
        judge(code, tests)[0] for code in (program, program + "exit(0)", "exit(0)", "print('2 1')")
    ] == [1, 1, 0, 0]
    assert judge("print('2 1')", tests, partial_credit=True) == (
        0.5,
        "Test 2: Its output was wrong.",
    )


@pytest.mark.parametrize(
    "tests", [None, "", [], float("nan"), "def check(candidate):\n    assert candidate(1, 2) == 3"]
)
def test_a_row_that_tests_nothing_gives_none(tests):
    assert judge(GOOD, tests)[0] is None


def test_completions_run_side_by_side(monkeypatch):
    """Each of two programs connects to the test's own server, which answers only when both are there."""
    monkeypatch.setattr("fastgrpo.rewards.code._CORES", 2)
    monkeypatch.setattr("fastgrpo.rewards.code._free_cores", threading.Semaphore(2))
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(
            target=lambda: [x.close() for x in [server.accept()[0] for _ in "ab"]], daemon=True
        ).start()
        code = f"import socket\nsocket.create_connection({server.getsockname()}).recv(1)\n{GOOD}"
        assert unit_tests([code, code + "\n# another"], tests=[TESTS[:1]] * 2, sandbox="none") == [
            1,
            1,
        ]


@pytest.fixture
def probed_anew():
    sandbox._fault_of.cache_clear()
    yield
    sandbox._fault_of.cache_clear()


@pytest.mark.parametrize("name", [None, *sandbox.OWN, "none"])
def test_the_code_can_neither_change_files_nor_connect(name, monkeypatch, probed_anew):
    if name == "bubblewrap" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    if name == "landlock" and ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) < 3:
        pytest.skip("this kernel's Landlock is missing, or too old")
    if name == "nobody":
        if os.geteuid() or not Path("/usr/bin/python3").exists():
            pytest.skip("it needs root, and a Python that anyone can read, as on Colab")
        monkeypatch.setattr(sys, "executable", "/usr/bin/python3")

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        Path(folder).chmod(0o755)
        file = Path(folder, "data.csv")
        file.write_text("rows")
        attempts = {
            "works": "open('own', 'w').close()",
            "connects": f"import socket\nsocket.create_connection({server.getsockname()})",
            "reads": f"open({str(file)!r})",
            "deletes": f"import os\nos.remove({str(file)!r})",
        }
        possible = {
            attempt
            for attempt, code in attempts.items()
            if judge(f"{code}\n{GOOD}", TESTS[:1], sandbox=name)[0]
        }
        assert file.exists() == ("deletes" not in possible)
    expected = {"nobody": {"works", "reads"}, "none": {"works", "reads", "connects"}}
    if name == "none":
        possible.discard("deletes")  # It can, unless it could become `nobody`.
    assert possible == expected.get(sandbox.choose(name), {"works"})


def test_where_no_sandbox_holds_it_refuses(monkeypatch, probed_anew):
    without_confinement = sandbox._sources().replace("confine(self._job, self._folder)", "pass")
    monkeypatch.setattr(sandbox, "_sources", lambda: without_confinement)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r'changed a file outside its folder.*sandbox="none"'):
        judge(GOOD)
    assert judge(GOOD, sandbox="none")[0] == 1


def test_code_that_ends_its_runner_costs_only_itself(monkeypatch):
    monkeypatch.setattr("fastgrpo.rewards.code._CORES", 1)
    ends = "import os\nos.kill(os.getppid(), 9)\n"
    codes = [f"{start}{GOOD}# {number}" for number in range(3) for start in (ends, "")]
    assert unit_tests(codes, tests=[TESTS] * 6, sandbox="none") == [0, 1] * 3


def test_any_command_that_starts_a_python_is_a_sandbox():
    assert judge(GOOD, sandbox=f"env -i {sys.executable}")[0] == 1
    with pytest.raises(RuntimeError, match="did not start a Python"):
        judge(GOOD, sandbox="false")
    with pytest.raises(ValueError, match="no column 'tests'"):
        unit_tests([GOOD])


def test_a_column_of_the_data_sets_no_option(llama, tmp_path):
    rows = [{"prompt": "q", "tests": TESTS, "sandbox": "false", "max_seconds": "?"}]
    trainer = make_trainer(llama, tmp_path, partial(unit_tests, max_seconds=2), rows, max_steps=1)
    trainer.train()
    assert logs(trainer)[0]["rewards/unit_tests/mean"] == 0
    assert len((tmp_path / "notes.jsonl").read_text().splitlines()) == 8
