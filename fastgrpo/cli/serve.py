"""`fastgrpo serve`: offers a trained model and its base in OpenAI's protocols."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.cli import jobs, trained
from fastgrpo.episodes.service import Service
from fastgrpo.policy.adapters import warn_if_base_is_changed
from fastgrpo.policy.policy import Policy
from fastgrpo.server import hosting
from fastgrpo.server.calls import BASE
from fastgrpo.server.keys import Keys, is_loopback
from fastgrpo.settings import written
from fastgrpo.settings.catalog import OWN_SETTINGS, Job
from fastgrpo.settings.commands import ServeSettings
from fastgrpo.settings.declaring import Trait, declared, filled, having
from fastgrpo.settings.job_file import FROM_PYTHON, JOB
from fastgrpo.util.text import printable, quoted

_KEY = "FASTGRPO_API_KEY"
# The clients bring their own tools, so nothing that a job names is ever run.
_SETTINGS = {
    name: setting
    for name, setting in having(Trait.CHAT, OWN_SETTINGS).items()
    if not setting.has(Trait.CODE | Trait.NETWORK) and name != "trust_job"
}


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fastgrpo serve",
        description="Offer a trained model, and its base, to any OpenAI client. If the variable "
        f"{_KEY} is set, each call needs that key.",
    )
    args, given = trained.parse(parser, argv, _SETTINGS | dict(declared(ServeSettings)))
    options = filled(ServeSettings, given)
    key = os.environ.get(_KEY, "").strip()
    if not (key or is_loopback(options.host)):
        raise ValueError(
            f"At {options.host!r}, other machines could use the model. Set {_KEY} to a long random "
            "key, which each call must then have."
        )
    hosting.check_installed()
    folder = given["model"]
    of_the_run = jobs.read(folder, needed=_SETTINGS, given=given, trust=False)
    values = written.from_file(of_the_run, OWN_SETTINGS, Path(folder, JOB)) | given
    model = trained.load(filled(Job, values), on_cpu=args.cpu)

    job = _as_trained(Policy.of(model).run.job) | given
    service = Service(model, job)
    keys = Keys(without_a_key=None if key else service.inbox)
    if key:
        keys.add(service.inbox, key)
    with _listening(keys, options) as server:
        if BASE in service.inbox.models:
            warn_if_base_is_changed(model)
        if job.get("system_prompt"):
            _say(f"A call without a system prompt gets {quoted(job['system_prompt']):.300}")
        _say(f"Serving {' and '.join(map(repr, service.inbox.models))} at {server.base_url}")
        service.run()


def _as_trained(job: Mapping[str, Any]) -> dict[str, Any]:
    """An agent wrote its own messages, whatever form the rows had."""
    names = {*job, *job.get(FROM_PYTHON, ())}
    if names.isdisjoint({"agent", "agent_command"}):
        return dict(job)
    return {**job, "chat": True, "system_prompt": None}


def _listening(keys: Keys, options: ServeSettings) -> hosting.Server:
    try:
        return hosting.Server(keys, options.host, options.port)
    except OSError as error:
        raise OSError(
            f"Cannot listen on port {options.port} of {options.host!r}: {error.strerror}. Choose "
            "another --port or --host."
        ) from None


def _say(line: str) -> None:
    print(printable(line), flush=True)
