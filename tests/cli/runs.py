"""What the tests of a run's folder share. They work in the folder that `start` has set up."""

import html
import json
import re
import shlex
from pathlib import Path

from fastgrpo.cli import main

INTERRUPTED = 130


def command(line):
    return main(shlex.split(line))


def script(**instructions):
    """`stop` is a step, and whether in its evaluation. `scores` are held-out rewards, by step."""
    Path("script.json").write_text(json.dumps(instructions))


def seen():
    """Since the last call: whether each completion was evaluated, its prompt, and its text."""
    path = Path("seen.jsonl")
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [json.loads(line) for line in lines]


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def report(folder="out"):
    return html.unescape(re.sub("<[^>]*>", " ", Path(folder, "report.html").read_text()))


def card(folder="out"):
    return Path(folder, "README.md").read_text()
