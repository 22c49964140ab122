"""Formats the results of the races and of the count as Markdown tables."""

import json
import math
import statistics
from collections.abc import Callable, Sequence

from benchmarks import t4_steps
from benchmarks.cards import LAUNCH_SECONDS
from fastgrpo.bench import tables
from fastgrpo.bench.tables import Record, gib, table
from fastgrpo.bench.work import GROUP_SIZE


def markdown(record: Record) -> str:
    sections: dict[str, Callable[[Sequence[Record]], list[str]]] = {
        "counted": _counted,
        "modelled": _modelled,
        "t4_steps": _t4_steps,
        "learning": _learning,
        "ahead": _ahead,
        "agents": _agents,
        "images": _images,
    }
    blocks = []
    for key, section in sections.items():
        if record.get(key):
            blocks += section(record[key])
    return tables.markdown({"model": "Counted, not measured"} | record, blocks)


def _counted(cases: Sequence[Record]) -> list[str]:
    rows = [
        [
            case["part"],
            case["work"],
            case["contender"],
            case["checkpointing"],
            f"{case['flops'] / 1e12:,.3f}",
            f"{case['launches']:,}",
            _gb(case["moved_bytes"]),
            gib(case["peak_bytes"]),
        ]
        for case in cases
    ]
    labels = ["Part", "Work", "With", "Checkpointing"]
    return [table(labels, ["TFLOP", "Launches", "GB moved", "Peak GiB"], rows)]


def _modelled(cases: Sequence[Record]) -> list[str]:
    numbers = ["Bits", "Rows", "Launches", "GB moved", "Least, as used", "Least, as stored"]
    numbers += ["Modelled ms", "Roofline ms"]
    rows = [
        [
            case["card"],
            case["bits"],
            case["rows"],
            case["launches"],
            _gb(case["moved_bytes"]),
            _gb(case["least_bytes_in_use"]),
            _gb(case["least_bytes_as_stored"]),
            f"{1e3 * case['modelled_seconds']:.1f}",
            f"{1e3 * case['roofline_seconds']:.1f}",
        ]
        for case in cases
    ]
    return [
        "## The decode step on each card: a model, not a measurement",
        "Qwen2.5-1.5B at a context of 640 tokens. The Least columns are the GB needed to read the "
        "weights and the KV cache once, with the weights as decoding uses them or as they are "
        "stored. The roofline is for the latter. The model gives each launch "
        f"{LAUNCH_SECONDS * 1e6:.0f} microseconds, plus its bytes or its arithmetic at the rate "
        "that the card sustains on large work. Small kernels reach less, so a real card will be "
        "slower.",
        table(["Card"], numbers, rows),
    ]


def _t4_steps(cases: Sequence[Record]) -> list[str]:
    numbers = ["Decoding, s", "Update, s", "Tokens a second", "Steps that release the engine"]
    rows = [
        [
            case["rows"],
            f"{case['decode_seconds']:.1f}",
            f"{case['update_seconds']:.1f}",
            f"{case['tokens_a_second']:,.0f}",
            f"{case['releases']} of {t4_steps.STEPS}",
        ]
        for case in cases
    ]
    return [
        "## Whole steps on a T4: a model, not a measurement",
        f"Qwen2.5-1.5B in 4 bits, on prompts of {t4_steps.PROMPT} tokens. The times are for "
        f"completions of {t4_steps.LONGEST} tokens, and the releases for {t4_steps.SHORTEST} to "
        f"{t4_steps.LONGEST}.",
        table(["Rows"], numbers, rows),
    ]


def _learning(runs: Sequence[Record]) -> list[str]:
    by_task: dict[str, list[Record]] = {}
    for run in runs:
        by_task.setdefault(run["arguments"]["task"], []).append(run)
    blocks = []
    for runs_of_task in by_task.values():
        blocks += _one_task(runs_of_task)
    return blocks


def _one_task(runs: Sequence[Record]) -> list[str]:
    by_row: dict[tuple[str, str], list[Record]] = {}
    for run in runs:
        by_row.setdefault(_labels(run), []).append(run)
    best_of_trl = math.inf
    for (contender, _), seeds in by_row.items():
        if contender == "trl":
            best_of_trl = min(best_of_trl, _median_seconds(seeds))

    rows = [[*labels, *_learning_cells(seeds, best_of_trl)] for labels, seeds in by_row.items()]
    arguments = runs[0]["arguments"]
    return [
        f"## Learning: {arguments['task']}",
        f"The training time to a held-out score of {arguments['target']:.0%}, "
        f"within {arguments['steps']} steps.",
        table(
            ["With", "Settings", "Seconds (steps) for each seed"],
            ["Median", "Failed", "Times sooner than TRL's best"],
            rows,
        ),
    ]


