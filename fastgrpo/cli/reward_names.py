"""Finds the function that a `--reward` flag names."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fastgrpo import rewards


def find_reward(name: str) -> Callable[..., Any]:
    """`name` is one of `fastgrpo.rewards`, or FILE.py:FUNCTION."""
    if name in rewards.__all__:
        return getattr(rewards, name)
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"--reward {name!r} is not known. Give {', '.join(rewards.__all__)}, or FILE.py:FUNCTION.")
    module = _run_file(Path(file).expanduser().resolve())
    if not callable(function := getattr(module, attribute, None)):
        found = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ValueError(f"{file} has no function named {attribute!r}. It defines: {', '.join(found) or 'none'}.")
    return function


@cache
def _run_file(path: Path) -> ModuleType:
    """Imports the file once, however many rewards it holds. Like a script, it can import the files beside it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no reward file at {path}. Check the path.")
    spec = importlib.util.spec_from_file_location(f"fastgrpo_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ImportError(
            f"Running {path} raised {type(error).__name__}: {error}. `fastgrpo --traceback train` shows where."
        ) from error
    return module
