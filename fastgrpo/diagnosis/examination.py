"""The doctor's subprocess.

It writes each finding to a file at once, because a bad kernel can crash the process.
"""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Emit = Callable[[str, dict[str, Any]], None]


def examine(emit: Emit) -> None:
    """Run the checks.

    The imports are inside the stages, so that a broken library is reported like any other failure.
    """
    with _stage(emit, "reading the GPU"):
        from fastgrpo.diagnosis.hardware import describe

        machine = describe()
        emit("machine", dataclasses.asdict(machine))

    with _stage(emit, "patching TRL"):
        from fastgrpo.trl_bridge.patching import PATCHES, patch

        patch()
        for verdict in PATCHES.verdicts.values():
            finding = verdict._asdict()
            if verdict.status == "passed":
                finding["status"] = "applied"
            emit("patches", finding)

    with (
        _stage(emit, "making a tiny model"),
        tempfile.TemporaryDirectory(prefix="fastgrpo-doctor-") as folder,
    ):
        from fastgrpo.diagnosis import trials
        from fastgrpo.kernels.selfcheck import recorded

        trials.save_model(folder)
        for verdict in trials.unavailable_paths(machine):
            emit("checks", verdict._asdict())
        for name, trial, is_needed in trials.planned(machine):
            emit("stage", {"name": name})
            with recorded() as verdicts:
                outcome = _run_trial(name, trial, folder, is_needed=is_needed)
            for verdict in verdicts:
                emit("checks", verdict._asdict())
            emit("training", outcome)
    emit("stage", {"name": None})


def _run_trial(
    name: str, trial: Callable[[str], str], folder: str, *, is_needed: bool
) -> dict[str, Any]:
    try:
        detail = trial(folder)
    except Exception as error:  # noqa: BLE001  (It is reported.)
        detail = _described(error)
        return {"name": name, "status": "failed", "detail": detail, "stops_training": is_needed}
    return {"name": name, "status": "passed", "detail": detail, "stops_training": False}


@contextmanager
def _stage(emit: Emit, name: str) -> Iterator[None]:
    emit("stage", {"name": name})
    try:
        yield
    except Exception as error:
        emit("error", {"detail": _described(error)})
        raise


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a", buffering=1) as findings:
        examine(lambda section, finding: print(json.dumps([section, finding]), file=findings))
