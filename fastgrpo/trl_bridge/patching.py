"""Applies and undoes the patches on TRL."""

from fastgrpo.patches.imports import AfterImport
from fastgrpo.patches.registry import PatchSet
from fastgrpo.patches.torchao import ignore_old_torchao
from fastgrpo.patches.trl import configs, generation, modules, scoring, zero
from fastgrpo.patches.trl.construction import constructed_by
from fastgrpo.trl_bridge import trainers

# The first two make TRL's trainers importable for the others.
PATCHES = PatchSet(
    {
        "TRL's package checks": modules.package_flags,
        "TRL's import of vLLM": modules.unusable_vllm_hidden,
        "GRPOConfig's keywords": lambda: constructed_by(
            modules.grpo().GRPOConfig, trainers.build_grpo_config
        ),
        "GRPOTrainer's set-up": lambda: constructed_by(
            modules.grpo().GRPOTrainer, trainers.build_grpo
        ),
        "GRPOTrainer's scoring": scoring.seam,
        "GRPOTrainer's generation": generation.seam,
        "SFTConfig's keywords": lambda: constructed_by(modules.sft().SFTConfig, configs.build_sft),
        "SFTTrainer's set-up": lambda: constructed_by(modules.sft().SFTTrainer, trainers.build_sft),
        "seed_worker's arguments": modules.seed_worker_bound,
        "attributes that transformers removed": modules.removed_attributes,
        "GRPOTrainer's evaluation step": zero.evaluation_step,
        "ZeRO-3's hooks on a bare model": zero.hooks_of_a_bare_model,
        "DeepSpeed's renamed method": zero.renamed_hook_method,
    },
    fallback="TRL's own code",
)
_ON_IMPORT = AfterImport("trl", PATCHES.apply)


def patch() -> None:
    """Put fastgrpo's scoring and engines behind TRL's `GRPOTrainer`, and bridge TRL's releases.

    Without TRL, this does nothing.
    """
    ignore_old_torchao()
    _ON_IMPORT.disarm()
    PATCHES.apply()


def patch_on_import() -> None:
    """Patch TRL if it has been imported, and otherwise when it is."""
    _ON_IMPORT.arm()


def unpatch() -> None:
    """Give TRL its own code back, until `patch` is called or another `FastModel` is loaded."""
    _ON_IMPORT.disarm()
    PATCHES.undo()


def PatchFastRL(algorithm: str | None = None, FastLanguageModel: object = None) -> None:
    """Unsloth's name for `patch`, which needs neither argument."""
    patch()
