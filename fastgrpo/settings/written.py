"""Converts the values that people write, in flags and in files, to their declared types."""

import difflib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.settings.declaring import Setting, Trait


def from_file(
    written: Mapping[str, Any], settings: Mapping[str, Setting], path: str | Path
) -> dict[str, Any]:
    """Checks what was read from the file at `path`. An empty value counts as not given."""
    values = {}
    for name, value in written.items():
        if name not in settings:
            raise ValueError(f"{path}: {describe_unknown(name, settings)}")
        if value is None or value == []:
            continue
        try:
            values[name] = converted(settings[name], value)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return values


def converted(setting: Setting, written: Any) -> Any:
    """`written` is a flag's text or list of texts, or any value of a YAML or TOML file."""
    if list in setting.kinds:
        value = _entries(setting, written)
    elif dict in setting.kinds:
        value = _names_with_values(setting, written)
    else:
        value = _single_value(setting, written)
    return setting.checked(value)


def describe_unknown(word: str, names: Iterable[str]) -> str:
    """The message for a flag, or a name in a file, that is not among `names`."""
    similar = difflib.get_close_matches(word.lstrip("-").replace("-", "_"), names, n=1)
    advice = ""
    if similar:
        spelled = flag_of(similar[0]) if word.startswith("-") else similar[0]
        advice = f"Did you mean {spelled}? "
    return (
        f"{word!r} is not a setting that fastgrpo implements. {advice}See `fastgrpo train --help`."
    )


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _entries(setting: Setting, written: Any) -> list[str] | str:
    entries = written if isinstance(written, list) else [written]
    if len(entries) == 1 and str in setting.kinds:
        return _as_text(entries[0])
    return [_as_text(entry) for entry in entries]


def _names_with_values(setting: Setting, written: Any) -> Any:
    text = _as_text(written)
    if str in setting.kinds:
        return text  # transformers takes JSON, or the path of a file.
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(
            f'{setting.name}={text!r} is not valid JSON: {error}. Write it like {{"name": 1}}.'
        ) from None


def _single_value(setting: Setting, written: Any) -> Any:
    if isinstance(written, list):
        return written
    if isinstance(written, dict) and not setting.has(Trait.CODE):
        return written
    if written is False and setting.name.endswith("_strategy"):
        return "no"  # YAML reads a bare `no` as False.
    if isinstance(written, bool) and str in setting.kinds:
        return written  # The text that was typed is lost, and "True" might not be it.
    # As text, a column's name can be a number, and `true` cannot pass for 1.
    text = _as_text(written)
    if bool in setting.kinds and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return text


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    return str(value)
