"""GRPO for language models on one ordinary GPU. Importing this package loads nothing heavy and patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastgrpo.data.rows import load_prompts
    from fastgrpo.diagnosis.report import doctor
    from fastgrpo.evaluation import evaluate
    from fastgrpo.fast_model import FastLanguageModel, FastModel
    from fastgrpo.model.precision import is_bfloat16_supported
    from fastgrpo.rollout.params import SamplingParams
    from fastgrpo.training.config import GRPOConfig
    from fastgrpo.training.trainer import GRPOTrainer
    from fastgrpo.trl_bridge.patching import PatchFastRL, patch, unpatch

__version__ = "0.1.0"
__all__ = [
    "FastLanguageModel",
    "FastModel",
    "GRPOConfig",
    "GRPOTrainer",
    "PatchFastRL",
    "SamplingParams",
    "doctor",
    "evaluate",
    "is_bfloat16_supported",
    "load_prompts",
    "patch",
    "unpatch",
]

_HOMES = {
    "FastLanguageModel": "fastgrpo.fast_model",
    "FastModel": "fastgrpo.fast_model",
    "GRPOConfig": "fastgrpo.training.config",
    "GRPOTrainer": "fastgrpo.training.trainer",
    "PatchFastRL": "fastgrpo.trl_bridge.patching",
    "SamplingParams": "fastgrpo.rollout.params",
    "doctor": "fastgrpo.diagnosis.report",
    "evaluate": "fastgrpo.evaluation",
    "is_bfloat16_supported": "fastgrpo.model.precision",
    "load_prompts": "fastgrpo.data.rows",
    "patch": "fastgrpo.trl_bridge.patching",
    "unpatch": "fastgrpo.trl_bridge.patching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastgrpo' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
