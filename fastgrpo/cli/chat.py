"""`fastgrpo chat`: puts your messages to a trained model and to its base model, and prints both answers."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from fastgrpo.cli import jobs, names, trained
from fastgrpo.cli.numbers import positive_int
from fastgrpo.evaluation.asking import Asker
from fastgrpo.settings.job_file import FROM_PYTHON
from fastgrpo.util.text import printable

_AGENT = ("tools", "environment_factory")


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    given = [name for name in _AGENT if getattr(args, name)]
    job = jobs.read(
        args.model,
        needed=(*_AGENT, "max_seq_length", FROM_PYTHON),
        given=given,
        trust=args.trust_job,
    )
    if "tools" in job.get(FROM_PYTHON, ()) and not args.tools:
        print(
            "fastgrpo: this model was trained with tools. Give them with --tools FILE.py:FUNC.",
            file=sys.stderr,
        )
    agent = names.find_agent(argparse.Namespace(**{"environment": None} | vars(args) | job))
    model = trained.load(args, max_seq_length=job.get("max_seq_length", 2048))
    asker = Asker(
        model,
        args.system_prompt,
        args.max_completion_length,
        args.temperature,
        args.image,
        agent["tools"],
        agent["environment_factory"],
    )
    for question in args.prompt or ():
        chat = [{"role": "user", "content": question}]
        print(asker.answers(chat, chat), flush=True)
    if not args.prompt:
        _converse(asker)


def _converse(asker: Asker) -> None:
    print("Type a message. /new begins a new conversation, and /quit ends.", file=sys.stderr)
    chats: tuple[list[dict[str, Any]], ...] = ([], [])  # the base model's, and the trained one's
    for line in _lines():
        if line == "/new":
            chats = [], []
            continue
        question = {"role": "user", "content": line}
        try:
            answers = asker.answers([*chats[0], question], [*chats[1], question])
        except ValueError as error:  # The conversation may have grown too long.
            print(f"fastgrpo: {printable(str(error))} Type /new to begin again.", file=sys.stderr)
            continue
        print(answers, flush=True)
        for chat, text in zip(chats, (answers.base, answers.trained), strict=True):
            chat += [question, {"role": "assistant", "content": text or ""}]


def _lines() -> Iterator[str]:
    try:
        while (line := input("> " * sys.stdin.isatty()).strip()) != "/quit":
            if line:
                yield line
    except EOFError:
        return


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo chat",
        description="Try a trained model beside its base, with the system prompt of its training.",
    )
    trained.add_flags(parser)
    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="ask only this, and end. It may be repeated",
    )
    add("--image", metavar="FILE", help="a picture to ask about")
    add("--system-prompt", metavar="TEXT", help="default: that of the run")
    add("--max-completion-length", type=positive_int, metavar="N", help="default: that of the run")
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="X",
        help="default: 0, which takes the likeliest token",
    )
    add(
        "--tools",
        nargs="+",
        action="extend",
        metavar="FILE.py:FUNC",
        help="default: those of the run",
    )
    add("--environment-factory", metavar="FILE.py:CLASS", help="default: that of the run")
    add("--trust-job", action="store_true", help=jobs.TRUST_HELP)
    return trained.parse(parser, argv)
