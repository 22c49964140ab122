"""A pytest plugin that writes each outcome down as it comes, so that a run that is cut short still has a summary."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

VARIABLE = "GPU_CHECK_OUTCOMES"


def _write(outcome, name, detail=""):
    if (
        "PYTEST_XDIST_WORKER" not in os.environ
    ):  # The main process hears of everything that its workers do.
        with Path(os.environ[VARIABLE]).open("a") as file:
            print(json.dumps([outcome, name, detail]), file=file)


def pytest_collectreport(report):
    if report.skipped:
        _write("skipped", report.nodeid, report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        _write(
            "failed",
            report.nodeid,
            crash.message if crash else report.longreprtext.rpartition("\n")[2],
        )


def pytest_runtest_logreport(report):
    if report.passed and report.when == "call":
        _write("passed", report.nodeid)
    pytest_collectreport(report)


def pytest_collection_finish(session):
    _write_plan(item.nodeid for item in session.items)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    _write_plan(ids)


def _write_plan(names):
    for name in names:
        _write("not run", name)


def _latest(path):
    latest = {}
    for outcome, name, detail in map(json.loads, path.read_text().splitlines()):
        if outcome != "not run" or name not in latest:
            latest[name] = (outcome, detail.strip().partition("\n")[0][:200])
    return latest


def counts(path):
    return Counter(outcome for outcome, _ in _latest(path).values())


def summary(path):
    """Lines for a reader: the counts, each failure, and the reasons for the skips."""
    latest, totals = _latest(path), counts(path)
    skips = Counter(
        (name.partition("::")[0], why)
        for name, (outcome, why) in latest.items()
        if outcome == "skipped"
    )
    return [
        ", ".join(
            f"{totals[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped", "not run")
        )
        + ".",
        *(
            f"- Failed: {name}: {detail}"
            for name, (outcome, detail) in latest.items()
            if outcome == "failed"
        ),
        *(f"- Skipped {count} in {file}: {why}" for (file, why), count in skips.items()),
    ]
