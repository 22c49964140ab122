"""Runs vLLM's official CUDA wheel on its CPU platform. Import it before vLLM.

The scheduler, prefix cache, loader, models, sampler, LoRA manager and LoRA layers are all vLLM's own.
"""

import importlib.machinery
import os
import sys
import types
from importlib import metadata

import peft  # noqa: F401  (It looks for Intel's extension on import, and must not find the stand-in below.)
import torch

from fastgrpo.patches.vllm.options import prepare_environment
from tests.with_vllm import RELEASE, cpu_operators

prepare_environment()
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind" if RELEASE > (0, 11, 0) else "all",
    VLLM_CPU_KVCACHE_SPACE="1",
    TORCHDYNAMO_DISABLE="1",
    GLOO_SOCKET_IFNAME="lo",
    DO_NOT_TRACK="1",
)
# Older releases choose the platform by the version's suffix, and ask torch something that it no longer answers.
_version = metadata.version
metadata.version = lambda name: _version(name) + "+cpu" * (name == "vllm")
vars(torch._C._cpu).setdefault("_is_amx_tile_supported", lambda: False)
torch.cpu._is_amx_tile_supported = lambda: (
    False
)  # The CUDA wheel lacks the kernels that vLLM uses on such a CPU.
sys.modules["vllm.cumem_allocator"] = (
    None  # It needs CUDA's driver. vLLM allows for its being absent.
)

from vllm.model_executor.custom_op import CustomOp  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
registry._run_in_subprocess = lambda function: function()  # A child would not have all this.

if RELEASE >= (0, 35):
    # On x86 it wants Triton for CPUs. Other processors get a runner without it.
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)

if (0, 9) <= RELEASE <= (0, 11, 0):
    # Prefill imports Intel's extension whether it is there or not. The back end is imported first, and sees none.
    import vllm.v1.attention.backends.cpu_attn  # noqa: F401

    extension = types.ModuleType("intel_extension_for_pytorch")
    extension.__spec__ = importlib.machinery.ModuleSpec(extension.__name__, None)
    extension.llm = extension.modules = extension
    extension.PagedAttention = cpu_operators
    sys.modules.update(
        {extension.__name__ + suffix: extension for suffix in ("", ".llm", ".llm.modules")}
    )
