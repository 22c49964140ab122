"""Chooses how to decode the running rows: a few tokens in a row, or one pass that merges twins and checks drafts.

Either way each token is drawn with its row's uniform number for that position, so the choice changes only the speed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from fastgrpo.engine.costs import Costs
from fastgrpo.engine.decoder import Lane
from fastgrpo.engine.drafts import Drafter
from fastgrpo.engine.scheduler import TOKENS_PER_STEP, RunningRow

LEAST_CHANCE = 0.1  # of a drafted token
# The share of a right guess that counts. A rollout ends with its slowest row, which gains less than the mean.
DRAFT_WORTH = 0.75


class Planner:
    def __init__(self, costs: Costs, *, has_states: bool = False) -> None:
        self._costs, self._drafter, self._has_states = costs, Drafter(), has_states

    def start_rollout(self) -> None:
        """Earlier rollouts must not count, since a resumed run never saw them."""
        self._drafter = Drafter()

    def plan(
        self, running: Sequence[RunningRow], most_rows: int, most_tokens: int = TOKENS_PER_STEP
    ) -> tuple[list[Lane], int]:
        """The lanes that give the most tokens for their cost, and how many passes to run before the host looks."""
        rows, size = [each.row for each in running], len(running)
        look, context = self._costs.look(size), sum(row.length for row in rows) // size
        # Looking less often as the rows grow wastes at most a fifth of the passes, however short the answers are.
        unseen = max(1, max(len(row.token_ids) for row in rows) // 4) if look else 1
        count = min(unseen, most_tokens, *(row.remaining for row in rows))
        if (
            self._has_states
        ):  # Each row must advance its own recurrent states, and cannot take a wrong draft back.
            return [Lane([each]) for each in running], count
        plain_rate = size / (self._costs.step(size, context) + look / count)

        by_state = defaultdict(list)
        for each in running:
            by_state[each.state].append(each)
        lanes = [Lane(twins) for twins in by_state.values()]
        self._drafter.follow(rows)
        spare = min(self._costs.most_draws, most_rows) - size
        drafts, guesses = self._drafts(lanes, spare, most_tokens) if spare > 0 else ({}, [])
        tokens = itertools.accumulate((DRAFT_WORTH * chance for chance, _ in guesses), initial=size)
        rates = [
            gain / (self._costs.step(inputs, context) + look)
            for inputs, gain in enumerate(tokens, len(lanes))
        ]
        if max(rates) <= plain_rate:
            return [Lane([each]) for each in running], count
        for index, length in Counter(
            index for _, index in guesses[: rates.index(max(rates))]
        ).items():
            lanes[index] = Lane(lanes[index].twins, tuple(drafts[index][:length]))
        return lanes, 1

    def _drafts(
        self, lanes: Sequence[Lane], spare: int, most_tokens: int
    ) -> tuple[dict[int, list[int]], list[tuple[float, int]]]:
        """A draft for each lane of one row. Then the chance and the lane of the `spare` likeliest tokens, in order."""
        self._drafter.read()
        drafts, guesses = defaultdict(list), []
        for index, ((first, *others), _) in enumerate(lanes):
            most = 0 if others else min(most_tokens, first.row.remaining) - 1
            for token, chance in itertools.islice(self._drafter.draft(first.row), most):
                if chance < LEAST_CHANCE:
                    break
                drafts[index].append(token)
                guesses.append((chance, index))
        return drafts, sorted(guesses, reverse=True)[:spare]
