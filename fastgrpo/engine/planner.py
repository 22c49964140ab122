"""Chooses how to decode the running rows: a few tokens for each, or one with equal rows merged.

Either way each token is drawn with its row's random number for that position, so the choice
changes only the speed.
"""

from collections import defaultdict
from collections.abc import Sequence

from fastgrpo.engine.costs import Costs
from fastgrpo.engine.decoder import Lane
from fastgrpo.engine.scheduler import RunningRow


class Planner:
    def __init__(self, costs: Costs, *, has_states: bool = False) -> None:
        self._costs = costs
        self._has_states = has_states

    def plan(self, running: Sequence[RunningRow], most_tokens: int) -> tuple[list[Lane], int]:
        """The lanes that give the most tokens for their cost, and how many tokens to decode."""
        rows = [each.row for each in running]
        sync_cost = self._costs.sync(len(rows))
        count = 1
        if sync_cost:
            # Passes after a row's end are wasted. Syncing less often as the rows grow wastes at
            # most a fifth of them, however short the answers are.
            longest = max(len(row.token_ids) for row in rows)
            fewest_remaining = min(row.remaining for row in rows)
            count = min(max(1, longest // 4), most_tokens, fewest_remaining)
        separate = [[each] for each in running]
        if self._has_states:  # Each row must advance its own recurrent states.
            return separate, count

        merged = _by_state(running)
        context = sum(row.length for row in rows) // len(rows)
        separate_cost = self._costs.step(len(separate), context) + sync_cost / count
        # Merged rows may differ after any token, so the host has to sync after each.
        merged_cost = self._costs.step(len(merged), context) + sync_cost
        if merged_cost < separate_cost:
            return merged, 1
        return separate, count


def _by_state(running: Sequence[RunningRow]) -> list[Lane]:
    lanes = defaultdict(list)
    for each in running:
        lanes[each.state].append(each)
    return list(lanes.values())
