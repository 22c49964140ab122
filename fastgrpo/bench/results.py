"""Trials as a record, and the record as a Markdown table."""

import os
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

from fastgrpo.bench.trial import Trial
from fastgrpo.bench.work import RANK, Work

OURS = ("fastgrpo", "patched trl")
_LIBRARIES = ("torch", "triton", "transformers", "peft", "trl")


def record(model: str, work: Work, trials: Sequence[Trial], failures: Sequence[str]) -> dict[str, Any]:
    """The first trial is fastgrpo's."""
    ours = trials[0]
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads of {os.cpu_count()}"
    installed = {distribution.name.lower(): distribution.version for distribution in metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else cpu,
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed},
        "model": model,
        "prompt_tokens": len(work.prompt_ids),
        "completion_tokens": [len(ids) for ids in work.completion_ids],
        "trials": [
            {
                "contender": trial.setting.contender,
                "setting": str(trial.setting),
                "seconds": trial.seconds,
                "step_seconds": trial.step_seconds,
                "peak_bytes": trial.peak_bytes,
                "gradient_difference": ((ours.gradient - trial.gradient).norm() / trial.gradient.norm()).item(),
            }
            for trial in trials
        ],
        "failures": list(failures),
    }


def markdown(results: dict[str, Any]) -> str:
    trials, lengths = results["trials"], results["completion_tokens"]
    ours = trials[0]
    lines = [
        f"One update of {results['model']} with a rank-{RANK} adapter: a prompt of {results['prompt_tokens']} tokens, "
        f"and {len(lengths)} completions of {min(lengths)} to {max(lengths)}.",
        f"{results['device']}; " + ", ".join(f"{name} {version}" for name, version in results["versions"].items()),
        "",
        "| Trainer | Setting | Seconds | Peak GiB | Gradient's distance from fastgrpo's |",
        "|---|---|--:|--:|--:|",
    ]
    for trial in trials:
        distance = "" if trial is ours else f"{trial['gradient_difference']:.0e}"
        cells = (f"{trial['seconds']:.3g}", f"{trial['peak_bytes'] / 2**30:.2f}", distance)
        lines.append(f"| {trial['contender']} | {trial['setting']} | {' | '.join(cells)} |")
    lines.append("")
    for peer in dict.fromkeys(trial["contender"] for trial in trials if trial["contender"] not in OURS):
        best = min((trial for trial in trials if trial["contender"] == peer), key=lambda trial: trial["seconds"])
        lines.append(
            f"Against {peer} at its fastest ({best['setting']}): {best['seconds'] / ours['seconds']:.2f} times the "
            f"speed, {ours['peak_bytes'] / best['peak_bytes']:.2f} of the memory."
        )
    return "\n".join([*lines, *results["failures"]])
