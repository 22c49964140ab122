"""Describes the job of a TRL trainer, so that its folder is a run's folder to every command."""

from collections.abc import Mapping
from typing import Any

from fastgrpo.patches.trl import configs
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.declaring import Trait, declared, having
from fastgrpo.training import jobs


def job_of(trainer: Any, policy: Policy | None, rewards: Mapping[str, object]) -> dict[str, Any]:
    """It has the settings that say how the model was asked and judged."""
    agent = {name: getattr(trainer, name, None) for name in ("tools", "environment_factory")}
    job = jobs.of_a_program(
        trainer.model, policy, rewards, trainer.train_dataset, trainer.eval_dataset, agent
    )
    for name, setting in having(Trait.EVAL, declared(TrainingSettings)).items():
        value = getattr(trainer.args, name, None)
        if name != "generation_kwargs" and value not in (setting.default, None, {}):
            job[name] = value
    if trainer.args.max_steps > 0:
        job["max_steps"] = trainer.args.max_steps
    stops = _stops(configs.generation_kwargs(trainer.args))
    if stops:
        job["generation_kwargs"] = stops
    return job


def _stops(given: Mapping[str, Any]) -> dict[str, Any]:
    """`generation_kwargs` has vLLM's names, or those of transformers."""
    stops = {
        "stop": [*_listed(given.get("stop")), *_listed(given.get("stop_strings"))],
        "stop_token_ids": [
            *_listed(given.get("stop_token_ids")),
            *_listed(given.get("eos_token_id")),
        ],
        "include_stop_str_in_output": given.get("include_stop_str_in_output"),
    }
    return {name: value for name, value in stops.items() if value}


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | int) else list(value)
