"""GRPO for language models on one ordinary GPU.

Importing this package loads nothing heavy and patches nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # At run time, `__getattr__` imports each name on first use.
    from fastgrpo.data.rows import load_prompts as load_prompts
    from fastgrpo.diagnosis.report import doctor as doctor
    from fastgrpo.engine.params import SamplingParams as SamplingParams
    from fastgrpo.evaluation.asking import ask as ask
    from fastgrpo.evaluation.before_and_after import evaluate as evaluate
    from fastgrpo.fast_model import FastLanguageModel as FastLanguageModel
    from fastgrpo.fast_model import FastModel as FastModel
    from fastgrpo.fast_model import FastVisionModel as FastVisionModel
    from fastgrpo.policy.precision import is_bfloat16_supported as is_bfloat16_supported
    from fastgrpo.rewards.code.in_process import check_python_modules as check_python_modules
    from fastgrpo.rewards.code.in_process import (
        create_locked_down_function as create_locked_down_function,
    )
    from fastgrpo.rewards.code.in_process import execute_with_time_limit as execute_with_time_limit
    from fastgrpo.server.endpoint import Endpoint as Endpoint
    from fastgrpo.training.config import GRPOConfig as GRPOConfig
    from fastgrpo.training.trainer import GRPOTrainer as GRPOTrainer
    from fastgrpo.training.warm_start import warm_start as warm_start
    from fastgrpo.trl_bridge.patching import PatchFastRL as PatchFastRL
    from fastgrpo.trl_bridge.patching import patch as patch
    from fastgrpo.trl_bridge.patching import unpatch as unpatch

__version__ = "0.1.0"

_MODULES = {
    "Endpoint": "fastgrpo.server.endpoint",
    "FastLanguageModel": "fastgrpo.fast_model",
    "FastModel": "fastgrpo.fast_model",
    "FastVisionModel": "fastgrpo.fast_model",
    "GRPOConfig": "fastgrpo.training.config",
    "GRPOTrainer": "fastgrpo.training.trainer",
    "PatchFastRL": "fastgrpo.trl_bridge.patching",
    "SamplingParams": "fastgrpo.engine.params",
    "ask": "fastgrpo.evaluation.asking",
    "check_python_modules": "fastgrpo.rewards.code.in_process",
    "create_locked_down_function": "fastgrpo.rewards.code.in_process",
    "doctor": "fastgrpo.diagnosis.report",
    "evaluate": "fastgrpo.evaluation.before_and_after",
    "execute_with_time_limit": "fastgrpo.rewards.code.in_process",
    "is_bfloat16_supported": "fastgrpo.policy.precision",
    "load_prompts": "fastgrpo.data.rows",
    "patch": "fastgrpo.trl_bridge.patching",
    "unpatch": "fastgrpo.trl_bridge.patching",
    "warm_start": "fastgrpo.training.warm_start",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastgrpo' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
