"""Runs the checks in a subprocess and formats the findings. Imports no torch, so the caller's CUDA is untouched."""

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
    """Check that training works here, and print what was found, with the way to fix each known fault."""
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

    machine = Machine(**next(iter(section("machine")), {"versions": installed_versions()}))
    found, training = list(problems(machine)), section("training")
    if missing := [name for name in _REQUIRED if machine.versions[name] is None]:
        found.append(
            Problem(
                f"Not installed: {', '.join(missing)}.", f"pip install {' '.join(missing)}", True
            )
        )
    if stage := [{"name": "starting Python"}, *section("stage")][-1]["name"]:
        detail = next((error["detail"] for error in section("error")), ending)
        training.append(
            {"name": stage, "status": "failed", "detail": detail, "stops_training": True}
        )

    # Every trial repeats the same self-checks. Show each once, as failed if it failed in any trial.
    checks = {
        check["name"]: check
        for check in sorted(section("checks"), key=lambda c: c["status"] == "failed")
    }
    gpu = {"name": machine.gpu, "capability": machine.capability, "bytes": machine.gpu_bytes}
    return Report(
        ok=not any(problem.stops_training for problem in found)
        and not any(t["stops_training"] for t in training),
        gpu=gpu if machine.gpu else None,
        versions=machine.versions,
        patches=section("patches"),
        checks=list(checks.values()),
        training=training,
        problems=[dataclasses.asdict(problem) for problem in found],
    )


def as_text(report: Report) -> str:
    gpu = report["gpu"]
    lines = [
        f"GPU: {gpu['name']}, sm_{gpu['capability']}, {gpu['bytes'] / 2**30:.1f} GiB"
        if gpu
        else "GPU: none",
        "Versions: "
        + ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
    ]
    for key, title in _SECTIONS.items():
        lines += ["", title] if report[key] else []
        lines += [
            f"  {entry['status']:11}{entry['name']}"
            + (f": {entry['detail']}" if entry["detail"] else "")
            for entry in report[key]
        ]
    for problem in report["problems"]:
        lines += ["", problem["cause"], f"  {problem['fix']}"]
    return printable(
        "\n".join([*lines, "", "Training works here." if report else "Training would fail here."])
    )


def _run_examination() -> tuple[list[Any], str]:
    """The findings, and how the subprocess ended."""
    # Drop the launcher's variables, to run as a single process. Pass on sys.path, which a notebook may have changed.
    launcher = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "ACCELERATE_", "OMPI_", "PMI_")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(launcher)
    }
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with tempfile.TemporaryDirectory(prefix="fastgrpo-doctor-") as folder:
        path = Path(folder, "findings.jsonl")
        path.touch()
        command = [sys.executable, "-m", "fastgrpo.diagnosis.examination", str(path)]
        try:
            process = subprocess.run(
                command,
                cwd=folder,
                env=environment,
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
