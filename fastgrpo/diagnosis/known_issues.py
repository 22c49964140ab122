"""Combinations of GPU and libraries that are known to fail, and the command that fixes each. Imports no torch."""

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
    versions, capability = machine.versions, machine.capability
    has_vllm = versions.get("vllm") is not None
    no_code = f"has no code for this GPU (sm_{capability})"
    if machine.driver_gpu and not machine.gpu:
        cause = (
            f"needs a driver for CUDA {machine.torch_cuda}"
            if machine.torch_cuda
            else "is a build for CPUs"
        )
        yield Problem(
            f"torch {cause}, so it does not see the {machine.driver_gpu}, and training would run on the CPU.",
            f"{_VOLTA} --force-reinstall"
            if machine.torch_cuda
            else "pip install --force-reinstall torch",
            stops_training=False,
        )
    if (
        capability
        and machine.torch_architectures
        and not _covers(machine.torch_architectures, capability)
    ):
        newest = max(_number(name) for name in machine.torch_architectures)
        fix = (
            "pip install --upgrade torch"
            if capability > newest
            else _VOLTA_VLLM
            if has_vllm
            else _VOLTA
        )
        fix = "pip install torch==2.5.1" if capability < 70 else fix
        yield Problem(f"torch {versions['torch']} {no_code}.", fix, stops_training=True)
    vllm_built_for = machine.vllm_architectures
    if (
        capability
        and vllm_built_for
        and not _covers([f"sm_{number}" for number in vllm_built_for], capability)
    ):
        downgrade = _VOLTA_VLLM if capability >= 70 else "pip uninstall vllm"
        fix = downgrade if capability < min(vllm_built_for) else "pip install --upgrade vllm"
        cause = f"vLLM {versions['vllm']} {no_code}, so the built-in engine would sample."
        yield Problem(cause, fix, stops_training=False)
    elif has_vllm and not machine.vllm_has_4bit:
        yield Problem(
            f"vLLM {versions['vllm']} needs a plugin for 4-bit weights, so the built-in engine would sample from them.",
            "pip install vllm-bnb-plugin",
            stops_training=False,
        )
    if versions.get("bitsandbytes") is None:
        yield Problem(
            "bitsandbytes is not installed, and models load in 4 bits unless load_in_4bit=False.",
            "pip install bitsandbytes",
            stops_training=True,
        )
    numpy, pyarrow = versions.get("numpy"), versions.get("pyarrow")
    if numpy and pyarrow and Version(numpy).major < 2 and Version(pyarrow).major >= 21:
        cause = f"pyarrow {pyarrow} may not load beside NumPy {numpy}."
        yield Problem(cause, 'pip install "pyarrow<21"', stops_training=False)


def _covers(architectures: Sequence[str], capability: int) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
    return any(
        _number(name) <= capability
        and (name.startswith("compute") or _number(name) // 10 == capability // 10)
        for name in architectures
    )


def _number(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))
