"""Starts two real ranks on loopback, with gloo."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def start(launcher, *arguments, **variables):
    """`arguments` are Python's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    mpi = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self"]
    torchrun = [
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    accelerate = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    command = {
        "torchrun": [sys.executable, "-m", *torchrun],
        "accelerate": [sys.executable, "-m", *accelerate],
        "mpirun": ["mpirun", *mpi, "-n", "2", sys.executable],
    }[launcher]
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ["PATH"]]
    )  # DeepSpeed builds with ninja.
    variables |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MASTER_PORT": port,
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment = (
        os.environ
        | variables
        | {
            "PATH": path,
            "PYTHONPATH": str(ROOT),
            "TORCH_EXTENSIONS_DIR": f"{sys.prefix}/extensions",
        }
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [*command, *map(str, arguments)], env=environment, cwd=ROOT, text=True, **pipes
    )


def finish(process, seconds=300):
    """The output. Ranks that hang fail the test."""
    try:
        return process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        pytest.fail(f"The ranks hang:\n{process.communicate()[0][-6000:]}")


def run(launcher, *arguments, **variables):
    process = start(launcher, *arguments, **variables)
    output = finish(process)
    assert process.returncode == 0, output[-9000:]
    return output
