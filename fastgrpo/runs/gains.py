"""`Gains`: what a run did to the held-out reward, and which part of the run did it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastgrpo.runs.history import History, Score


@dataclass(frozen=True)
class Gains:
    """Mean rewards on the same prompts, by the same rewards. None is one that was not measured."""

    before: float | None  # any training
    warm: float | None  # after the warm start
    resumed: float | None  # at the step that the run resumed from
    after: float | None
    resumed_at: int = 0
    had_warm_start: bool = False

    @classmethod
    def of(cls, history: History, step: int | None = None, resumed_at: int = 0) -> "Gains":
        """For the weights of `step`, by default those that the run ended with."""
        if step is None:
            step = history.final_step
        scores = history.scores("eval_reward")
        at_first = [score for score in scores if score.step == 0]
        return cls(
            before=_latest([score for score in at_first if not score.warm_start]),
            warm=_latest([score for score in at_first if score.warm_start]),
            resumed=_latest([score for score in scores if score.step == resumed_at > 0]),
            after=_latest([score for score in scores if score.step == step > 0]),
            resumed_at=resumed_at,
            had_warm_start=bool(history.had_warm_start),
        )

    def metrics(self) -> dict[str, float]:
        """For the loggers."""
        changes = {}
        if self.after is not None and self.before is not None:
            changes["eval_gain"] = self.after - self.before
        if self.after is not None and self.warm is not None:
            changes["eval_gain_by_grpo"] = self.after - self.warm
        return changes

    def headline(self) -> str | None:
        if self.after is None:
            return None
        if self.before is not None:
            return f"The held-out reward went from {self.before:.3f} to {self.after:.3f}."
        if self.warm is not None:
            return (
                f"The held-out reward went from {self.warm:.3f} after the warm start to "
                f"{self.after:.3f}."
            )
        return None

    def details(self) -> list[str]:
        """Sentences that say which part of the run gave what."""
        sentences: list[str] = []
        if self.after is None:
            return sentences
        if self.before is not None and self.warm is not None:
            sentences.append(
                f"The warm start took it to {self.warm:.3f} ({self.warm - self.before:+.3f}), and "
                f"GRPO from there to {self.after:.3f} ({self.after - self.warm:+.3f})."
            )
        elif self.before is not None and self.had_warm_start:
            sentences.append("That is the work of the warm start and of GRPO together.")
        if self.resumed is not None:
            sentences.append(
                f"Since the run resumed at step {self.resumed_at:,}, it went from "
                f"{self.resumed:.3f} to {self.after:.3f} ({self.after - self.resumed:+.3f})."
            )
        return sentences


def _latest(scores: Sequence[Score]) -> float | None:
    return scores[-1].value if scores else None
