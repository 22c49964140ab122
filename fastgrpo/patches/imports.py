"""Runs a callback once a library is imported, so that other programs need not import it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `then` as soon as the top-level package `name` has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then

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
        """Python calls this on import.

        Libraries also call it to look for the package, so the callback waits until the module runs.
        """
        if name != self._name:
            return None
        spec = self._spec_from_other_finders(name, *args)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.disarm()
                    self._then()

            vars(spec.loader)["exec_module"] = execute_and_call
        return spec

    def _spec_from_other_finders(self, name: str, *args: Any) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is self:
                continue
            spec = finder.find_spec(name, *args)
            if spec:
                return spec
        return None
