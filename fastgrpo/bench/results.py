"""The benchmark's record, and the record as Markdown tables."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import torch

from fastgrpo.bench.contenders import BETA
from fastgrpo.bench.kernel_trials import TOKENS
from fastgrpo.bench.tournament import PEERS
from fastgrpo.bench.trial import Trial
from fastgrpo.bench.work import GROUP_SIZE, RANK, Work

_LIBRARIES = ("torch", "triton", "transformers", "peft", "trl", "bitsandbytes", "xformers", "liger_kernel", "unsloth")


def heading(*, counted: bool) -> dict[str, Any]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads of {os.cpu_count()}"
    installed = {found.name.lower().replace("-", "_"): found.version for found in metadata.distributions()}
    return {
        "device": "meta" if counted else torch.cuda.get_device_name() if torch.cuda.is_available() else cpu,
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed},
    }


def timed(work: Work, trials: Sequence[Trial]) -> dict[str, Any]:
    ours = next((t.gradient for t in trials if (t.setting.part, t.setting.contender) == ("update", "fastgrpo")), None)

    def distance(trial: Trial) -> float | None:
        if (
            trial.setting.part != "update"
            or ours is None
            or trial.gradient is None
            or trial.gradient.shape != ours.shape
        ):
            return None
        return ((ours - trial.gradient).norm() / trial.gradient.norm()).item()

    return {
        "prompt_tokens": len(work.prompt_ids),
        "completion_tokens": [len(ids) for ids in work.completion_ids],
        "sampled_tokens": work.new_tokens,
        "trials": [
            {
                "part": trial.setting.part,
                "contender": trial.setting.contender,
                "setting": str(trial.setting),
                "seconds": trial.seconds,
                "step_seconds": trial.step_seconds,
                "peak_bytes": trial.peak_bytes,
                "gradient_difference": distance(trial),
            }
            for trial in trials
        ],
    }


def markdown(record: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    blocks = [
        f"{record.get('model', 'Counted, not measured')}, with a rank-{RANK} adapter. {record['device']}; {versions}"
    ]
    if counted := record.get("counted"):
        rows = (
            [
                c["part"],
                c["work"],
                c["contender"],
                c["checkpointing"],
                f"{c['flops'] / 1e12:,.3f}",
                f"{c['launches']:,}",
                _gib(c["peak_bytes"]),
            ]
            for c in counted
        )
        blocks.append(_table(["Part", "Work", "With", "Checkpointing"], ["TFLOP", "Launches", "Peak GiB"], rows))
    if kernels := record.get("kernels"):
        rows = (
            [
                k["kernel"],
                k["contender"],
                f"{1e3 * k['seconds']:,.2f}",
                f"{k['peak_bytes'] / 2**20:.1f}",
                f"{k['difference']:.0e}",
            ]
            for k in kernels
        )
        blocks.append(f"## Kernels\n\nForward and backward, on {TOKENS:,} tokens.")
        blocks.append(_table(["Kernel", "With"], ["Milliseconds", "Peak MiB", "Distance from torch"], rows))
    for part in ("update", "rollout", "step"):
        if trials := [trial for trial in record.get("trials", ()) if trial["part"] == part]:
            blocks += [_title(part, record), _trial_table(trials), *_comparisons(trials)]
    return "\n\n".join([*blocks, *record.get("failures", ())]) + "\n"


def _title(part: str, record: dict[str, Any]) -> str:
    shortest, longest = min(record["completion_tokens"]), max(record["completion_tokens"])
    lengths = (
        record["sampled_tokens"] if part != "update" else longest if shortest == longest else f"{shortest} to {longest}"
    )
    name = {"update": "The update", "rollout": "Rollouts", "step": f"Whole steps, with beta {BETA}"}[part]
    return f"## {name}\n\nA prompt of {record['prompt_tokens']:,} tokens, and {GROUP_SIZE} completions of {lengths}."


def _trial_table(trials: Sequence[dict[str, Any]]) -> str:
    has_gradients = trials[0]["part"] == "update"
    rows = (
        [t["contender"], t["setting"], f"{t['seconds']:.3g}", _gib(t["peak_bytes"])]
        + [f"{t['gradient_difference']:.0e}" if t["gradient_difference"] else ""] * has_gradients
        for t in trials
    )
    return _table(["With", "Setting"], ["Seconds", "Peak GiB", *["Gradient's distance"] * has_gradients], rows)


def _comparisons(trials: Sequence[dict[str, Any]]) -> Iterable[str]:
    for peer in PEERS:
        if theirs := [trial for trial in trials if trial["contender"] == peer]:
            best = min(theirs, key=lambda trial: trial["seconds"])
            yield f"Against {peer} at its fastest ({best['setting']}):\n" + "\n".join(
                f"- {ours['contender']} ({ours['setting']}): {best['seconds'] / ours['seconds']:.2f} times the speed, "
                f"{ours['peak_bytes'] / best['peak_bytes']:.2f} of the memory"
                for ours in trials
                if ours["contender"] not in PEERS
            )


def _table(words: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|" + "---|" * len(words) + "--:|" * len(numbers)
    header, *body = (f"| {' | '.join(row)} |" for row in ([*words, *numbers], *rows))
    return "\n".join([header, rule, *body])


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
