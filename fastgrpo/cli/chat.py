"""`fastgrpo chat`: puts your messages to a trained model and its base, and prints both answers."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.cli import jobs, names, trained
from fastgrpo.evaluation.asking import Asker
from fastgrpo.settings import written
from fastgrpo.settings.catalog import OWN_SETTINGS, Job, names_with
from fastgrpo.settings.commands import ChatSettings
from fastgrpo.settings.declaring import Trait, declared, filled, having
from fastgrpo.settings.job_file import FROM_PYTHON, JOB
from fastgrpo.util.text import printable


def run(argv: Sequence[str]) -> None:
    args, given = _parse(argv)
    values = _from_the_run(given) | given
    job = filled(Job, values)
    options = filled(ChatSettings, values)
    agent = names.find_agent(job)
    asker = Asker(
        trained.load(job, on_cpu=args.cpu),
        system_prompt=job.system_prompt,
        max_completion_length=values.get("max_completion_length"),
        temperature=options.temperature,
        image=options.image,
        tools=agent["tools"],
        environment_factory=agent["environment_factory"],
    )
    if not args.prompt:
        _converse(asker)
        return
    for question in args.prompt:
        chat = [{"role": "user", "content": question}]
        print(asker.answers(chat, chat), flush=True)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    parser = argparse.ArgumentParser(
        prog="fastgrpo chat",
        description="Try a trained model beside its base. For a run's folder, the system prompt, "
        "the tools and the limits are by default those of the run.",
    )
    parser.add_argument(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="ask only this, and end. It may be repeated",
    )
    settings = having(Trait.CHAT, OWN_SETTINGS) | dict(declared(ChatSettings))
    return trained.parse(parser, argv, settings)


def _from_the_run(given: Mapping[str, Any]) -> dict[str, Any]:
    folder = given["model"]
    needed = [*names_with(Trait.CHAT), FROM_PYTHON]
    job = jobs.read(folder, needed=needed, given=given, trust=given.get("trust_job", False))
    in_python = job.pop(FROM_PYTHON, ())
    if "tools" in in_python and "tools" not in given:
        print(
            "fastgrpo: this model was trained with tools. Give them with --tools FILE.py:FUNC.",
            file=sys.stderr,
        )
    return written.from_file(job, OWN_SETTINGS, Path(folder, JOB))


def _converse(asker: Asker) -> None:
    print("Type a message. /new begins a new conversation, and /quit ends.", file=sys.stderr)
    with_base: list[dict[str, Any]] = []
    with_trained: list[dict[str, Any]] = []
    for line in _lines():
        if line == "/new":
            with_base.clear()
            with_trained.clear()
            continue
        question = {"role": "user", "content": line}
        try:
            answers = asker.answers([*with_base, question], [*with_trained, question])
        except ValueError as error:  # The conversation may have grown too long.
            print(f"fastgrpo: {printable(str(error))} Type /new to begin again.", file=sys.stderr)
            continue
        print(answers, flush=True)
        with_base += [question, {"role": "assistant", "content": answers.base or ""}]
        with_trained += [question, {"role": "assistant", "content": answers.trained}]


def _lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return
        if line == "/quit":
            return
        if line:
            yield line
