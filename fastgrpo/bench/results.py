"""Builds the record that is saved as results.json, and formats it as Markdown tables."""

import json
import math
import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import torch

from fastgrpo.bench import t4_steps
from fastgrpo.bench.contenders import BETA, Setting
from fastgrpo.bench.kernel_trials import TOKENS
from fastgrpo.bench.roofline import LAUNCH_SECONDS
from fastgrpo.bench.sweep import PEERS
from fastgrpo.bench.trial import Trial
from fastgrpo.bench.work import GROUP_SIZE, RANK, Work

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


def heading(*, counted: bool) -> dict[str, Any]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads of {os.cpu_count()}"
    installed = {
        found.name.lower().replace("-", "_"): found.version for found in metadata.distributions()
    }
    return {
        "device": "meta"
        if counted
        else torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else cpu,
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed},
    }


def timed(work: Work, trials: Sequence[Trial]) -> dict[str, Any]:
    gradients = {trial.setting: trial.gradient for trial in trials}

    def distance(trial: Trial) -> float | None:
        ours = gradients.get(
            Setting("update", "fastgrpo", rows=trial.setting.rows, bits=trial.setting.bits)
        )
        theirs = trial.gradient
        if (
            trial.setting.part != "update"
            or ours is None
            or theirs is None
            or theirs.shape != ours.shape
        ):
            return None
        return ((ours - theirs).norm() / theirs.norm()).item()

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
            f"{c['part']} | {c['work']} | {c['contender']} | {c['checkpointing']} | {c['flops'] / 1e12:,.3f} | "
            f"{c['launches']:,} | {_gb(c['moved_bytes'])} | {_gib(c['peak_bytes'])}"
            for c in counted
        )
        blocks.append(
            _table(
                "Part | Work | With | Checkpointing", "TFLOP | Launches | GB moved | Peak GiB", rows
            )
        )
    if modelled := record.get("modelled"):
        blocks += _modelled(modelled)
    if steps := record.get("t4_steps"):
        blocks += _t4_steps(steps)
    if kernels := record.get("kernels"):
        rows = (
            f"{k['kernel']} | {k['contender']} | {1e3 * k['seconds']:,.2f} | {k['peak_bytes'] / 2**20:.1f} | "
            f"{k['difference']:.0e}"
            for k in kernels
        )
        blocks.append(
            f"## Kernels\n\nForward and backward, on {TOKENS:,} tokens. Decode kernels run on one group."
        )
        blocks.append(
            _table("Kernel | With", "Milliseconds | Peak MiB | Distance from torch", rows)
        )
    if record.get("decode"):
        blocks += _decode(record["decode"], record["rates"])
    tables: dict[tuple[str, int, int], list[dict[str, Any]]] = {}
    for trial in sorted(
        record.get("trials", ()), key=lambda t: ("update", "rollout", "step").index(t["part"])
    ):
        tables.setdefault((trial["part"], trial["rows"], trial["bits"]), []).append(trial)
    for key, trials in tables.items():
        blocks += [_title(*key, record), _trial_table(trials), *_comparisons(trials)]
    for task in dict.fromkeys(run["arguments"]["task"] for run in record.get("learning", ())):
        blocks += _learning([run for run in record["learning"] if run["arguments"]["task"] == task])
    if runs := record.get("ahead"):
        blocks += _ahead(runs)
    if runs := record.get("agents"):
        blocks += _agents(runs)
    if runs := record.get("images"):
        blocks += _images(runs)
    return (
        "\n\n".join([*blocks, *record.get("failures", ()), *record.get("out_of_time", ())]) + "\n"
    )


def _modelled(cases: Sequence[dict[str, Any]]) -> list[str]:
    numbers = "Bits | Rows | Launches | GB moved | Least, as used | Least, as stored | Modelled ms | Roofline ms"
    rows = (
        f"{c['card']} | {c['bits']} | {c['rows']} | {c['launches']} | {_gb(c['moved_bytes'])} | "
        f"{_gb(c['least_bytes_in_use'])} | {_gb(c['least_bytes_as_stored'])} | "
        f"{1e3 * c['modelled_seconds']:.1f} | {1e3 * c['roofline_seconds']:.1f}"
        for c in cases
    )
    return [
        "## The decode step on each card: a model, not a measurement",
        "Qwen2.5-1.5B at a context of 640 tokens. The Least columns are the GB needed to read the weights and the KV "
        "cache once, with the weights as decoding uses them or as they are stored. The roofline is for the latter. "
        f"The model gives each launch {LAUNCH_SECONDS * 1e6:.0f} microseconds, plus its bytes or its arithmetic at the "
        "rate that the card sustains on large work. Small kernels reach less, so a real card will be slower.",
        _table("Card", numbers, rows),
    ]


