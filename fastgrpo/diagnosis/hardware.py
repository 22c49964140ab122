"""Finds the GPU, and the GPU architectures that torch and vLLM were built for. This initialises CUDA."""

import os
import shutil
import subprocess

import torch

from fastgrpo.diagnosis.known_issues import Machine
from fastgrpo.diagnosis.report import installed_versions
from fastgrpo.patches.vllm import kernels, options


def describe() -> Machine:
    versions = installed_versions()
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    has_vllm = versions["vllm"] is not None
    return Machine(
        versions,
        gpu=gpu.name if gpu else None,
        capability=10 * gpu.major + gpu.minor if gpu else None,
        gpu_bytes=gpu.total_memory if gpu else None,
        driver_gpu=_driver_gpu(),
        torch_cuda=torch.version.cuda,
        torch_architectures=torch.cuda.get_arch_list() if torch.version.cuda else [],
        vllm_architectures=sorted(kernels.built_architectures())
        if has_vllm and gpu and gpu.major < 8
        else [],
        vllm_has_4bit=not has_vllm or options.has_bitsandbytes(),
    )


def _driver_gpu() -> str | None:
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return None if process.returncode else process.stdout.strip().partition("\n")[0] or None
