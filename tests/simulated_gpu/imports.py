"""Runs code around the first import of a module, so that the simulator imports nothing before the program does."""

import contextlib
import sys


class _Finder:
    def __init__(self):
        self.hooks = {}

    def find_spec(self, name, path=None, target=None):
        if name not in self.hooks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_in_hook(module):
                with (
                    self.hooks[name](module)
                    if module.__name__ == name
                    else contextlib.nullcontext()
                ):
                    execute(module)

            spec.loader.exec_module = execute_in_hook
        return spec


_finder = _Finder()


def around_import(name, hook):
    """The module's code runs inside `with hook(module)`. If it has run already, the block is empty."""
    if name in sys.modules:
        with hook(sys.modules[name]):
            return
    _finder.hooks[name] = hook
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after_import(name, change):
    @contextlib.contextmanager
    def hook(module):
        yield
        change(module)

    around_import(name, hook)