def _t4_steps(cases: Sequence[dict[str, Any]]) -> list[str]:
    rows = (
        f"{c['rows']} | {c['decode_seconds']:.1f} | {c['update_seconds']:.1f} | {c['tokens_a_second']:,.0f} | "
        f"{c['releases']} of {t4_steps.STEPS}"
        for c in cases
    )
    return [
        "## Whole steps on a T4: a model, not a measurement",
        f"Qwen2.5-1.5B in 4 bits, on prompts of {t4_steps.PROMPT} tokens. The times are for completions of "
        f"{t4_steps.LONGEST} tokens, and the releases for {t4_steps.SHORTEST} to {t4_steps.LONGEST}.",
        _table(
            "Rows",
            "Decoding, s | Update, s | Tokens a second | Steps that release the engine",
            rows,
        ),
    ]


def _decode(cases: Sequence[dict[str, Any]], rates: dict[str, float]) -> list[str]:
    has_products = all("products_seconds" in case for case in cases)
    rows = (
        f"{_weights(c['bits'])} | {'yes' if c['graphs'] else 'no'} | {c['rows']} | {1e3 * c['seconds']:.3g} | "
        f"{1e3 * c['roofline_seconds']:.3g} | {c['seconds'] / c['roofline_seconds']:.2f}"
        + (
            f" | {1e3 * c['products_seconds']:.3g} | {c['seconds'] / c['products_seconds']:.2f}"
            if has_products
            else ""
        )
        for c in cases
    )
    products = " | Matrix products alone | Times the products" * has_products
    return [
        f"## The decode step\n\nAt a context of {cases[0]['context']:,} tokens. The roofline is for the weights as "
        f"stored, at the {rates['bytes'] / 1e9:,.0f} GB/s and {rates['flops'] / 1e12:.3g} TFLOP/s measured here.",
        _table(
            "Weights | CUDA graphs",
            "Rows | Milliseconds | Roofline | Times the roofline" + products,
            rows,
        ),
    ]


def _learning(runs: Sequence[dict[str, Any]]) -> list[str]:
    """A run that failed counts as slower than any other."""
    by_row: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        by_row.setdefault(_row_name(run), []).append(run)
    medians = {
        name: statistics.median(run["seconds"] if run.get("reached") else math.inf for run in own)
        for name, own in by_row.items()
    }
    best = min(
        (median for name, median in medians.items() if name.startswith("trl")), default=math.inf
    )

    def row(name: str) -> str:
        own, median = by_row[name], medians[name]
        times = ", ".join(
            f"{run['seconds']:.1f} ({run['steps']})" if run.get("reached") else "failed"
            for run in own
        )
        failed = f"{sum(not run.get('reached') for run in own)} of {len(own)}"
        ratio = f"{best / median:.2f}" if max(best, median) < math.inf else ""
        return f"{name} | {times} | {f'{median:.1f}' if median < math.inf else 'failed'} | {failed} | {ratio}"

    task, target, steps = (runs[0]["arguments"][name] for name in ("task", "target", "steps"))
    left, right = (
        "With | Settings | Seconds (steps) for each seed",
        "Median | Failed | Times sooner than TRL's best",
    )
    return [
        f"## Learning: {task}\n\nThe training time to a held-out score of {target:.0%}, within {steps} steps.",
        _table(left, right, map(row, by_row)),
    ]


def _ahead(runs: Sequence[dict[str, Any]]) -> list[str]:
    finished = [run for run in runs if "error" not in run]
    speeds = [
        run["trained_tokens"] / run["seconds"]
        for run in finished
        if run["arguments"]["contender"] == "trl"
    ]

    def row(run: dict[str, Any]) -> str:
        if "error" in run:
            return f"{_row_name(run)} | failed | | | |"
        speed = run["trained_tokens"] / run["seconds"]
        return (
            f"{_row_name(run)} | {run['seconds']:.1f} | {run['trained_tokens']:,} | {speed:,.1f} | "
            f"{run['waiting_seconds'] / run['seconds']:.0%} | {f'{speed / max(speeds):.2f}' if speeds else ''}"
        )

    steps, tokens, judge = (
        runs[0]["arguments"][name] for name in ("steps", "max_tokens", "judge_seconds")
    )
    numbers = "Seconds | Trained tokens | Tokens a second | Waiting for rewards | Times TRL's best"
    return [
        f"## Sampling ahead\n\n{steps} steps of {GROUP_SIZE} completions of up to {tokens} tokens."
        + (f" The judge takes {judge:g} s." if judge else ""),
        _table("With | Settings", numbers, map(row, runs)),
    ]


