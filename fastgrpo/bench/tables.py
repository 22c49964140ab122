"""Formats the record of a benchmark's results as Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from fastgrpo.bench.contenders import BETA
from fastgrpo.bench.kernel_trials import TOKENS
from fastgrpo.bench.sweep import PEERS
from fastgrpo.bench.work import GROUP_SIZE, RANK

Record = dict[str, Any]

_TITLES = {"update": "The update", "rollout": "Rollouts", "step": f"Whole steps, with beta {BETA}"}


def markdown(record: Record, more_blocks: Iterable[str] = ()) -> str:
    """`more_blocks` go after the tables, and before the failures."""
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    blocks = [f"{record['model']}, with a rank-{RANK} adapter. {record['device']}; {versions}"]
    if record.get("kernels"):
        blocks += _kernels(record["kernels"])
    if record.get("decode"):
        blocks += _decode(record["decode"], record["rates"])
    if record.get("trials"):
        blocks += _trials(record)
    blocks += more_blocks
    blocks += record.get("failures", ())
    blocks += record.get("out_of_time", ())
    return "\n\n".join(blocks) + "\n"


def table(labels: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """`labels` head the left-aligned columns, and `numbers` the right-aligned ones.

    A short row is filled with empty cells.
    """
    headings = [*labels, *numbers]
    rule = "|" + "---|" * len(labels) + "--:|" * len(numbers)
    lines = [_line(headings), rule]
    for row in rows:
        missing = len(headings) - len(row)
        lines.append(_line(row) + " |" * missing)
    return "\n".join(lines)


def gib(size: int) -> str:
    return f"{size / 2**30:.2f}"


def _line(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def _kernels(results: Sequence[Record]) -> list[str]:
    rows = [
        [
            result["kernel"],
            result["contender"],
            f"{1e3 * result['seconds']:,.2f}",
            f"{result['peak_bytes'] / 2**20:.1f}",
            f"{result['difference']:.0e}",
        ]
        for result in results
    ]
    return [
        "## Kernels",
        f"Forward and backward, on {TOKENS:,} tokens. Decode kernels run on one group.",
        table(["Kernel", "With"], ["Milliseconds", "Peak MiB", "Distance from torch"], rows),
    ]


def _decode(cases: Sequence[Record], rates: dict[str, float]) -> list[str]:
    numbers = ["Rows", "Milliseconds", "Roofline", "Times the roofline"]
    yardsticks = ["roofline_seconds"]
    if all("products_seconds" in case for case in cases):
        numbers += ["Matrix products alone", "Times the products"]
        yardsticks.append("products_seconds")

    rows = []
    for case in cases:
        graphs = "yes" if case["graphs"] else "no"
        row = [_weights(case["bits"]), graphs, case["rows"], f"{1e3 * case['seconds']:.3g}"]
        for name in yardsticks:
            row += [f"{1e3 * case[name]:.3g}", f"{case['seconds'] / case[name]:.2f}"]
        rows.append(row)
    return [
        "## The decode step",
        f"At a context of {cases[0]['context']:,} tokens. The roofline is for the weights as "
        f"stored, at the {rates['bytes'] / 1e9:,.0f} GB/s and {rates['flops'] / 1e12:.3g} TFLOP/s "
        "measured here.",
        table(["Weights", "CUDA graphs"], numbers, rows),
    ]


def _trials(record: Record) -> list[str]:
    """One table for each part at each size."""
    order = list(_TITLES)
    by_table: dict[tuple[str, int, int], list[Record]] = {}
    for trial in sorted(record["trials"], key=lambda trial: order.index(trial["part"])):
        by_table.setdefault((trial["part"], trial["rows"], trial["bits"]), []).append(trial)

    blocks = []
    for (part, rows, bits), trials in by_table.items():
        blocks += [
            f"## {_TITLES[part]}: {rows} rows, {_weights(bits)} weights",
            f"Each prompt has {record['prompt_tokens']:,} tokens, and {GROUP_SIZE} completions of "
            f"{_completion_lengths(part, record)}.",
            _trial_table(trials),
            *_comparisons(trials),
        ]
    return blocks


def _weights(bits: int) -> str:
    return "4-bit" if bits == 4 else "unquantised"


def _completion_lengths(part: str, record: Record) -> str:
    if part != "update":
        return str(record["sampled_tokens"])
    shortest = min(record["completion_tokens"])
    longest = max(record["completion_tokens"])
    if shortest == longest:
        return str(longest)
    return f"{shortest} to {longest}"


def _trial_table(trials: Sequence[Record]) -> str:
    numbers = ["Seconds", "Peak GiB"]
    if trials[0]["part"] == "update":
        numbers.append("Gradient's distance")
    rows = []
    for trial in trials:
        seconds = f"{trial['seconds']:.3g}"
        row = [trial["contender"], trial["setting"], seconds, gib(trial["peak_bytes"])]
        if trial["gradient_difference"]:
            row.append(f"{trial['gradient_difference']:.0e}")
        rows.append(row)
    return table(["With", "Setting"], numbers, rows)


def _comparisons(trials: Sequence[Record]) -> list[str]:
    """For each peer, our speed and memory beside those of its fastest trial."""
    our_trials = [trial for trial in trials if trial["contender"] not in PEERS]
    blocks = []
    for peer in PEERS:
        their_trials = [trial for trial in trials if trial["contender"] == peer]
        if not their_trials:
            continue
        best = min(their_trials, key=lambda trial: trial["seconds"])
        lines = [f"Against {peer} at its fastest ({best['setting']}):"]
        for ours in our_trials:
            speed = best["seconds"] / ours["seconds"]
            memory = ours["peak_bytes"] / best["peak_bytes"]
            lines.append(
                f"- {ours['contender']} ({ours['setting']}): {speed:.2f} times the speed, "
                f"{memory:.2f} of the memory"
            )
        blocks.append("\n".join(lines))
    return blocks
