"""Gives an argparse parser a flag for each setting, and converts the flags that were given."""

import argparse
from collections.abc import Mapping
from typing import Any

from fastgrpo.settings import written
from fastgrpo.settings.declaring import Setting, Trait


def add(
    parser: argparse.ArgumentParser, settings: Mapping[str, Setting], *, bare_switches: bool = False
) -> None:
    """A switch can be written as `--chat`, `--no-chat` or `--chat false`.

    `bare_switches` leaves out the last form, in which a switch would swallow a positional argument.
    """
    for name, setting in settings.items():
        options = _how_to_read(setting, bare_switches=bare_switches)
        is_listed = not setting.has(Trait.UNLISTED)
        description = _help(setting) if is_listed else None
        _add_spellings(parser, name, description, dest=name, **options)
        if bool in setting.kinds:
            opposite = None
            if is_listed and setting.default is not False:
                opposite = f"The opposite of {written.flag_of(name)}."
            _add_spellings(parser, f"no_{name}", opposite, dest=name, action="store_false")


def given(args: argparse.Namespace, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """The values of those settings whose flags were given."""
    return {
        name: written.converted(settings[name], text)
        for name, text in vars(args).items()
        if name in settings
    }


def _add_spellings(
    parser: argparse.ArgumentParser, name: str, description: str | None, **options: Any
) -> None:
    """The flag works with hyphens and with underscores, and the help shows only the first."""
    # A flag that is not given stays out of the namespace, so that a file or a job can fill it in.
    options["default"] = argparse.SUPPRESS
    parser.add_argument(written.flag_of(name), help=description or argparse.SUPPRESS, **options)
    if "_" in name:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def _how_to_read(setting: Setting, *, bare_switches: bool) -> dict[str, Any]:
    if bool in setting.kinds and bare_switches:
        return {"action": "store_true"}
    if bool in setting.kinds:
        return {"nargs": "?", "const": True, "metavar": "X"}
    if list in setting.kinds:
        return {"nargs": "+", "action": "extend", "metavar": "X"}
    if dict in setting.kinds:
        return {"metavar": "JSON"}
    return {"metavar": "X"}


def _help(setting: Setting) -> str:
    if setting.default is None or setting.default is False:
        return setting.help
    return f"{setting.help} Default: {setting.default}."
