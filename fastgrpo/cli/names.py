"""Finds the rewards, tools and environments that flags name."""

import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fastgrpo import rewards
from fastgrpo.data import reasoning_gym
from fastgrpo.environments import textarena

READY_MADE = (
    "answer_match",
    "tag_format",
    "length_penalty",
    "unit_tests",
    "llm_judge",
    "reasoning_gym_score",
)
_LIMITS = ("timeout", "retries", "max_failures")


def find_rewards(flags: Any) -> list[Callable[..., Any]]:
    """Without `--reward`, an environment or a reasoning-gym task gives its own, and other data gets `answer_match`."""
    return list(map(find_reward, reward_names(flags)))


def reward_names(flags: Any) -> list[str]:
    is_gym = (flags.data or "").startswith(reasoning_gym.PREFIX)
    default = (
        [] if has_environment(flags) else ["reasoning_gym_score" if is_gym else "answer_match"]
    )
    return flags.reward or default


def find_reward(entry: str) -> Callable[..., Any]:
    """`entry` is one of `fastgrpo.rewards` or FILE.py:FUNCTION, or a JSON object with that `name` and its options."""
    name, options = _with_options(entry, "--reward")
    if "api_key" in options:
        raise ValueError(
            "A key does not belong in a settings file or a flag. Name its variable with api_key_env."
        )
    function = (
        getattr(rewards, name)
        if name in READY_MADE
        else _from_file(name, "--reward", ", ".join(READY_MADE))
    )
    if not options and function is not rewards.llm_judge:
        return function
    parameters, is_in_background = (
        inspect.signature(function).parameters,
        options.pop("in_background", False),
    )
    limits = {key: options.pop(key) for key in _LIMITS if key in options and key not in parameters}
    takes = [
        key
        for key, each in parameters.items()
        if each.default is not each.empty or each.kind is each.KEYWORD_ONLY
    ]
    if function is rewards.llm_judge:
        takes.append("rubric")
        if missing := [key for key in ("rubric", "model") if key not in options]:
            raise ValueError(
                f"llm_judge needs the option {missing[0]!r}. In a settings file, write "
                "`reward: [{name: llm_judge, rubric: Is it polite?, model: NAME, base_url: ADDRESS}]`."
            )
    if unknown := [
        key for key in options if key not in takes and (name in READY_MADE or key not in parameters)
    ]:
        known = ", ".join(dict.fromkeys([*takes, *_LIMITS, "in_background"]))
        raise ValueError(f"The reward {name} has no option {unknown[0]!r}. It takes {known}.")
    function = (
        function(**options)
        if function is rewards.llm_judge
        else functools.partial(function, **options)
    )
    function = rewards.with_limits(function, **limits) if limits else function
    return rewards.in_background(function) if is_in_background else function


def has_environment(flags: Any) -> bool:
    return bool(flags.environment or flags.environment_factory)


def find_agent(flags: Any) -> dict[str, Any]:
    """The keywords `tools`, `environment_factory` and `environment`, for the trainer and for `evaluate`."""
    return {
        "tools": [_from_file(name, "--tools") for name in flags.tools or ()],
        "environment_factory": _environment(flags.environment_factory, "--environment-factory"),
        "environment": _environment(flags.environment, "--environment"),
    }


def _environment(entry: str | None, flag: str) -> Callable[[], Any] | None:
    if entry is None:
        return None
    name, options = _with_options(entry, flag)
    if flag == "--environment" and name.startswith("textarena:"):
        return textarena(name.removeprefix("textarena:"), **options)
    factory = _from_file(name, flag, "textarena:GAME" * (flag == "--environment"))
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise ValueError(
            f"{name} cannot be made with the options {options}: {error}. Change them."
        ) from None
    return functools.partial(factory, **options) if options else factory


def _with_options(entry: str, flag: str) -> tuple[str, dict[str, Any]]:
    if not entry.lstrip().startswith("{"):
        return entry, {}
    try:
        options = json.loads(entry)
        return str(options.pop("name")), options
    except (ValueError, KeyError):
        raise ValueError(
            f'{flag} with options must be a JSON object with a name: {{"name": "length_penalty", "max_tokens": 99}}.'
        ) from None


def _from_file(name: str, flag: str, others: str = "") -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        kind = "CLASS" if "environment" in flag else "FUNCTION"
        raise ValueError(
            f"{flag} {name!r} is not known. Give {f'{others}, or ' * bool(others)}FILE.py:{kind}."
        )
    module = _run_file(Path(file).expanduser().resolve())
    if not callable(function := getattr(module, attribute, None)):
        found = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        kind = "class" if "environment" in flag else "function"
        raise ValueError(
            f"{file} has no {kind} named {attribute!r}. It defines: {', '.join(found) or 'none'}."
        )
    return function


@cache
def _run_file(path: Path) -> ModuleType:
    """Imports the file once, however many names come from it. Like a script, it can import the files beside it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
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
