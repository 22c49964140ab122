"""Runs Python on a simulated card: `python -m tests.simulated_gpu 75 -m fastgrpo doctor`."""

import os
import sys

from tests.simulated_gpu import CARDS, environment

if len(sys.argv) < 2 or sys.argv[1] not in CARDS:
    sys.exit(
        f"Name a card and then Python's arguments: python -m tests.simulated_gpu {{{','.join(CARDS)}}} -m MODULE"
    )
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], environment(sys.argv[1]))
