"""Python imports this as it starts, when this folder is on PYTHONPATH. That is how child processes inherit the card."""

import os
import sys
from pathlib import Path

if os.environ.get("SIMULATED_GPU"):
    sys.path.insert(0, str(Path(__file__).parents[3]))
    from tests.simulated_gpu import install

    del sys.path[0]
    install()
