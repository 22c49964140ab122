"""Keeps keys and passwords in the options of a reward or an environment out of a run's folder."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from fastgrpo.settings.catalog import names_with
from fastgrpo.settings.declaring import Trait

HIDDEN = "[hidden]"
_ADDRESS = re.compile(r"([A-Za-z][\w+.-]*://)([^/?#]*@)?([^?#]*)(?:\?(.*))?", re.DOTALL)
_SECRET_NAME = re.compile(
    r"(api|access|auth|bearer|private|subscription|hf|hub)[-_]?(key|token)$"
    r"|secret|passw(or)?d|authorization|cookie|^token$",
    re.IGNORECASE,
)
_HARMLESS_PARAMETERS = ("api-version",)


def hidden_in(job: Mapping[str, Any]) -> dict[str, Any]:
    code = names_with(Trait.CODE)
    hidden = {name: _hidden(value) if name in code else value for name, value in job.items()}
    if job.get("agent_command"):
        hidden["agent_command"] = _hidden_in_command(job["agent_command"])
    return hidden


def _hidden_in_command(command: str) -> str:
    """A secret follows its name, as in `--api-key KEY` and `API_KEY=KEY`."""
    words = []
    flag = ""
    for word in shlex.split(command):
        name, has_value, value = word.partition("=")
        if has_value and "://" not in name:
            words.append(f"{name}={_hidden(value, name.lstrip('-'))}")
        else:
            words.append(_hidden(word, flag))
        flag = word.lstrip("-") if word.startswith("-") and not has_value else ""
    return shlex.join(words)


def restored(name: str, options: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """The options of `name` as a job has kept them, with a judge's address filled in again."""
    options = dict(options)
    address = os.environ.get("OPENAI_BASE_URL", "")
    if address and options.get("base_url") == _hidden(address):
        options["base_url"] = address
    for option, value in options.items():
        if HIDDEN not in str(value):
            continue
        way_out = f"Give {flag} again, as in training."
        if option == "base_url":
            way_out = f"Set OPENAI_BASE_URL to the whole address, or give {flag} again."
        raise ValueError(
            f"The job does not keep all of the option {option} of {name}, since it may hold a "
            f"secret. {way_out}"
        )
    return options


def _hidden(value: Any, name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _hidden(part, str(key)) for key, part in value.items()}
    if isinstance(value, list):
        return [_hidden(part, name) for part in value]
    if not isinstance(value, str):
        return value
    if _SECRET_NAME.search(name):
        return HIDDEN
    return _without_credentials(value)


def _without_credentials(text: str) -> str:
    address = _ADDRESS.fullmatch(text.strip())
    if not address:
        return text
    scheme, user, place, query = address.groups()
    if user:
        place = f"{HIDDEN}@{place}"
    if not query:
        return scheme + place
    return f"{scheme}{place}?{'&'.join(map(_hidden_parameter, query.split('&')))}"


def _hidden_parameter(parameter: str) -> str:
    name, is_named, _ = parameter.partition("=")
    if name in _HARMLESS_PARAMETERS:
        return parameter
    return f"{name}={HIDDEN}" if is_named else HIDDEN
