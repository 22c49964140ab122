"""`CollapseWatch` keeps the last good weights, and tests the present ones against them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.policy.policy import Policy
from fastgrpo.training import everyday
from fastgrpo.training.gradients import largest_magnitude
from fastgrpo.training.snapshot import Snapshot, trained_weights
from fastgrpo.training.vitals import Vitals
from fastgrpo.util.ranks import Ranks

# The mean reward of each of the prompts in a range, from the weights that the model has now.
Trial = Callable[[range], Sequence[float]]

_INTERVAL = 4  # steps between two copies of the weights, and two looks at the everyday text
_PATIENCE = 6  # steps that a doubt may last before it is put to the test
_EVERYDAY_RISE = 1.0  # nats a token, since the last good weights
_PROMPTS_IN_A_ROUND = 16
_ROUNDS = 3
_PROVEN = 3.0  # standard errors
_WORTH_ANOTHER_ROUND = 1.0
_RUINOUS_GROWTH = 2.0  # of the largest trained weight


class Collapse(NamedTuple):
    evidence: str  # a sentence
    is_finite: bool = True  # If not, the model cannot even sample.


@dataclass
class _Good:
    snapshot: Snapshot
    step: int
    everyday_loss: float
    largest_weight: float


class CollapseWatch:
    """Every rank has the same one. Call it inside `ranks.together()`."""

    def __init__(self, policy: Policy, ranks: Ranks, trial: Trial) -> None:
        self._policy = policy
        self._ranks = ranks
        self._trial = trial
        self._text = everyday.written_answers(policy)
        self.start_again()

    def start_again(self) -> None:
        self._measured: tuple[int, float] | None = None  # a step, and its everyday loss
        self.vitals = Vitals()
        self.good: _Good | None = None
        self.sound_step = 0  # the latest whose weights gave a batch that raised no doubt
        self.doubted_since: int | None = None  # No weights count as good until the doubt has gone.

    def sampled(self, groups: Sequence[ScoredGroup], step: int) -> bool:
        """The weights of `step` gave these groups. Returns whether they are now the last good."""
        self.vitals.add(groups)
        if self.good is None:
            self._keep(step)
            return True
        self._update_the_doubt(step)
        if self.doubted_since is not None:
            return False
        is_due = step >= self.good.step + _INTERVAL
        if is_due and self._worse_on_everyday_text(self.everyday_loss(step)):
            return False
        self.sound_step = step
        if is_due:
            self._keep(step)
        return is_due

    def _update_the_doubt(self, step: int) -> None:
        """A lucky batch does not end it. The reward of the whole window must be back."""
        if self.vitals.is_in_doubt:
            if self.doubted_since is None:
                self.doubted_since = step
        elif self.vitals.is_near_its_peak:
            self.doubted_since = None

    def examine(self, step: int, *, is_stored: bool, is_last: bool) -> Collapse | None:
        """Call it after an update. Weights that are about to be stored get a closer look."""
        if self.good is None:
            return None
        is_suspicious = self.vitals.is_suspicious or self._must_settle_a_doubt(step, is_last)
        is_due = step % _INTERVAL == 0
        if is_due or is_stored or is_suspicious or self.has_huge_weights():
            collapse = self._worse_on_everyday_text(self.everyday_loss(step))
            if collapse:
                return collapse
        return self._lower_reward(step) if is_suspicious else None

    def _must_settle_a_doubt(self, step: int, is_last: bool) -> bool:
        """A moderate fall never stands out from the luck of a few prompts. But it lasts."""
        if self.doubted_since is None or self.vitals.is_near_its_peak:
            return False
        return is_last or step - self.doubted_since >= _PATIENCE

    def examine_alone(self) -> Collapse | None:
        """What one rank can find out without the others, and without sampling."""
        return self._worse_on_everyday_text(self._own_everyday_loss()) if self.good else None

    def go_back(self) -> int:
        """Gives the model its last good weights, and returns their step."""
        assert self.good
        self.good.snapshot.restore()
        self.vitals.go_back()
        self.doubted_since = None
        self._measured = None
        return self.good.step

    def everyday_loss(self, step: int) -> float:
        if self._measured is None or self._measured[0] != step:
            self._measured = (step, self._ranks.gather(self._own_everyday_loss())[0])
        return self._measured[1]

    def measured_at(self, step: int) -> dict[str, float]:
        if self._measured is None or self._measured[0] != step:
            return {}
        return {"everyday_loss": self._measured[1]}

    def has_huge_weights(self) -> bool:
        assert self.good
        return not self._largest_weight() <= _RUINOUS_GROWTH * self.good.largest_weight

    def _own_everyday_loss(self) -> float:
        return everyday.losses(self._policy, self._text).mean().item()

    def _largest_weight(self) -> float:
        return largest_magnitude([each.detach() for each in trained_weights(self._policy.model)])

    def _keep(self, step: int) -> None:
        self.good = None  # Two copies of a whole model might not fit.
        snapshot = Snapshot(self._policy.model)
        self.good = _Good(snapshot, step, self.everyday_loss(step), self._largest_weight())
        self.vitals.note_good_weights()
        self.sound_step = step

    def _worse_on_everyday_text(self, loss: float) -> Collapse | None:
        assert self.good
        before = self.good.everyday_loss
        if math.isfinite(before) and not math.isfinite(loss):
            return Collapse("The model's logits were no longer finite.", is_finite=False)
        if loss > before + _EVERYDAY_RISE:
            return Collapse(f"The loss on everyday text rose from {before:.2f} to {loss:.2f}.")
        return None

    def _lower_reward(self, step: int) -> Collapse | None:
        """Both sets of weights answer the same new prompts, until the result is clear."""
        assert self.good
        pairs: list[tuple[float, float]] = []
        fall = error = 0.0
        for start in range(0, _ROUNDS * _PROMPTS_IN_A_ROUND, _PROMPTS_IN_A_ROUND):
            prompts = range(start, start + _PROMPTS_IN_A_ROUND)
            now = self._trial(prompts)
            with self.good.snapshot.applied():
                before = self._trial(prompts)
            pairs += [pair for pair in zip(before, now, strict=True) if math.isfinite(sum(pair))]
            if len(pairs) < 2:
                break
            falls = [first - second for first, second in pairs]
            fall = fmean(falls)
            error = stdev(falls) / math.sqrt(len(falls))
            if fall > max(_PROVEN * error, self.vitals.smallest_fall):
                first, second = map(fmean, zip(*pairs, strict=True))
                return Collapse(
                    f"On the same {len(pairs)} prompts, the reward fell from {first:.3g} to "
                    f"{second:.3g}."
                )
            if fall <= _WORTH_ANOTHER_ROUND * error:
                break
        self.vitals.accept_the_present()
        self.doubted_since = None
        if fall <= 0:
            self._keep(step)
        return None

    def state_dict(self) -> dict[str, Any]:
        vitals = asdict(self.vitals)
        for name in ("recent", "peak", "when_good"):
            vitals[name] = [list(signs) for signs in vitals[name]]
        good = None
        if self.good:
            good = {**vars(self.good), "snapshot": self.good.snapshot.weights}
        return {
            "vitals": vitals,
            "good": good,
            "sound_step": self.sound_step,
            "doubted_since": self.doubted_since,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.vitals = Vitals(**state["vitals"])
        self.sound_step = state["sound_step"]
        self.doubted_since = state["doubted_since"]
        if state["good"]:
            snapshot = Snapshot(self._policy.model, state["good"]["snapshot"])
            self.good = _Good(**{**state["good"], "snapshot": snapshot})
