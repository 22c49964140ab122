"""Shows a run as it goes: one line in a terminal, or a live plot in a notebook."""

import math
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState

from fastgrpo.runs import markup
from fastgrpo.runs.recorder import Recorder
from fastgrpo.runs.records import StepSummary

_SECONDS_BETWEEN_DRAWINGS = 1.0


def _status(summary: StepSummary) -> str:
    speed = f"{summary.tokens_per_second:,.0f} tokens/s"
    status = f"length {summary.length:.0f}, {speed}"
    if math.isnan(summary.reward):  # as under a teacher alone
        return status
    return f"reward {summary.reward:.3g}, {status}"


class ProgressBar(TrainerCallback):
    """One line with the reward, in place of transformers' bar, which prints every metric."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._bar: tqdm | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if state.is_world_process_zero:
            self._bar = tqdm(
                total=state.max_steps,
                initial=state.global_step,
                bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
                dynamic_ncols=True,
            )

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if self._bar is None:
            return
        if self._recorder.latest:
            self._bar.set_postfix_str(_status(self._recorder.latest), refresh=False)
        self._bar.update(state.global_step - self._bar.n)

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: dict[str, float], **_: Any
    ) -> None:
        if self._bar is not None and "eval_reward" in logs:
            self._bar.write(f"Step {state.global_step}: held-out reward {logs['eval_reward']:.3f}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class LivePlot(TrainerCallback):
    """One output of the cell, drawn again as steps finish. It needs no widget."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._output: Any = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        from IPython.display import display

        self._state = state
        self._first_step = state.global_step
        self._started = self._drawn = time.monotonic()
        self._rewards = self._recorder.history.points("reward")  # and then each step's, as it ends
        self._output = display(self._drawing(), raw=True, display_id=True)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        summary = self._recorder.latest
        if summary and math.isfinite(summary.reward):
            self._rewards.append((state.global_step, summary.reward))
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWINGS:
            self._drawn = time.monotonic()
            self._output.update(self._drawing(), raw=True)

    def close(self) -> None:
        if self._output is not None:
            self._output.update(self._drawing(), raw=True)
            self._output = None

    def _drawing(self) -> dict[str, str]:
        status = self._status_line()
        held_out = self._recorder.history.points("eval_reward")
        parts = markup.chart("Reward", {"training": self._rewards, "held out": held_out}, width=720)
        if self._recorder.latest:
            parts += markup.example(self._recorder.latest.example)
        body = f'<div class="fastgrpo" style="max-width:56em"><p>{status}</p>{parts}</div>'
        return {"text/html": f"<style>{markup.STYLE}</style>{body}", "text/plain": status}

    def _status_line(self) -> str:
        state = self._state
        summary = self._recorder.latest
        line = f"Step {state.global_step} of {state.max_steps}"
        done = state.global_step - self._first_step
        if summary is None or not done:
            return line
        seconds_a_step = (time.monotonic() - self._started) / done
        left = seconds_a_step * (state.max_steps - state.global_step)
        return f"{line}, {tqdm.format_interval(left)} left: {_status(summary)}"
