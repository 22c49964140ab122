"""Reads a YAML or TOML file of settings, and writes YAML that reads back the same."""

import itertools
import re
import sys
from pathlib import Path
from typing import Any

import yaml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_VALUES = 500_000


class _Loader(yaml.SafeLoader):
    """Reads 1e-2 as a number and refuses a repeated key, as YAML 1.2 does.

    A YAML 1.2 loader would also read `enable_thinking: no` as a string, which counts as true.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """A few aliases of aliases can stand for more values than fit in memory."""
        waiting = [node]
        for _ in range(_MOST_VALUES):
            if not waiting:
                return super().construct_document(node)
            part = waiting.pop()
            if isinstance(part, yaml.SequenceNode):
                waiting += part.value
            elif isinstance(part, yaml.MappingNode):
                waiting += itertools.chain.from_iterable(part.value)
            if len(waiting) > _MOST_VALUES:
                break
        raise ValueError(f"with its aliases, it has over {_MOST_VALUES:,} values. Remove some.")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"{key.value!r} is set again on line {line}. Keep one.")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Puts quotes around a text that `_Loader` would take for a number."""


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)


def read(path: Path) -> dict[str, Any]:
    """Hyphens in the names become underscores."""
    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise ValueError(
            f"{path} is not a kind of settings file that fastgrpo reads. Use .yaml, .yml or .toml."
        )
    try:
        settings = _parse(path)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"The settings in {path} cannot be read: {error}") from error
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise ValueError(
            f"{path} holds a {type(settings).__name__}. It needs names with values, like "
            "`max_steps: 9`."
        )
    named: dict[str, Any] = {}
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name in named:
            raise ValueError(
                f"{path}: {name} is set twice, with hyphens and with underscores. Keep one."
            )
        named[name] = value
    return named


def _parse(path: Path) -> object:
    if path.suffix.lower() == ".toml":
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    return yaml.load(path.read_bytes(), _Loader)


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
