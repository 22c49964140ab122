"""Scores the held-out prompts at each stage of `fastgrpo train`, and prints the results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from fastgrpo.evaluation import intervals
from fastgrpo.runs.checkpoints import first_step
from fastgrpo.training.trainer import GRPOTrainer


@dataclass
class HeldOutScores:
    trainer: GRPOTrainer
    say: Callable[[str], None]
    is_accuracy: bool
    is_wanted: bool
    _stages: dict[str, Tensor] = field(default_factory=dict)  # each prompt's reward
    _resumed_at: int = 0

    def measure(self, stage: str) -> None:
        """`stage` is before, warm or after."""
        if not self.is_wanted:
            return
        metrics = self.trainer.evaluate()
        if self.trainer.has_rewards:
            self._note(stage, self.trainer.held_out_rewards)
        else:
            kl = metrics["eval_teacher_kl"]
            self.say(f"Held-out KL to the teacher {self._name(stage)}: {kl:.3g} nats a token")

    def recall(self, checkpoint: Path) -> None:
        """For a run that resumes, in place of measuring the stages that are behind it."""
        if self.is_wanted and self.trainer.has_rewards:
            self._resumed_at = first_step(checkpoint)
            for stage, rewards in self.trainer.evaluate_stages(checkpoint).items():
                self._note(stage, rewards)

    def conclude(self, comparison: str | None) -> None:
        if not self._stages:
            return
        if len(set(map(len, self._stages.values()))) > 1:
            self.say("No change is given, since some held-out prompts have been trained on.")
            return
        self.say(
            f"Change: {self._change('before', 'after')}. The brackets hold 95% intervals, so "
            "believe a change whose interval leaves out 0."
        )
        if "warm" in self._stages:
            self.say(f"  by the warm start: {self._change('before', 'warm')}")
            self.say(f"  by GRPO: {self._change('warm', 'after')}")
        if "resumed" in self._stages:
            self.say(f"  since step {self._resumed_at:,}: {self._change('resumed', 'after')}")
        if comparison:
            self.say(comparison)

    def _note(self, stage: str, rewards: Tensor) -> None:
        self._stages[stage] = rewards
        if self.is_accuracy:
            name = "accuracy"
            estimate = intervals.share(rewards)
        else:
            name = "reward"
            estimate = intervals.mean(rewards)
        score = estimate.shown(share=self.is_accuracy, signed=False)
        self.say(f"Held-out {name} {self._name(stage)}: {score} on {len(rewards):,} prompts")

    def _name(self, stage: str) -> str:
        names = {"warm": "after the warm start", "resumed": f"at step {self._resumed_at:,}"}
        return names.get(stage, stage)

    def _change(self, first: str, second: str) -> str:
        change = intervals.mean(self._stages[second] - self._stages[first])
        return change.shown(share=self.is_accuracy, signed=True)
