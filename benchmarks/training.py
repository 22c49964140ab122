"""Trains with fastgrpo or unpatched TRL, from the same adapter and prompts, and times each step."""

import random
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState

from fastgrpo.bench import contenders
from fastgrpo.bench.meter import now
from fastgrpo.bench.work import save_adapter
from fastgrpo.data.columns import Row
from fastgrpo.fast_model import FastModel
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.trl_bridge.patching import unpatch


class Clock(TrainerCallback):
    """Keeps each step's log, with the seconds of training until that step ended."""

    def __init__(self) -> None:
        self.curve: list[dict[str, Any]] = []  # one entry for each step
        self._started = 0.0

    def start(self) -> None:
        self._started = now()

    def on_step_end(self, args: object, state: TrainerState, *_: Any, **__: Any) -> None:
        self.curve.append({"step": state.global_step, "seconds": now() - self._started})

    def on_log(
        self,
        args: object,
        state: object,
        control: TrainerControl,
        *,
        logs: Any,
        model: nn.Module,
        **_: Any,
    ) -> None:
        if "loss" not in logs:  # The last log has only the run's totals.
            return
        self.curve[-1] = logs | self.curve[-1]
        stopped = now()
        control.should_training_stop |= self.should_stop(model)
        self._started += now() - stopped

    def should_stop(self, model: nn.Module) -> bool:
        """Called after each step. The time that it takes is not counted."""
        return False


@contextmanager
def new_adapter(model: str, seed: int = 0) -> Iterator[str]:
    """Saves an untrained adapter inside a temporary folder, which a run may also write to."""
    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        yield save_adapter(Path(folder) / "adapter", model, seed, b_std=0.0)


def train(
    contender: str,
    model: str,
    adapter: str,
    *,
    rows: Sequence[Row],
    reward: Callable[..., Any] | None,
    step_size: int,
    settings: Mapping[str, Any],
    clock: Clock,
    **arguments: Any,
) -> None:
    """`settings` are fields of the contender's `GRPOConfig`, and `arguments` go to its trainer.

    A step has `step_size` completions, unless the settings say otherwise.
    """
    micro_batch = settings.get("per_device_train_batch_size", step_size)
    accumulation = max(1, step_size // micro_batch) if contender == "trl" else 1
    config: dict[str, Any] = {
        **contenders.shared_config(str(Path(adapter).with_name("output"))),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "lr_scheduler_type": "constant",  # so that the limit on steps does not change the result
        **settings,
        "logging_steps": 1,
    }
    # The two libraries would shuffle differently, so the rows are shuffled here.
    rows = random.Random(config["seed"]).sample(list(rows), len(rows))

    if contender == "fastgrpo":
        args = GRPOConfig(**config)
        adapted, _ = FastModel.from_pretrained(adapter, load_in_4bit=False)
        trainer = GRPOTrainer(adapted, reward, args, rows, **arguments)
    elif contender == "trl":
        unpatch()  # Loading a `FastModel` has patched TRL.
        config = {"gradient_checkpointing": False} | config
        plain = contenders.plain_model(model, adapter)
        trainer = contenders.trl_trainer(
            model, plain, config, rows, reward_funcs=reward, **arguments
        )
    else:
        raise ValueError(f"contender={contender!r} is not known. Pass 'fastgrpo' or 'trl'.")
    trainer.add_callback(clock)
    clock.start()  # fastgrpo runs some self-checks before the first callback.
    trainer.train()
