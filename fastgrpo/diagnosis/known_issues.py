"""Combinations of GPU and libraries that are known to fail, and the command that fixes each.

This module does not import torch.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

_VOLTA = "pip install torch==2.10.0"
_VOLTA_VLLM = 'pip install vllm==0.19.1 torch==2.10.0 "transformers>=4.56,<5" "peft>=0.18,<0.19"'


@dataclass(frozen=True)
class Machine:
    versions: Mapping[str, str | None]
    gpu: str | None = None  # the one that torch would train on
    capability: int | None = None  # 75 for sm_75
    gpu_bytes: int | None = None
    driver_gpu: str | None = None  # what nvidia-smi sees
    torch_cuda: str | None = None  # None in a wheel for CPUs
    torch_architectures: Sequence[str] = field(default_factory=list)
    vllm_architectures: Sequence[int] = field(default_factory=list)
    vllm_has_4bit: bool = True


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str
    stops_training: bool


def problems(machine: Machine) -> Iterator[Problem]:
    for check in (_unseen_gpu, _torch_without_code, _unusable_vllm, _no_bitsandbytes, _new_pyarrow):
        problem = check(machine)
        if problem:
            yield problem


def _unseen_gpu(machine: Machine) -> Problem | None:
    if machine.gpu or not machine.driver_gpu:
        return None
    if machine.torch_cuda:
        reason = f"needs a driver for CUDA {machine.torch_cuda}"
        fix = f"{_VOLTA} --force-reinstall"
    else:
        reason = "is a build for CPUs"
        fix = "pip install --force-reinstall torch"
    cause = (
        f"torch {reason}, so it does not see the {machine.driver_gpu}, "
        "and training would run on the CPU."
    )
    return Problem(cause, fix, stops_training=False)


def _torch_without_code(machine: Machine) -> Problem | None:
    capability = machine.capability
    built_for = machine.torch_architectures
    if not capability or not built_for or _covers(built_for, capability):
        return None
    if capability < 70:
        fix = "pip install torch==2.5.1"
    elif capability > max(_number(name) for name in built_for):
        fix = "pip install --upgrade torch"
    elif machine.versions.get("vllm") is not None:
        fix = _VOLTA_VLLM
    else:
        fix = _VOLTA
    cause = f"torch {machine.versions['torch']} has no code for this GPU (sm_{capability})."
    return Problem(cause, fix, stops_training=True)


def _unusable_vllm(machine: Machine) -> Problem | None:
    version = machine.versions.get("vllm")
    capability = machine.capability
    built_for = [f"sm_{number}" for number in machine.vllm_architectures]
    if capability and built_for and not _covers(built_for, capability):
        if capability >= min(machine.vllm_architectures):
            fix = "pip install --upgrade vllm"
        elif capability >= 70:
            fix = _VOLTA_VLLM
        else:
            fix = "pip uninstall vllm"
        cause = (
            f"vLLM {version} has no code for this GPU (sm_{capability}), "
            "so the built-in engine would sample."
        )
        return Problem(cause, fix, stops_training=False)
    if version is not None and not machine.vllm_has_4bit:
        cause = (
            f"vLLM {version} needs a plugin for 4-bit weights, "
            "so the built-in engine would sample from them."
        )
        return Problem(cause, "pip install vllm-bnb-plugin", stops_training=False)
    return None


def _no_bitsandbytes(machine: Machine) -> Problem | None:
    if machine.versions.get("bitsandbytes") is not None:
        return None
    cause = "bitsandbytes is not installed, and models load in 4 bits unless load_in_4bit=False."
    return Problem(cause, "pip install bitsandbytes", stops_training=True)


def _new_pyarrow(machine: Machine) -> Problem | None:
    numpy = machine.versions.get("numpy")
    pyarrow = machine.versions.get("pyarrow")
    if numpy and pyarrow and Version(numpy).major < 2 and Version(pyarrow).major >= 21:
        cause = f"pyarrow {pyarrow} may not load beside NumPy {numpy}."
        return Problem(cause, 'pip install "pyarrow<21"', stops_training=False)
    return None


def _covers(architectures: Sequence[str], capability: int) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
    for name in architectures:
        number = _number(name)
        is_ptx = name.startswith("compute")
        if number <= capability and (is_ptx or number // 10 == capability // 10):
            return True
    return False


def _number(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))
