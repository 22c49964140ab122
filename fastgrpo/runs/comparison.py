"""Builds one page that compares runs: their curves against steps and against time, and the settings that differ."""

import bisect
import itertools
import json
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from tqdm import tqdm

from fastgrpo.runs import markup
from fastgrpo.runs.markup import escaped
from fastgrpo.runs.page import document
from fastgrpo.runs.records import History, Points, points
from fastgrpo.runs.run import Run

Table = list[list[str]]  # Its first row has the headings.

_CURVES = {
    "Training reward": "reward",
    "Held-out reward": "eval_reward",
    "Completion length": "completions/mean_length",
    "Share of groups with no spread": "frac_reward_zero_std",
    "Entropy": "entropy",
}


def page(runs: Mapping[str, Run]) -> str:
    def charts(against: str, place: Callable[[Run, Points], Points]) -> str:
        drawn = (
            markup.chart(
                title,
                {name: place(run, points(run.history, key)) for name, run in runs.items()},
                unit=against,
            )
            for title, key in _CURVES.items()
        )
        return f'<div class="charts">{"".join(drawn)}</div>'

    is_long = max(_clock(run.history)(float("inf")) for run in runs.values()) > 600
    unit, size = ("minute", 60) if is_long else ("second", 1)

    def in_time(run: Run, curve: Points) -> Points:
        clock = _clock(run.history)
        return [(clock(step) / size, value) for step, value in curve]

    differing = differences(runs)
    body = [_table(summary(runs)), "<h2>Settings that differ</h2>"]
    body += [_table(differing) if differing[1:] else "<p>None was found.</p>"]
    body += [
        f"<p>{escaped(name)} has no record of its settings.</p>"
        for name, run in runs.items()
        if not run.job
    ]
    body += ["<h2>Against steps</h2>", charts("step", lambda _, curve: curve)]
    body += [f"<h2>Against {unit}s of training</h2>", charts(unit, in_time)]
    body += ["<p>The time is that of the steps, without loading, evaluations and checkpoints.</p>"]
    return document(
        " and ".join(runs), "A comparison of runs", " against ".join(runs), "\n".join(body)
    )


def summary(runs: Mapping[str, Run]) -> Table:
    def column(run: Run) -> list[str]:
        rewards, steps = (
            [value for _, value in points(run.history, "reward")],
            max(x["step"] for x in run.history),
        )
        recent = fmean(rewards[-max(len(rewards) // 4, 1) :]) if rewards else None
        numbers = ["none" if value is None else f"{value:.3g}" for value in (recent, *run.held_out)]
        return [f"{steps:,}", tqdm.format_interval(_clock(run.history)(steps)), *numbers]

    titles = [
        "Steps",
        "Training time",
        "Training reward, last quarter",
        "Held-out reward before",
        "Held-out reward after",
    ]
    return [["", *runs], *map(list, zip(titles, *map(column, runs.values()), strict=True))]


def differences(runs: Mapping[str, Run]) -> Table:
    """Runs without a job are left out, since nothing is known of their settings."""
    jobs = {name: run.job for name, run in runs.items() if run.job}
    settings = dict.fromkeys(itertools.chain(*jobs.values()))
    rows = [
        [name, *(_shown(job[name]) if name in job else "(default)" for job in jobs.values())]
        for name in settings
    ]
    return [["Setting", *jobs], *(row for row in rows if len(set(row[1:])) > 1)]


def _clock(history: History) -> Callable[[float], float]:
    """The seconds of training up to a step. A log's `step_time` is the mean of the steps since the log before."""
    logged = points(history, "step_time")
    steps = [0, *(step for step, _ in logged)]
    seconds = [
        0.0,
        *itertools.accumulate(
            (step - last) * x for last, (step, x) in zip(steps, logged, strict=False)
        ),
    ]

    def at(step: float) -> float:
        index = bisect.bisect_left(steps, step)
        return (
            seconds[-1]
            if index == len(steps)
            else seconds[index] - (index and (steps[index] - step) * logged[index - 1][1])
        )

    return at


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _table(table: Table) -> str:
    rows = (
        "".join(f"<{'td' if number else 'th'}>{escaped(cell)}" for cell in row)
        for number, row in enumerate(table)
    )
    return f"<table>{''.join(f'<tr>{row}' for row in rows)}</table>"
