"""Builds a page that compares runs: their curves by steps and by time, and their settings."""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from tqdm import tqdm

from fastgrpo.runs import markup
from fastgrpo.runs.history import History, Points
from fastgrpo.runs.markup import escaped
from fastgrpo.runs.page import document
from fastgrpo.runs.run import Run
from fastgrpo.settings import secrets

Table = list[list[str]]  # Its first row has the headings.

_CURVES = {
    "Training reward": "reward",
    "Held-out reward": "eval_reward",
    "Completion length": "completions/mean_length",
    "Share of groups with no spread": "frac_reward_zero_std",
    "Entropy": "entropy",
}
_SECONDS_IN = {"second": 1, "minute": 60}


class _Clock:
    """Gives the seconds of training up to a step."""

    def __init__(self, history: History) -> None:
        # A log's `step_time` is the mean of the steps since the log before it.
        self._steps: list[float] = [0]
        self._step_times = [0.0]
        self._seconds = [0.0]
        for step, step_time in history.points("step_time"):
            self._seconds.append(self._seconds[-1] + (step - self._steps[-1]) * step_time)
            self._steps.append(step)
            self._step_times.append(step_time)

    def seconds_at(self, step: float) -> float:
        next_log = bisect.bisect_left(self._steps, step)
        if next_log == len(self._steps):
            return self._seconds[-1]
        steps_until_it = self._steps[next_log] - step
        return self._seconds[next_log] - steps_until_it * self._step_times[next_log]


def page(runs: Mapping[str, Run]) -> str:
    longest = max(_Clock(run.history).seconds_at(math.inf) for run in runs.values())
    unit = "minute" if longest > 600 else "second"

    def by_step(run: Run, metric: str) -> Points:
        return run.history.points(metric)

    def by_time(run: Run, metric: str) -> Points:
        clock = _Clock(run.history)
        curve = by_step(run, metric)
        return [(clock.seconds_at(step) / _SECONDS_IN[unit], value) for step, value in curve]

    body = [
        _table(summary(runs)),
        *_settings(runs),
        "<h2>Against steps</h2>",
        _charts(runs, "step", by_step),
        f"<h2>Against {unit}s of training</h2>",
        _charts(runs, unit, by_time),
        "<p>The time is that of the steps, without loading, evaluations and checkpoints.</p>",
    ]
    return document(
        name=" and ".join(runs),
        caption="A comparison of runs",
        headline=" against ".join(runs),
        body="\n".join(body),
    )


def summary(runs: Mapping[str, Run]) -> Table:
    """A row for each result, and a column for each run."""
    rows: dict[str, list[str]] = {}
    for run in runs.values():
        for title, result in _results(run).items():
            rows.setdefault(title, [title]).append(result)
    return [["", *runs], *rows.values()]


def differences(runs: Mapping[str, Run]) -> Table:
    """A row for each setting that differs. A run without a job gets no column."""
    jobs = {name: run.job for name, run in runs.items() if run.job}
    table = [["Setting", *jobs]]
    for setting in dict.fromkeys(itertools.chain(*jobs.values())):
        values = [_shown(job, setting) for job in jobs.values()]
        if len(set(values)) > 1:
            table.append([setting, *values])
    return table


def _results(run: Run) -> dict[str, str]:
    steps = max(entry["step"] for entry in run.history)
    rewards = run.history.since_the_task_changed().values("reward")
    quarter = max(len(rewards) // 4, 1)
    recent_reward = fmean(rewards[-quarter:]) if rewards else None
    gains = run.gains
    return {
        "Steps": f"{steps:,}",
        "The result is step": f"{run.step:,}" if run.step else "none",
        "Training time": tqdm.format_interval(_Clock(run.history).seconds_at(steps)),
        "Training reward, last quarter": markup.number(recent_reward),
        "Held-out reward before": _score(gains.before),
        "Held-out reward after a warm start": _score(gains.warm),
        "Held-out reward after": _score(gains.after),
    }


def _score(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _shown(job: Mapping[str, Any], setting: str) -> str:
    if setting not in job:
        return "(default)"
    return json.dumps(secrets.hidden_in(job)[setting], ensure_ascii=False, default=str)


def _settings(runs: Mapping[str, Run]) -> list[str]:
    section = ["<h2>Settings that differ</h2>"]
    table = differences(runs)
    if len(table) > 1:
        section.append(_table(table))
    else:
        section.append("<p>None was found.</p>")
    for name, run in runs.items():
        if not run.job:
            section.append(f"<p>{escaped(name)} has no record of its settings.</p>")
    return section


def _charts(runs: Mapping[str, Run], unit: str, curve_of: Callable[[Run, str], Points]) -> str:
    charts = []
    for title, metric in _CURVES.items():
        series = {name: curve_of(run, metric) for name, run in runs.items()}
        charts.append(markup.chart(title, series, unit=unit))
    return markup.grid(charts)


def _table(table: Table) -> str:
    headings, *rows = table
    html = "<tr>" + "".join(f"<th>{escaped(heading)}" for heading in headings)
    for row in rows:
        html += "<tr>" + "".join(f"<td>{escaped(cell)}" for cell in row)
    return f"<table>{html}</table>"
