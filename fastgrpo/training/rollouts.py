"""`Rollouts`, which gives training its batches: it samples ahead as far as allowed, and replaces flat groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.groups import GroupRunner, PendingGroup
from fastgrpo.episodes.scored import Logged, ScoredGroup
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.lookahead import Lookahead
from fastgrpo.training.metrics import group_metrics, mean_rewards, nanmeans
from fastgrpo.training.prompt_queue import Draw, PromptQueue
from fastgrpo.training.ranks import Ranks
from fastgrpo.training.schedule import Schedule


@dataclass(eq=False)
class Slot:
    """The place of one group in a coming batch. If a prompt's group is flat, another prompt may be tried for it."""

    draws: list[Draw] = field(default_factory=list)
    groups: list[ScoredGroup] = field(
        default_factory=list
    )  # one for each draw that has been scored
    pending: PendingGroup | None = None
    is_full: bool = False
    started: int = 0  # the number of the batch during which the last draw was started
    due: int = 0  # the number of the last batch that may take it


class GenerationBatch(NamedTuple):
    groups: list[ScoredGroup]  # to learn from
    tried: list[ScoredGroup]  # all that were sampled for them, flat ones included
    metrics: dict[str, float]
    logged: list[Logged]
    reward_seconds: float


class Rollouts:
    """For one call of `train`. Each rank fills its share of a batch, and then every rank gets all the groups."""

    def __init__(
        self,
        runner: GroupRunner,
        queue: PromptQueue,
        args: GRPOConfig,
        schedule: Schedule,
        ranks: Ranks,
    ) -> None:
        self._runner, self._queue, self._args, self._schedule, self._ranks = (
            runner,
            queue,
            args,
            schedule,
            ranks,
        )
        self._lookahead = Lookahead(schedule.batches_ahead)
        self._size = schedule.prompts_per_batch // ranks.count  # this rank's groups in a batch
        self._probe_size = min(args.probe_generations or schedule.group_size, schedule.group_size)
        self._slots: list[Slot] = []
        self._in_use: set[int] = set()  # the positions in the queue of all ranks' draws
        self._latest: list[Slot] = []  # all ranks' slots of the batch that is being trained on
        self._number, self._age = 0, 0.0

    def next_batch(self, params: SamplingParams, state: TrainerState) -> GenerationBatch:
        runner, lookahead, seconds = self._runner, self._lookahead, self._runner.reward_seconds
        later = max(
            math.ceil((state.max_steps - state.global_step) / self._schedule.steps_per_batch) - 1, 0
        )
        ahead = min(lookahead.allowed, later)
        most = (
            (min(lookahead.ceiling, later) + 1) * (self._args.flat_group_retries + 1) * self._size
        )
        draws = iter(
            self._ranks.share(self._queue.upcoming(most * self._ranks.count, self._in_use))
        )

        runner.engine.weights_changed()
        while not (batch := self._ready(min(lookahead.reserve, ahead))):
            self._start(draws, ahead, params)
            if self._should_score():
                runner.score(state)
            elif runner.sampling:
                runner.sample(state)
            else:
                before = runner.reward_seconds
                runner.wait()
                lookahead.waited(runner.reward_seconds - before)
            self._collect(params)
        runner.engine.pause()

        self._slots = [slot for slot in self._slots if slot not in batch]
        in_use = [draw.position for slot in self._slots for draw in slot.draws]
        own = batch, in_use, runner.pop_logged(), runner.reward_seconds - seconds
        batches, used, logged, waits = zip(*self._ranks.gather(own), strict=True)
        self._latest, self._in_use = self._ranks.joined(batches), set(chain(*used))
        self._age = fmean(self._number - slot.started for slot in self._latest)
        metrics = self._metrics(ahead)
        self._number += 1
        groups = [slot.groups[-1].resized(params.n) for slot in self._latest]
        tried = [group for slot in self._latest for group in slot.groups]
        return GenerationBatch(groups, tried, metrics, list(chain(*logged)), max(waits))

    def finish_step(self, drift: float | None) -> None:
        """Call it once a step can no longer fail. Only then do its prompts leave the queue."""
        for slot in self._latest:
            for draw, group in zip(slot.draws, slot.groups, strict=True):
                self._queue.finish(draw, mean_rewards(group) if self._is_flat(group) else None)
        self._latest = []
        if drift is not None:
            self._lookahead.measured(self._age, drift)

    def _ready(self, reserve: int) -> list[Slot]:
        """The oldest full slots, if they make a batch and all the others can still be trained on in time.

        So training waits for a long completion when its time is up, and never drops it.
        """
        by_due = sorted(self._started, key=lambda slot: slot.due)
        batch = [slot for slot in by_due if slot.is_full][: self._size]
        others = [slot for slot in by_due if slot not in batch]
        in_time = all(
            slot.due > self._number + place // self._size for place, slot in enumerate(others)
        )
        has_reserve = (
            len(others) - len(self._runner.sampling) >= reserve * self._size or not reserve
        )
        return batch if len(batch) == self._size and in_time and has_reserve else []

    @property
    def _started(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.pending or slot.is_full]

    def _start(self, draws: Iterator[Draw], ahead: int, params: SamplingParams) -> None:
        """Start as many groups as the next batch and the `ahead` after it can take."""
        started, wanted = self._started, (ahead + 1) * self._size
        self._slots += [Slot() for _ in range(wanted - len(self._slots))]
        empty = [slot for slot in self._slots if slot not in started][
            : max(wanted - len(started), 0)
        ]
        for slot in empty:
            slot.draws.append(next(draws))
            slot.started, slot.due = self._number, self._number + ahead
        self._sample(empty, replace(params, n=self._probe_size))

    def _sample(self, slots: Sequence[Slot], params: SamplingParams) -> None:
        groups = self._runner.start([slot.draws[-1].prompt for slot in slots], params)
        for slot, group in zip(slots, groups, strict=True):
            slot.pending = group

    def _should_score(self) -> bool:
        """A plain reward function gets all the groups under way or, when sampling ahead, enough to fill the batch."""
        if not (count := len(self._runner.scorable)):
            return False
        could_fill = count + sum(slot.is_full for slot in self._slots) >= self._size
        return not self._runner.sampling or (self._runner.samples_ahead and could_fill)

    def _collect(self, params: SamplingParams) -> None:
        """Take in the groups whose rewards have arrived, and decide what each slot needs next."""
        pending = {slot: slot.pending for slot in self._slots if slot.pending}
        scored = {slot: group for slot, group in pending.items() if self._runner.is_scored(group)}
        if len(scored) < len(pending) and not self._runner.samples_ahead:
            return  # The order in which rewards arrive must not change the run.
        to_complete = []
        for slot, ended in scored.items():
            group, slot.pending = self._runner.result(ended), None
            if len(slot.groups) == len(
                slot.draws
            ):  # These are the completions that follow a probe.
                group = slot.groups.pop().joined(group)
            slot.groups.append(group)
            if self._is_flat(group):
                slot.is_full = len(slot.draws) > self._args.flat_group_retries
            elif len(group.trajectories) < params.n:
                to_complete.append(slot)
            else:
                slot.is_full = True
        if to_complete:
            self._sample(to_complete, replace(params, n=params.n - self._probe_size))

    def _is_flat(self, group: ScoredGroup) -> bool:
        is_summed = self._args.multi_objective_aggregation == "sum_then_normalize"
        columns = [group.rewards] if is_summed else group.rewards_by_name.values()
        return all(len(rewards[~rewards.isnan()].unique()) < 2 for rewards in columns)

    def _metrics(self, ahead: int) -> dict[str, float]:
        """Only each slot's first prompt counts, with its probe, since those were sampled whatever their rewards."""
        args, slots, steps = self._args, self._latest, self._schedule.steps_per_batch
        firsts = [slot.groups[0].resized(self._probe_size) for slot in slots]
        metrics = group_metrics(firsts)
        if args.skip_flat_prompts:
            metrics |= nanmeans(
                [s.draws[0].estimate(mean_rewards(g)) for s, g in zip(slots, firsts, strict=True)]
            )
        if args.flat_group_retries:
            metrics["groups/replaced"] = sum(len(slot.draws) - 1 for slot in slots)
        if args.flat_group_retries or args.probe_generations:
            metrics["groups/flat_in_batch"] = fmean(
                self._is_flat(slot.groups[-1]) for slot in slots
            )
        if args.max_staleness:
            oldest = max(self._number - slot.started for slot in slots)
            ages = {"staleness": self._age, "staleness/max": oldest, "staleness/allowed": ahead}
            metrics |= {name: batches * steps for name, batches in ages.items()}
        return metrics
