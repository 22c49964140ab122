"""Saves a checkpoint when the last one is old, however few steps have passed."""

from time import monotonic
from typing import Any

from transformers import TrainerCallback, TrainerControl

from fastgrpo.util.ranks import Ranks


class SavingByTheClock(TrainerCallback):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._saved = monotonic()

    def on_save(self, *_: Any, **__: Any) -> None:
        self._saved = monotonic()

    on_train_begin = on_save

    def on_step_end(self, args: Any, state: object, control: TrainerControl, **_: Any) -> None:
        if args.save_strategy == "no" or args.save_minutes is None:
            return
        is_due = monotonic() - self._saved >= 60 * args.save_minutes
        with self._ranks.together():  # The ranks' clocks differ.
            control.should_save |= self._ranks.gather(is_due)[0]
