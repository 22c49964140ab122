"""Runs one stage of `make gpu-check` in a process group of its own, with a log and a time limit."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SECONDS_TO_END = 8


def run_stage(command, environment, log, seconds):
    """Returns the exit status, or None if time ran out. All that the stage started has ended within `seconds`."""
    deadline = time.monotonic() + seconds
    with log.open("w") as output:
        print("$", shlex.join(command), file=output, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(max(seconds - _SECONDS_TO_END, seconds / 2))
    except subprocess.TimeoutExpired:
        os.killpg(
            process.pid, signal.SIGINT
        )  # pytest then prints the failures that it has met so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
