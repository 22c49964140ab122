"""Runs the checks in a subprocess, and formats the findings.

This module does not import torch, so the caller's CUDA is untouched.
"""

import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from fastgrpo import __version__
from fastgrpo.diagnosis.known_issues import Machine, Problem, problems
from fastgrpo.util.text import printable

_REQUIRED = ("torch", "transformers", "peft", "accelerate", "datasets")
_OTHERS = (
    "triton",
    "bitsandbytes",
    "trl",
    "vllm",
    "vllm-bnb-plugin",
    "xformers",
    "numpy",
    "pyarrow",
)
_SECTIONS = {"patches": "Patches", "checks": "Self-checks", "training": "Training"}
_TIMEOUT_SECONDS = 900


class Report(dict[str, Any]):
    """What `fastgrpo doctor --json` prints. It is true if training would work."""

    def __bool__(self) -> bool:
        return self["ok"]

    def _ipython_display_(self) -> None:
        """Stops a notebook from showing the report again after `doctor` has printed it."""


def doctor() -> Report:
    """Check that training works here, and print the findings, with a fix for each known fault."""
    report = examine()
    print(as_text(report))
    return report


def installed_versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    own: dict[str, str | None] = {"fastgrpo": __version__, "python": platform.python_version()}
    return own | {name: version(name) for name in (*_REQUIRED, *_OTHERS)}


def examine() -> Report:
    findings, ending = _run_examination()

    def section(name: str) -> list[dict[str, Any]]:
        return [finding for kind, finding in findings if kind == name]

    machines = section("machine")
    machine = Machine(**machines[0]) if machines else Machine(installed_versions())
    found = [*problems(machine), *_missing_packages(machine)]

    # The subprocess announces each stage as it begins, and a stage of None once all have ended.
    training = section("training")
    stages = section("stage")
    unfinished = stages[-1]["name"] if stages else "starting Python"
    if unfinished:
        errors = section("error")
        detail = errors[0]["detail"] if errors else ending
        training.append(
            {"name": unfinished, "status": "failed", "detail": detail, "stops_training": True}
        )

    gpu = None
    if machine.gpu:
        gpu = {"name": machine.gpu, "capability": machine.capability, "bytes": machine.gpu_bytes}
    has_fatal_problem = any(problem.stops_training for problem in found)
    has_fatal_trial = any(trial["stops_training"] for trial in training)
    return Report(
        ok=not has_fatal_problem and not has_fatal_trial,
        gpu=gpu,
        versions=machine.versions,
        patches=section("patches"),
        checks=_each_once(section("checks")),
        training=training,
        problems=[dataclasses.asdict(problem) for problem in found],
    )


def _missing_packages(machine: Machine) -> list[Problem]:
    missing = [name for name in _REQUIRED if machine.versions[name] is None]
    if not missing:
        return []
    cause = f"Not installed: {', '.join(missing)}."
    return [Problem(cause, f"pip install {' '.join(missing)}", stops_training=True)]


def _each_once(checks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Every trial repeats the same self-checks. Keep each once, as failed if it ever failed."""
    failures_last = sorted(checks, key=lambda check: check["status"] == "failed")
    by_name = {check["name"]: check for check in failures_last}
    return list(by_name.values())


def as_text(report: Report) -> str:
    gpu = report["gpu"]
    if gpu:
        lines = [f"GPU: {gpu['name']}, sm_{gpu['capability']}, {gpu['bytes'] / 2**30:.1f} GiB"]
    else:
        lines = ["GPU: none"]
    versions = [f"{name} {version}" for name, version in report["versions"].items() if version]
    lines.append("Versions: " + ", ".join(versions))

    for key, title in _SECTIONS.items():
        if report[key]:
            lines += ["", title]
        for entry in report[key]:
            line = f"  {entry['status']:11}{entry['name']}"
            if entry["detail"]:
                line += f": {entry['detail']}"
            lines.append(line)
    for problem in report["problems"]:
        lines += ["", problem["cause"], f"  {problem['fix']}"]
    verdict = "Training works here." if report else "Training would fail here."
    lines += ["", verdict]
    return printable("\n".join(lines))


def _environment() -> dict[str, str]:
    """The subprocess's environment variables."""
    # Without a launcher's variables, it runs as a single process.
    launcher = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "ACCELERATE_", "OMPI_", "PMI_")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(launcher)
    }
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    # A notebook may have changed sys.path.
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return environment


def _run_examination() -> tuple[list[Any], str]:
    """The findings, and how the subprocess ended."""
    with tempfile.TemporaryDirectory(prefix="fastgrpo-doctor-") as folder:
        path = Path(folder, "findings.jsonl")
        path.touch()
        command = [sys.executable, "-m", "fastgrpo.diagnosis.examination", str(path)]
        try:
            process = subprocess.run(
                command,
                cwd=folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
            last_line = process.stderr.strip().rpartition("\n")[2][-300:]
            ending = f"the process ended with status {process.returncode}: {last_line}"
        except subprocess.TimeoutExpired:
            ending = f"it did not end in {_TIMEOUT_SECONDS // 60} minutes"
        return [json.loads(line) for line in path.read_text().splitlines()], ending
