"""Finds the rewards, tools, environments and agents that flags name."""

import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fastgrpo import rewards
from fastgrpo.data import reasoning_gym
from fastgrpo.environments import agent_command, textarena
from fastgrpo.settings import secrets
from fastgrpo.settings.catalog import Job
from fastgrpo.settings.task import READY_MADE, TaskSettings

Function = Callable[..., Any]

_LIMITS = ("timeout", "retries", "max_failures")  # the options of `rewards.with_limits`


def find_rewards(job: Job) -> list[Function]:
    return [find_reward(entry) for entry in reward_names(job)]


def reward_names(job: Job) -> list[str]:
    """Without `--reward`, an environment gives its own rewards, and data gets the one it suits."""
    if job.reward:
        return job.reward
    if job.makes_problems:
        return []
    if job.data and job.data.startswith(reasoning_gym.PREFIX):
        return ["reasoning_gym_score"]
    if job.teacher and job.data:
        return []  # until the data shows that a reward suits it
    return ["answer_match"]


def find_reward(entry: str) -> Function:
    """`entry` is a ready-made reward or FILE.py:FUNCTION, or JSON with that `name` and options."""
    name, options = _with_options(entry, "--reward")
    if "api_key" in options:
        raise ValueError(
            "A key does not belong in a settings file or a flag. Name its variable with "
            "api_key_env."
        )
    function = _reward_named(name)
    if not options and function is not rewards.llm_judge:
        return function

    is_in_background = options.pop("in_background", False)
    parameters = inspect.signature(function).parameters
    limits = {}
    for key in _LIMITS:
        if key in options and key not in parameters:
            limits[key] = options.pop(key)
    _check_options(name, function, options)

    function = _given_options(function, options)
    if limits:
        function = rewards.with_limits(function, **limits)
    if is_in_background:
        function = rewards.in_background(function)
    return function


def _reward_named(name: str) -> Function:
    if name in READY_MADE:
        return getattr(rewards, name)
    return _from_file(name, "--reward", alternatives=READY_MADE)


def _given_options(function: Function, options: dict[str, Any]) -> Function:
    if function is rewards.llm_judge:
        return function(**options)  # It makes the reward function.
    return functools.partial(function, **options)


def _check_options(name: str, function: Function, options: dict[str, Any]) -> None:
    parameters = inspect.signature(function).parameters
    optional = [
        key
        for key, each in parameters.items()
        if each.default is not each.empty or each.kind is each.KEYWORD_ONLY
    ]
    if function is rewards.llm_judge:
        optional.append("rubric")
        for key in ("rubric", "model"):
            if key not in options:
                raise ValueError(
                    f"llm_judge needs the option {key!r}. In a settings file, write `reward: "
                    "[{name: llm_judge, rubric: Is it polite?, model: NAME, base_url: ADDRESS}]`."
                )
    allowed = set(optional)
    if name not in READY_MADE:
        allowed.update(parameters)
    for key in options:
        if key not in allowed:
            known = ", ".join(dict.fromkeys([*optional, *_LIMITS, "in_background"]))
            raise ValueError(f"The reward {name} has no option {key!r}. It takes {known}.")


def find_agent(task: TaskSettings) -> dict[str, Any]:
    """The keywords `tools`, `environment_factory`, `environment` and `agent` for the trainer."""
    return {
        "tools": [_from_file(name, "--tools") for name in task.tools or ()],
        "environment_factory": _environment(task.environment_factory, "--environment-factory"),
        "environment": _environment(task.environment, "--environment"),
        "agent": _agent(task),
    }


def _agent(task: TaskSettings) -> Function | None:
    if task.agent and task.agent_command:
        raise ValueError("Give --agent or --agent-command, and not both.")
    if task.agent_command:
        if secrets.HIDDEN in task.agent_command:
            raise ValueError(
                "The job does not keep all of the agent's command, since it may hold a secret. "
                "Give --agent-command again."
            )
        return agent_command(task.agent_command)
    if not task.agent:
        return None
    name, options = _with_options(task.agent, "--agent")
    function = _from_file(name, "--agent")
    try:
        inspect.signature(function).bind("row", "endpoint", **options)
    except TypeError as error:
        raise ValueError(
            f"{name} must take (row, endpoint) and the options {options}: {error}."
        ) from None
    return functools.partial(function, **options) if options else function


def _environment(entry: str | None, flag: str) -> Callable[[], Any] | None:
    if entry is None:
        return None
    name, options = _with_options(entry, flag)
    alternatives = []
    if flag == "--environment":
        if name.startswith("textarena:"):
            return textarena(name.removeprefix("textarena:"), **options)
        alternatives.append("textarena:GAME")
    factory = _from_file(name, flag, alternatives, kind="class")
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
        name = str(options.pop("name"))
    except (ValueError, KeyError):
        raise ValueError(
            f"{flag} with options must be a JSON object with a name: "
            '{"name": "length_penalty", "max_tokens": 99}.'
        ) from None
    return name, secrets.restored(name, options, flag)


def _from_file(
    name: str, flag: str, alternatives: Sequence[str] = (), kind: str = "function"
) -> Function:
    """`name` is FILE.py:NAME. An error lists the `alternatives` that the flag also takes."""
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        forms = f"FILE.py:{kind.upper()}"
        if alternatives:
            forms = f"{', '.join(alternatives)}, or {forms}"
        raise ValueError(f"{flag} {name!r} is not known. Give {forms}.")

    module = _run_file(Path(file).expanduser().resolve())
    function = getattr(module, attribute, None)
    if not callable(function):
        defined = ", ".join(_defined_in(module)) or "none"
        raise ValueError(f"{file} has no {kind} named {attribute!r}. It defines: {defined}.")
    return function


def _defined_in(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]


@cache
def _run_file(path: Path) -> ModuleType:
    """Imports the file only once. Like a script, it can import the files beside it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
    spec = importlib.util.spec_from_file_location(f"fastgrpo_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ImportError(
            f"Running {path} raised {type(error).__name__}: {error}. "
            "`fastgrpo --traceback train` shows where."
        ) from error
    return module
