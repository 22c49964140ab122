"""Shows a run as it goes: one line in a terminal, or a live plot in a notebook."""

import math
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState

from fastgrpo.runs import markup
from fastgrpo.runs.records import StepSummary, points

_SECONDS_BETWEEN_DRAWINGS = 1.0


def _status(summary: StepSummary) -> str:
    return f"reward {summary.reward:.3g}, length {summary.length:.0f}, {summary.tokens_per_second:,.0f} tokens/s"


class ProgressBar(TrainerCallback):
    """One line with the reward. It replaces transformers' bar, which prints every metric at every log."""

    latest: StepSummary | None = None  # set by the trainer
    _bar: tqdm | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if state.is_world_process_zero:
            layout = "{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
            self._bar = tqdm(
                total=state.max_steps,
                initial=state.global_step,
                bar_format=layout,
                dynamic_ncols=True,
            )

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if self._bar is not None:
            if summary := self.latest:
                self._bar.set_postfix_str(_status(summary), refresh=False)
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
    """One output of the cell, drawn again as steps finish. It needs no widget, so it works in any front end."""

    latest: StepSummary | None = None  # set by the trainer
    _output: Any = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        from IPython.display import display

        self._state, self._first_step = state, state.global_step
        self._started = self._drawn = time.monotonic()
        self._rewards = points(state.log_history, "reward")
        self._output = display(self._drawing(), raw=True, display_id=True)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: Any) -> None:
        if (summary := self.latest) and math.isfinite(summary.reward):
            self._rewards.append((state.global_step, summary.reward))
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWINGS:
            self._drawn = time.monotonic()
            self._output.update(self._drawing(), raw=True)

    def close(self) -> None:
        if self._output is not None:
            self._output.update(self._drawing(), raw=True)
            self._output = None

    def _drawing(self) -> dict[str, str]:
        state, summary = self._state, self.latest
        status = f"Step {state.global_step} of {state.max_steps}"
        if summary and (done := state.global_step - self._first_step):
            left = (time.monotonic() - self._started) / done * (state.max_steps - state.global_step)
            status += f", {tqdm.format_interval(left)} left: {_status(summary)}"
        series = {"training": self._rewards, "held out": points(state.log_history, "eval_reward")}
        parts = [
            markup.chart("Reward", series, width=720),
            markup.example(summary.example) if summary else "",
        ]
        body = f'<div class="fastgrpo" style="max-width:56em"><p>{status}</p>{"".join(parts)}</div>'
        return {"text/html": f"<style>{markup.STYLE}</style>{body}", "text/plain": status}