def _median_seconds(runs: Sequence[Record]) -> float:
    """A run that failed counts as slower than any other."""
    times = [run["seconds"] for run in runs if run.get("reached")]
    failures = len(runs) - len(times)
    return statistics.median(times + [math.inf] * failures)


def _learning_cells(runs: Sequence[Record], best_of_trl: float) -> list[str]:
    times = []
    for run in runs:
        if run.get("reached"):
            times.append(f"{run['seconds']:.1f} ({run['steps']})")
        else:
            times.append("failed")
    median = _median_seconds(runs)
    median_cell = "failed"
    ratio_cell = ""
    if median < math.inf:
        median_cell = f"{median:.1f}"
        if best_of_trl < math.inf:
            ratio_cell = f"{best_of_trl / median:.2f}"
    return [", ".join(times), median_cell, f"{times.count('failed')} of {len(runs)}", ratio_cell]


def _ahead(runs: Sequence[Record]) -> list[str]:
    def speed(run: Record) -> float:
        return run["trained_tokens"] / run["seconds"]

    def cells(run: Record) -> list[str]:
        if "error" in run:
            return ["failed"]
        return [
            f"{run['seconds']:.1f}",
            f"{run['trained_tokens']:,}",
            f"{speed(run):,.1f}",
            f"{run['waiting_seconds'] / run['seconds']:.0%}",
            _times_trls_best(run, runs, speed),
        ]

    arguments = runs[0]["arguments"]
    description = (
        f"{arguments['steps']} steps of {GROUP_SIZE} completions of up to "
        f"{arguments['max_tokens']} tokens."
    )
    if arguments["judge_seconds"]:
        description += f" The judge takes {arguments['judge_seconds']:g} s."
    numbers = ["Seconds", "Trained tokens", "Tokens a second", "Waiting for rewards"]
    numbers.append("Times TRL's best")
    rows = [[*_labels(run), *cells(run)] for run in runs]
    return ["## Sampling ahead", description, table(["With", "Settings"], numbers, rows)]


def _agents(runs: Sequence[Record]) -> list[str]:
    def speed(run: Record) -> float:
        return run["episodes"] / run["seconds"]

    def cells(run: Record) -> list[str]:
        if "error" in run:
            return ["failed"]
        kind = run["arguments"]["kind"]
        same_tool = [other for other in runs if other["arguments"]["kind"] == kind]
        return [
            f"{run['seconds']:.1f}",
            f"{run['turns']:.2f}",
            f"{speed(run):.2f}",
            _times_trls_best(run, same_tool, speed),
        ]

    arguments = runs[0]["arguments"]
    numbers = ["Seconds", "Turns", "Episodes a second", "Times TRL's best"]
    rows = [[run["arguments"]["kind"], *_labels(run), *cells(run)] for run in runs]
    return [
        "## Agents",
        f"{arguments['steps']} steps of training, with a tool that takes "
        f"{arguments['tool_seconds']:g} s.",
        table(["Tool", "With", "Settings"], numbers, rows),
    ]


def _images(runs: Sequence[Record]) -> list[str]:
    def speed(run: Record) -> float:
        return 1 / run["seconds"]

    def cells(run: Record) -> list[str]:
        if "error" in run:
            return ["failed"]
        return [f"{run['seconds']:.1f}", _times_trls_best(run, runs, speed)]

    tokens = runs[0]["arguments"]["max_tokens"]
    rows = [[*_labels(run), *cells(run)] for run in runs]
    return [
        "## Images",
        f"A step of {GROUP_SIZE} completions of {tokens} tokens on one image.",
        table(["With", "Settings"], ["Seconds", "Times TRL's best"], rows),
    ]


def _times_trls_best(run: Record, runs: Sequence[Record], speed: Callable[[Record], float]) -> str:
    """The cell is empty if none of TRL's `runs` finished."""
    finished = [other for other in runs if "error" not in other]
    speeds = [speed(other) for other in finished if other["arguments"]["contender"] == "trl"]
    if not speeds:
        return ""
    return f"{speed(run) / max(speeds):.2f}"


def _labels(run: Record) -> tuple[str, str]:
    arguments = run["arguments"]
    return arguments["contender"], f"`{json.dumps(arguments['settings'])}`"


def _gb(size: int | None) -> str:
    if size is None:
        return ""
    return f"{size / 1e9:,.2f}"
