"""Runs a double of TRL's trainer for one batch, to see which calls this release makes.

The double shares the model and the settings. It has its own state, and runs none of the user's
rewards, tools or overrides.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trl import modules
from fastgrpo.util.copies import copied

_PROMPT = "a"
_NO_SUCH_TOOL = {"type": "function", "function": {"name": "fastgrpo rehearsal", "arguments": {}}}
_ENVIRONMENTS = ("environment_factories", "environments")


def double_of(trainer: Any, completion: list[int]) -> Any:
    """If the user has a `rollout_func`, the double's gives `completion` for every prompt."""
    double = object.__new__(modules.grpo().GRPOTrainer)
    vars(double).update(copied(vars(trainer)))
    double.args = copy.copy(trainer.args)
    double.args.report_to = []  # TRL's profiler would log to them.
    double.state = copy.deepcopy(trainer.state)
    # `train` would have set this.
    double.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
    double.reward_funcs = [_reward] * len(trainer.reward_funcs)
    double.generation_config = copy.deepcopy(trainer.generation_config)
    double.generation_config.max_new_tokens = len(completion)
    for name in _ENVIRONMENTS:
        if hasattr(double, name):
            setattr(double, name, None)

    def rollout_func(prompts: list[Any], *_: object) -> dict[str, Any]:
        rows = [list(completion) for _ in prompts]
        return {
            "prompt_ids": rows,
            "completion_ids": rows,
            "logprobs": [[0.0] * len(row) for row in rows],
        }

    if has_rollout_func(trainer):
        double.rollout_func = rollout_func
    return double


def has_rollout_func(trainer: Any) -> bool:
    return getattr(trainer, "rollout_func", None) is not None


def run_one_batch(double: Any, *, training: bool) -> dict[str, Any]:
    """Sample, score and compute the loss, without a gradient. Returns what the loss was given."""
    args = double.args
    model = double.model
    if training:
        rows = args.per_device_train_batch_size * getattr(args, "steps_per_generation", 1)
    else:
        rows = args.per_device_eval_batch_size
    prompt: Any = _PROMPT
    tool_call: AbstractContextManager[None] = nullcontext()
    if getattr(double, "tools", None):
        prompt = [{"role": "user", "content": _PROMPT}]
        tool_call = _one_tool_call()
    batch = [{"prompt": copied(prompt)} for _ in range(rows)]

    gpus = [args.device] if args.device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.no_grad(),
        _in_mode(model, training=training),
        tool_call,
    ):
        inputs = double._prepare_inputs(batch)
        double.compute_loss(model, inputs)
    return inputs


def _reward(prompts: list[Any], **_: object) -> list[float]:
    return [float(index % 2) for index in range(len(prompts))]


def _one_tool_call() -> AbstractContextManager[None]:
    """Make the first completion call a tool that does not exist.

    TRL then takes a second turn, and runs no real tool.
    """
    calls = [_NO_SUCH_TOOL]

    def parse_response(*_: object, **__: object) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""}
        if calls:
            message["tool_calls"] = [calls.pop()]
        return message

    return replaced(modules.grpo(), parse_response=parse_response)


@contextmanager
def _in_mode(model: torch.nn.Module, *, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
