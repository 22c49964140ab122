"""Finds the GPU, and the architectures that torch and vLLM were built for. It initialises CUDA."""

import os
import shutil
import subprocess
from typing import Any

import torch

from fastgrpo.diagnosis.known_issues import Machine
from fastgrpo.diagnosis.report import installed_versions
from fastgrpo.patches.vllm import kernels, options


def describe() -> Machine:
    versions = installed_versions()
    has_vllm = versions["vllm"] is not None
    gpu_facts: dict[str, Any] = {}
    vllm_architectures = []
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        gpu_facts["gpu"] = gpu.name
        gpu_facts["capability"] = 10 * gpu.major + gpu.minor
        gpu_facts["gpu_bytes"] = gpu.total_memory
        if has_vllm and gpu.major < 8:
            vllm_architectures = sorted(kernels.built_architectures())
    return Machine(
        versions,
        **gpu_facts,
        driver_gpu=_driver_gpu(),
        torch_cuda=torch.version.cuda,
        torch_architectures=torch.cuda.get_arch_list() if torch.version.cuda else [],
        vllm_architectures=vllm_architectures,
        vllm_has_4bit=not has_vllm or options.has_bitsandbytes(),
    )


def _driver_gpu() -> str | None:
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode != 0:
        return None
    first_gpu = process.stdout.strip().partition("\n")[0]
    return first_gpu or None
