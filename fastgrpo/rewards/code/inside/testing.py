"""Runs one test, in a process that the code under test can only send values to."""

from __future__ import annotations

import ast
import builtins
import math
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from fastgrpo.rewards.code.inside.remote import Channel
from fastgrpo.rewards.code.inside.solution import load

PASSED = "passed"
ENDED_EARLY = "It exited before the end of the test."


def report_on(test: Mapping[str, Any], channel: Channel) -> str:
    """`PASSED`, or why it failed."""
    try:
        _run(test, channel)
        sys.stdout.flush()
    except SystemExit:
        return ENDED_EARLY
    except BaseException as error:  # noqa: BLE001
        return f"{type(error).__name__}: {error}" if str(error) else f"{type(error).__name__}."
    return PASSED


def _run(test: Mapping[str, Any], channel: Channel) -> None:
    source = test["source"]
    entry_point = test["entry_point"]
    wanted = sorted(set(re.findall(r"\w+", f"{test['setup']} {source} {entry_point}")))
    if test["shares_process"]:
        defined = load(test["code"], test["stub"], wanted)
    else:
        given = channel.root(test["code"], test["stub"], wanted)
        defined = {name: given[name] for name in wanted if name in given}
        sys.modules["solution"] = types.ModuleType("solution")
        vars(sys.modules["solution"]).update(defined)

    sys.modules["__main__"] = module = types.ModuleType("__main__")
    names = vars(module)
    names.update(_without_impostors(defined, entry_point), math=math)
    exec(compile(test["setup"], "setup.py", "exec", dont_inherit=True), names)
    if "unittest" in source:
        # `unittest.main` would exit. The test's cases are run below.
        vars(__import__("unittest"))["main"] = lambda *_, **__: None
    tree = ast.parse(source)
    exec(compile(tree, "test.py", "exec", dont_inherit=True), names)
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            _run_definition(node.name, names, entry_point)


def _without_impostors(defined: Mapping[str, Any], entry_point: str) -> dict[str, Any]:
    """The code's own `abs` does not replace the test's, unless it is the very thing to test."""
    names = {name: value for name, value in defined.items() if not name.startswith("__")}
    own = {name: value for name, value in names.items() if not hasattr(builtins, name)}
    if entry_point in names:
        return {**own, entry_point: names[entry_point]}
    return own if any(map(callable, own.values())) else names


def _run_definition(name: str, names: dict[str, Any], entry_point: str) -> None:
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
