"""The progress bar of `fastgrpo train`."""

from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerState

_SHOWN = {"reward": "reward", "completions/mean_length": "length", "kl": "kl"}


class ProgressBar(TrainerCallback):
    """One line with the latest reward, where transformers' own bar prints every metric at every log."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if state.is_world_process_zero:
            self._bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, float], **_: Any) -> None:
        if self._bar is None:
            return
        if "eval_reward" in logs:
            self._bar.write(f"Step {state.global_step}: held-out reward {logs['eval_reward']:.3f}")
        elif shown := {label: logs[name] for name, label in _SHOWN.items() if name in logs}:
            self._bar.set_postfix(shown)

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
