"""Prints what the installed vLLM requires, less what needs CUDA or would replace the CPU build of torch."""

import re
from importlib.metadata import requires

LEFT_OUT = re.compile(
    r"torch|triton|ray\b|xformers|nvidia|cuda|flashinfer|tilelang|quack|apache-tvm|tokenspeed|humming|fastsafetensors",
    re.IGNORECASE,
)

for requirement in requires("vllm"):
    if "extra ==" not in requirement and not LEFT_OUT.match(requirement):
        print(requirement)
