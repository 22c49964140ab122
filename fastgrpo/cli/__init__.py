"""The `fastgrpo` command. A subcommand is a module with `run(argv)`, imported when it is used."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from fastgrpo import __version__
from fastgrpo.util.text import printable

_COMMANDS = {
    "train": "train a model on your prompts, or with no --data on a small demo task",
    "eval": "compare a trained adapter with its base model, on held-out prompts",
    "chat": "try a trained model beside its base model",
    "serve": "offer a trained model and its base to any OpenAI client",
    "compare": "compare the curves and the settings of two runs",
    "export": "write a trained adapter as a merged model, or as GGUF files",
    "doctor": "check that training works here, and say what to install if not",
    "plan": "say what fits on a GPU, and the longest context, without downloading weights",
    "bench": "time fastgrpo, TRL and plain transformers on the same work",
}
# fastgrpo raises these itself, with a message that names the cause and the fix.
_EXPLAINED = (ValueError, OSError, ImportError, RuntimeError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    commands = [f"  {name:9}{summary}" for name, summary in _COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="fastgrpo",
        description="GRPO for language models on one ordinary GPU.",
        epilog="\n".join(["commands:", *commands]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fastgrpo {__version__}")
    parser.add_argument(
        "--traceback", action="store_true", help="show the full traceback of an error"
    )
    parser.add_argument("command", nargs="?", choices=_COMMANDS, help="one of the commands below")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see `fastgrpo COMMAND --help`")
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        command = importlib.import_module(f"fastgrpo.cli.{args.command}")
        return command.run(args.options) or 0
    except Exception as error:  # noqa: BLE001
        message = traceback.format_exc() if args.traceback else _message(error, args.command)
        print(f"fastgrpo {args.command}: error: {printable(message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _message(error: Exception, command: str) -> str:
    if isinstance(error, _EXPLAINED) and str(error):
        return str(error)
    summary = f"{type(error).__name__}: {error}".rstrip(".: ")
    return f"{summary}. To see where it came from, run `fastgrpo --traceback {command} ...`."
