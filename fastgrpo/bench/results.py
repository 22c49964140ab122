"""Builds the record of a benchmark's results, and saves it."""

import json
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastgrpo.bench.contenders import Setting
from fastgrpo.bench.trial import Trial
from fastgrpo.bench.work import Work
from fastgrpo.util.text import printable

_LIBRARIES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "trl",
    "bitsandbytes",
    "xformers",
    "liger_kernel",
    "unsloth",
)


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads of {os.cpu_count()}"


def heading(device: str) -> dict[str, Any]:
    installed = {}
    for distribution in metadata.distributions():
        name = distribution.name.lower().replace("-", "_")
        installed[name] = distribution.version
    versions = {name: installed[name] for name in _LIBRARIES if name in installed}
    return {"device": device, "versions": versions}


def timed(work: Work, trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "prompt_tokens": len(work.prompt_ids),
        "completion_tokens": [len(ids) for ids in work.completion_ids],
        "sampled_tokens": work.new_tokens,
        "trials": [_trial_record(trial, trials) for trial in trials],
    }


def save(folder: Path, record: dict[str, Any], markdown: str) -> str:
    """Writes results.json and results.md. Returns the text of the latter."""
    text = printable(markdown)
    (folder / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    (folder / "results.md").write_text(text, encoding="utf-8")
    return text


def exit_status(record: dict[str, Any]) -> int:
    """Only fastgrpo's own failures count. A peer may well run out of memory."""
    failures = record.get("failures", ())
    return int(any(failure.startswith("fastgrpo") for failure in failures))


def _trial_record(trial: Trial, trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "part": trial.setting.part,
        "contender": trial.setting.contender,
        "setting": str(trial.setting),
        "rows": trial.setting.rows,
        "bits": trial.setting.bits,
        "seconds": trial.seconds,
        "step_seconds": trial.step_seconds,
        "peak_bytes": trial.peak_bytes,
        "gradient_difference": _gradient_difference(trial, trials),
    }


def _gradient_difference(trial: Trial, trials: Sequence[Trial]) -> float | None:
    """The relative distance between an update's gradient and fastgrpo's on the same work."""
    if trial.setting.part != "update":
        return None
    gradients = {other.setting: other.gradient for other in trials}
    our_setting = Setting("update", "fastgrpo", rows=trial.setting.rows, bits=trial.setting.bits)
    ours = gradients.get(our_setting)
    theirs = trial.gradient
    if ours is None or theirs is None or theirs.shape != ours.shape:
        return None
    return ((ours - theirs).norm() / theirs.norm()).item()
