"""Reads the rank and the world size, as torchrun, accelerate, DeepSpeed or mpirun set them."""

import os

import torch
from accelerate import PartialState

_OPEN_MPI = {
    "RANK": "RANK",
    "SIZE": "WORLD_SIZE",
    "LOCAL_RANK": "LOCAL_RANK",
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
}


def prepare(*, on_cpu: bool) -> None:
    """Set the environment variables that accelerate needs. Call it before accelerate reads them."""
    if world_size() > 1 and on_cpu:
        # accelerate would choose "cpu:0", and torch would copy a model to move it there from "cpu".
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")


def _adopt_mpi_ranks() -> None:
    """Copy mpirun's variables to torchrun's names, or every process would train alone on GPU 0."""
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) == 1 or "WORLD_SIZE" in os.environ:
        return
    os.environ.update(
        {name: os.environ[f"OMPI_COMM_WORLD_{theirs}"] for theirs, name in _OPEN_MPI.items()}
    )
    os.environ.setdefault("MASTER_PORT", "29500")
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")


def rank() -> int:
    if world_size() > 1:
        return _variable("RANK", 0)
    return 0


def world_size() -> int:
    return _variable("WORLD_SIZE", 1)


def local_size() -> int:
    """The number of processes on this machine."""
    return _variable("LOCAL_WORLD_SIZE", 1)


def local_rank() -> int:
    return max(_variable("LOCAL_RANK", 0), 0)


def join_the_others(device: torch.device) -> None:
    """Start the trainer's process group early, before another library starts one of its own."""
    if world_size() > 1 and not torch.distributed.is_initialized():
        on_cpu = device.type == "cpu"
        prepare(on_cpu=on_cpu)
        PartialState(cpu=on_cpu)


def asked_sharding() -> str | None:
    """Returns "DeepSpeed" or "FSDP" if `accelerate launch` was told to use it, or else None."""
    for name in ("DeepSpeed", "FSDP"):
        value = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "")
        if value.lower() in ("true", "1"):
            return name
    return None


def _variable(name: str, default: int) -> int:
    _adopt_mpi_ranks()
    return int(os.environ.get(name, default))
