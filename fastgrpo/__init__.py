"""GRPO for language models on one ordinary GPU. Importing this package loads nothing heavy and patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastgrpo.fast_model import FastModel
    from fastgrpo.rollout.params import SamplingParams
    from fastgrpo.training.config import GRPOConfig
    from fastgrpo.training.trainer import GRPOTrainer

__version__ = "0.1.0"
__all__ = ["FastModel", "GRPOConfig", "GRPOTrainer", "SamplingParams"]

_HOMES = {
    "FastModel": "fastgrpo.fast_model",
    "GRPOConfig": "fastgrpo.training.config",
    "GRPOTrainer": "fastgrpo.training.trainer",
    "SamplingParams": "fastgrpo.rollout.params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastgrpo' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
