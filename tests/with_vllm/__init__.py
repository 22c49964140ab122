"""Tests against a real vLLM, which `make matrix` runs for each release."""

from importlib import metadata

RELEASE = tuple(map(int, metadata.version("vllm").split(".")[:3]))
