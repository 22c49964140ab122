"""The benchmark's record, and the record as Markdown tables."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import torch

from fastgrpo.bench.contenders import BETA, Setting
from fastgrpo.bench.kernel_trials import TOKENS
from fastgrpo.bench.roofline import LAUNCH_SECONDS
from fastgrpo.bench.sweep import PEERS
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
    gradients = {trial.setting: trial.gradient for trial in trials}

    def distance(trial: Trial) -> float | None:
        ours = gradients.get(Setting("update", "fastgrpo", rows=trial.setting.rows, bits=trial.setting.bits))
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
                "rows": trial.setting.rows,
                "bits": trial.setting.bits,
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
                "" if c["moved_bytes"] is None else _gb(c["moved_bytes"]),
                _gib(c["peak_bytes"]),
            ]
            for c in counted
        )
        numbers = ["TFLOP", "Launches", "GB moved", "Peak GiB"]
        blocks.append(_table(["Part", "Work", "With", "Checkpointing"], numbers, rows))
    if modelled := record.get("modelled"):
        blocks += _modelled(modelled)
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
        blocks.append(f"## Kernels\n\nForward and backward, on {TOKENS:,} tokens. Decoding's kernels take one group.")
        blocks.append(_table(["Kernel", "With"], ["Milliseconds", "Peak MiB", "Distance from torch"], rows))
    if record.get("decode"):
        blocks += _decode(record["decode"], record["rates"])
    contests: dict[tuple[str, int, int], list[dict[str, Any]]] = {}
    for trial in sorted(record.get("trials", ()), key=lambda t: ("update", "rollout", "step").index(t["part"])):
        contests.setdefault((trial["part"], trial["rows"], trial["bits"]), []).append(trial)
    for contest, trials in contests.items():
        blocks += [_title(*contest, record), _trial_table(trials), *_comparisons(trials)]
    return "\n\n".join([*blocks, *record.get("failures", ())]) + "\n"


def _modelled(cases: Sequence[dict[str, Any]]) -> list[str]:
    sizes, times = (
        ("moved_bytes", "least_bytes_in_use", "least_bytes_as_stored"),
        ("modelled_seconds", "roofline_seconds"),
    )
    rows = (
        [c["card"], *(str(c[key]) for key in ("bits", "rows", "launches"))]
        + [_gb(c[key]) for key in sizes]
        + [f"{1e3 * c[key]:.1f}" for key in times]
        for c in cases
    )
    numbers = [
        "Bits",
        "Rows",
        "Launches",
        "GB moved",
        "Least, as used",
        "Least, as stored",
        "Modelled ms",
        "Roofline ms",
    ]
    return [
        "## The decode step on each card: a model, not a measurement",
        "Qwen2.5-1.5B at a context of 640 tokens. The least is the weights and the cache, each read once: in the form "
        "in which the step uses the weights, and in the form in which they are stored. The roofline is for the latter. "
        f"The model gives each launch {LAUNCH_SECONDS * 1e6:.0f} microseconds, plus its bytes or its arithmetic at the "
        "card's peak rate. A real card will be slower.",
        _table(["Card"], numbers, rows),
    ]


def _decode(cases: Sequence[dict[str, Any]], rates: dict[str, float]) -> list[str]:
    rows = (
        [_weights(c["bits"]), "yes" if c["graphs"] else "no", str(c["rows"])]
        + [f"{1e3 * c[key]:.3g}" for key in ("seconds", "roofline_seconds")]
        + [f"{c['seconds'] / c['roofline_seconds']:.2f}"]
        for c in cases
    )
    return [
        f"## The decode step\n\nAt a context of {cases[0]['context']:,} tokens. The roofline is for the weights as "
        f"stored, at the {rates['bytes'] / 1e9:,.0f} GB/s and {rates['flops'] / 1e12:.3g} TFLOP/s measured here.",
        _table(["Weights", "CUDA graphs"], ["Rows", "Milliseconds", "Roofline", "Times the roofline"], rows),
    ]


def _weights(bits: int) -> str:
    return "4-bit" if bits == 4 else "unquantised"


def _title(part: str, rows: int, bits: int, record: dict[str, Any]) -> str:
    shortest, longest = min(record["completion_tokens"]), max(record["completion_tokens"])
    lengths = (
        record["sampled_tokens"] if part != "update" else longest if shortest == longest else f"{shortest} to {longest}"
    )
    name = {"update": "The update", "rollout": "Rollouts", "step": f"Whole steps, with beta {BETA}"}[part]
    return (
        f"## {name}: {rows} rows, {_weights(bits)} weights\n\n"
        f"Each prompt has {record['prompt_tokens']:,} tokens, and {GROUP_SIZE} completions of {lengths}."
    )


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


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
