"""The suite's results as Markdown."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from benchmarks.tasks import TASKS
from fastgrpo.bench.tables import table

Run = Mapping[str, Any]


def markdown(runs: Sequence[Run]) -> str:
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    by_row: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run["seed"]):
        by_row.setdefault(json.dumps(run["settings"]), []).append(run)
    rows = []
    for settings, own in by_row.items():
        cells = [_cell(task, [run for run in own if run["task"] == task]) for task in tasks]
        rows.append([f"`{settings}`", *cells])
    caption = (
        "The steps to the target for each seed, and their mean. A dash is a run that failed, and "
        "counts as the most steps allowed. For `random`, it is how far the weights moved."
    )
    return "\n\n".join([caption, table(["Settings"], tasks, rows), *_incidents(runs)])


def _cell(task: str, runs: Sequence[Run]) -> str:
    if not runs:
        return ""
    if task == "random":
        values = [run["movement"] for run in runs]
        each = [f"{value:.1f}" for value in values]
    else:
        values = [run["steps"] or TASKS[task].steps for run in runs]
        each = [str(run["steps"] or "-") for run in runs]
    return f"{', '.join(each)} ({fmean(values):.1f})"


def _incidents(runs: Sequence[Run]) -> list[str]:
    """What runs said of themselves, and those that ended worse than they began."""
    lines = []
    for run in runs:
        name = f"{run['task']}, seed {run['seed']}, `{json.dumps(run['settings'])}`"
        lines += [f"- {name}: {event}" for event in run["events"]]
        scores = dict(run["scores"])
        if "forced_steps" in run["settings"]:
            last = scores.pop(max(scores))
            lines.append(f"- {name}: It ended at {last:.2f}, from {max(scores.values()):.2f}.")
        elif 0 in scores and scores[max(scores)] < scores[0]:
            lines.append(f"- {name}: It ended worse than it began.")
    return ["\n".join(lines)] if lines else []
