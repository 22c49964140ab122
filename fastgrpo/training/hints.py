"""`Hints`: a prompt that always fails is sampled again, from the start of its worked solution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from fastgrpo.engine.types import TokenIds
from fastgrpo.episodes.demonstrations import demonstration, is_filled
from fastgrpo.episodes.overlap import as_row
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Hint, Prompt
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.util.text import quoted

_TRIES = 2  # hinted groups for one prompt
_FIRST_SHARE = 0.75
_AIM = 0.5  # the share of hinted attempts that should pass
_GAIN = 0.3  # by which a batch's miss of that aim moves the share
_PATIENCE = 16  # hinted groups in a row in which even the longest hint gave no pass


class Hints:
    """All prompts have one `share`, so what one shows carries to those that have not been seen."""

    def __init__(self, task: Task, settings: TrainingSettings, max_seq_length: int) -> None:
        self._task = task
        self._settings = settings
        self._max_seq_length = max_seq_length
        self.share = _FIRST_SHARE  # of a solution's tokens, in a prompt's first hint
        self._in_vain = 0

    def next_prompt(self, tried: Sequence[ScoredGroup]) -> Prompt | None:
        """The prompt with the hint to try next, if any. The first group that was `tried` had none."""
        plain, *hinted = tried
        passed = self.pass_rate(tried[-1])
        if len(hinted) == _TRIES or passed is None or (passed and not (hinted and passed == 1)):
            return None
        prompt = plain.trajectories[0].prompt
        solution = self._solution(prompt)
        longest = len(solution) - 1  # The model always writes the end of its turn itself.
        if longest < 1:
            return None
        length = min(max(round(self.share * len(solution)), 1), longest)
        if hinted:  # Halfway to no hint, or to the longest.
            before = hint_length(hinted[-1])
            length = before // 2 if passed else (before + longest + 1) // 2
            if length in (0, before):
                return None
        ids = solution[:length]
        return replace(prompt, hint=Hint(ids, self._task.format.decode(ids), length == longest))

    def pass_rate(self, group: ScoredGroup) -> float | None:
        """By the first reward function, as in `evaluate`. None if it judged nothing."""
        first = next(iter(group.rewards_by_name.values()))
        judged = first[~first.isnan()]
        if not len(judged):
            return None
        return (judged >= self._settings.hint_pass_reward).double().mean().item()

    def learn(self, tries: Sequence[Sequence[ScoredGroup]]) -> None:
        """Takes the hinted groups of each prompt in a batch."""
        rates = [self.pass_rate(own[0]) for own in tries if own]
        known = [rate for rate in rates if rate is not None]
        if known:
            self.share = min(max(self.share + _GAIN * (_AIM - fmean(known)), 0.0), 1.0)
        for own in filter(None, tries):
            self._watch(own[-1])

    def _watch(self, group: ScoredGroup) -> None:
        hint = group.trajectories[0].prompt.hint
        if self.pass_rate(group):
            self._in_vain = 0
        elif hint and hint.is_whole:
            self._in_vain += 1
        if self._in_vain == _PATIENCE:
            warn_once(
                "Even after a whole solution, no attempt gets hint_pass_reward="
                f"{self._settings.hint_pass_reward:g} from the first reward function. Check that "
                "the solutions earn that, or set it to what a right answer gets."
            )

    def _solution(self, prompt: Prompt) -> TokenIds:
        """As the model would write it. It is empty if the row has none that fits."""
        settings = self._settings
        column = settings.hint_column
        assert column
        text = prompt.columns.get(column)
        if not is_filled(text):
            warn_once(f"Some rows have nothing under {quoted(column)}, and get no hint.")
            return ()
        row = as_row(prompt) | {"completion": text}
        solution = demonstration(row, self._task)
        if not all(solution.mask):
            raise ValueError(f"A solution under {quoted(column)} has several turns. Give only one.")
        room = self._max_seq_length - len(prompt.token_ids)
        limits = filter(None, (room, settings.max_completion_length, settings.max_turn_length))
        if len(solution.completion_ids) > min(limits):
            warn_once(
                "Some solutions are longer than a completion may be, so their prompts get no hint. "
                "Raise max_completion_length."
            )
            return ()
        return solution.completion_ids

    def state_dict(self) -> dict[str, Any]:
        return {"share": self.share}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.share = state["share"]


def hint_length(group: ScoredGroup) -> int:
    hint = group.trajectories[0].prompt.hint
    return len(hint.token_ids) if hint else 0


def hint_metrics(trained: Sequence[ScoredGroup]) -> dict[str, float]:
    """Of the groups that a batch is made from."""
    lengths = list(map(hint_length, trained))
    metrics = {"hints/length": fmean(lengths), "hints/groups": fmean(map(bool, lengths))}
    hinted = [group.rewards.nanmean().item() for group in trained if hint_length(group)]
    if hinted:
        metrics["hints/reward"] = fmean(hinted)
    return metrics