def _agents(runs: Sequence[dict[str, Any]]) -> list[str]:
    def speed(run: dict[str, Any]) -> float:
        return 0.0 if "error" in run else run["episodes"] / run["seconds"]

    def row(run: dict[str, Any]) -> str:
        kind = run["arguments"]["kind"]
        if "error" in run:
            return f"{kind} | {_row_name(run)} | failed | | |"
        peers = [
            x
            for x in runs
            if (x["arguments"]["contender"], x["arguments"]["kind"]) == ("trl", kind)
        ]
        times = f"{speed(run) / best:.2f}" if (best := max(map(speed, peers), default=0)) else ""
        return f"{kind} | {_row_name(run)} | {run['seconds']:.1f} | {run['turns']:.2f} | {speed(run):.2f} | {times}"

    steps, seconds = (runs[0]["arguments"][name] for name in ("steps", "tool_seconds"))
    return [
        f"## Agents\n\n{steps} steps of training, with a tool that takes {seconds:g} s.",
        _table(
            "Tool | With | Settings",
            "Seconds | Turns | Episodes a second | Times TRL's best",
            map(row, runs),
        ),
    ]


def _images(runs: Sequence[dict[str, Any]]) -> list[str]:
    theirs = [
        run["seconds"]
        for run in runs
        if run["arguments"]["contender"] == "trl" and "error" not in run
    ]

    def row(run: dict[str, Any]) -> str:
        if "error" in run:
            return f"{_row_name(run)} | failed |"
        times = f"{min(theirs) / run['seconds']:.2f}" if theirs else ""
        return f"{_row_name(run)} | {run['seconds']:.1f} | {times}"

    return [
        f"## Images\n\nA step of {GROUP_SIZE} completions of {runs[0]['arguments']['max_tokens']} tokens on one image.",
        _table("With | Settings", "Seconds | Times TRL's best", map(row, runs)),
    ]


def _row_name(run: dict[str, Any]) -> str:
    return f"{run['arguments']['contender']} | `{json.dumps(run['arguments']['settings'])}`"


def _weights(bits: int) -> str:
    return "4-bit" if bits == 4 else "unquantised"


def _title(part: str, rows: int, bits: int, record: dict[str, Any]) -> str:
    shortest, longest = min(record["completion_tokens"]), max(record["completion_tokens"])
    lengths = (
        record["sampled_tokens"]
        if part != "update"
        else longest
        if shortest == longest
        else f"{shortest} to {longest}"
    )
    name = {
        "update": "The update",
        "rollout": "Rollouts",
        "step": f"Whole steps, with beta {BETA}",
    }[part]
    return (
        f"## {name}: {rows} rows, {_weights(bits)} weights\n\n"
        f"Each prompt has {record['prompt_tokens']:,} tokens, and {GROUP_SIZE} completions of {lengths}."
    )


def _trial_table(trials: Sequence[dict[str, Any]]) -> str:
    has_gradients = trials[0]["part"] == "update"
    rows = (
        f"{t['contender']} | {t['setting']} | {t['seconds']:.3g} | {_gib(t['peak_bytes'])}"
        + (f" | {t['gradient_difference']:.0e}" if t["gradient_difference"] else " | ")
        * has_gradients
        for t in trials
    )
    return _table(
        "With | Setting", "Seconds | Peak GiB" + " | Gradient's distance" * has_gradients, rows
    )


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


def _table(left: str, right: str, rows: Iterable[str]) -> str:
    """`left` and `right` are the headings of the left-aligned and the right-aligned columns."""
    rule = "|" + "---|" * len(left.split("|")) + "--:|" * len(right.split("|"))
    return "\n".join([f"| {left} | {right} |", rule, *(f"| {row} |" for row in rows)])


def _gb(size: int | None) -> str:
    return "" if size is None else f"{size / 1e9:,.2f}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
