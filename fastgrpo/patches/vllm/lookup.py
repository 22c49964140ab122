"""Looks up the modules, names and arguments that the installed release of vLLM has."""

import dataclasses
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any


def has_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # A parent package is missing.
        return False


def imported_modules() -> list[ModuleType]:
    return [
        module for name, module in list(sys.modules.items()) if name.startswith("vllm") and module
    ]


def installed(package: str, path: str = "") -> Path:
    """The path of a file in an installed package, found without importing the package."""
    return Path(str(metadata.distribution(package).locate_file(package))) / path


def find(name: str, *modules: str) -> Any:
    """`name`, from the first of `modules` that has it."""
    for module in modules:
        if not has_module(module):
            continue
        loaded = importlib.import_module(module)
        if hasattr(loaded, name):
            return getattr(loaded, name)
    raise ImportError(f"vLLM has no {name} in {' or '.join(modules)}")


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """Call `function` with those of the keywords that it takes."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})


def engine_arguments() -> set[str]:
    return {field.name for field in dataclasses.fields(find("EngineArgs", "vllm"))}
