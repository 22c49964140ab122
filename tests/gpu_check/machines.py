"""A Python that really lacks packages: a new environment that links to a chosen few of this one's."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu_check.stages import ROOT

BARE = ["torch", "triton", "transformers", "peft", "accelerate", "pytest"]


def python_with(names, folder):
    """Returns a Python that has these packages and what they require, and no others. Not even fastgrpo is installed."""
    venv.create(folder, symlinks=True)
    source = Path(sysconfig.get_path("purelib"))
    target = folder / source.relative_to(sys.prefix)
    entries = {file.parts[0] for name in _with_requirements(names) for file in metadata.files(name)}
    for entry in entries - {"..", "__pycache__"}:
        (target / entry).symlink_to(source / entry)
    return folder / "bin/python"


def _with_requirements(names):
    found, waiting = set(), [Requirement(name) for name in names]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in found:
                found.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or [])
                waiting += [
                    need
                    for need in needs
                    if need.marker is None or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in found}


def make(target, **variables):
    command = [
        "make",
        "--no-print-directory",
        target,
        *(f"{name}={value}" for name, value in variables.items()),
    ]
    return subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
