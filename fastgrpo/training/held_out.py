"""What the trainer logs of an evaluation: the held-out scores, and the metrics of a step."""

from collections.abc import Callable, Sequence

from fastgrpo.episodes.measures import PromptScores
from fastgrpo.episodes.prompt_scoring import Scored
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.training.batch import Batch
from fastgrpo.training.learner import Learner, total_loss
from fastgrpo.training.losses import PolicyLoss
from fastgrpo.training.metrics import Metrics, group_metrics, loss_metrics
from fastgrpo.training.preparing import as_step, with_fixed_logprobs


class HeldOutMetrics:
    def __init__(
        self,
        make_batch: Callable[[Sequence[ScoredGroup]], Batch],
        learner: Learner,
        loss: PolicyLoss,
    ) -> None:
        self.scores = PromptScores()
        self._metrics = Metrics()
        self._make_batch = make_batch
        self._learner = learner
        self._loss = loss

    def add(self, scored: Scored) -> None:
        """Takes one batch of groups through the model, as a step without a gradient."""
        batch = self._make_batch(scored.groups)
        batch = with_fixed_logprobs(batch, self._learner, self._loss)
        step = as_step(batch, self._learner, self._loss)
        stats = self._learner.measure(step, self._loss)

        self.scores.add(scored.groups)
        self._metrics.add(group_metrics(scored.groups), step.episodes)
        self._metrics.add_each(scored.logged)
        self._metrics.add(loss_metrics(stats, step, self._loss), step.episodes)
        self._metrics.add({"loss": total_loss(stats)}, step.episodes)

    def named(self, prefix: str) -> dict[str, float]:
        """Call it once, after the last batch."""
        values = self._metrics.pop() | self.scores.means()
        return {f"{prefix}_{name}": value for name, value in values.items()}
