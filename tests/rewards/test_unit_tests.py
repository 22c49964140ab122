"""`unit_tests`, on real child processes."""

import json
import shutil
import socket
import sys
import threading
from functools import partial

import psutil
import pytest

from fastgrpo.rewards import unit_tests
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
        assert unit_tests([code, code + "\n# another"], tests=[TESTS[:1]] * 2) == [1, 1]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_bubblewrap_hides_the_users_files_and_the_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        reads, connects = (
            f"open({__file__!r})\n",
            f"import socket\nsocket.create_connection({server.getsockname()})\n",
        )
        assert judge(connects + GOOD)[0] == 1
        results = [judge(start + GOOD, sandbox="bubblewrap") for start in ("", reads, connects)]
    assert [note.split(": ")[1:2] for _, note in results] == [
        [],
        ["FileNotFoundError"],
        ["ConnectionRefusedError"],
    ]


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
