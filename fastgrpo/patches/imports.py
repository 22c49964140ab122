"""Runs a callback once another library is imported, so that a program that never uses it need not import it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `then` as soon as the top-level package `name` has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def arm(self) -> None:
        self.disarm()
        if sys.modules.get(self._name):
            self._then()
        elif importlib.util.find_spec(self._name):
            sys.meta_path.insert(0, self)

    def disarm(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        """Python calls this on import. Libraries also call it to look for the package, and that must not disarm it."""
        if name != self._name:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.disarm()
                    self._then()

            vars(spec.loader)["exec_module"] = execute_and_call
        return spec
