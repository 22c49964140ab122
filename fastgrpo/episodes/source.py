"""`Source` takes prompts through the engine and the reward functions, and gives scored groups."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.reward_calls import RewardCall, Rewards
from fastgrpo.episodes.running import Episodes, Unfinished
from fastgrpo.episodes.scored import Logged, ScoredGroup, total_rewards
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Prompt, Trajectory
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from fastgrpo.util.waiting import progress_bar

# Gives a trajectory for each prompt, in place of the engine.
RolloutFunction = Callable[[Policy, Sequence[Prompt], SamplingParams], list[Trajectory]]


@dataclass(eq=False)
class PendingGroup:
    episodes: Unfinished
    # For each reward function that has been called, the call and this group's part of its batch.
    calls: dict[str, tuple[RewardCall, slice]] = field(default_factory=dict)

    @property
    def is_sampled(self) -> bool:
        return all(self.episodes)

    @property
    def trajectories(self) -> list[Trajectory]:
        """Those that have ended."""
        return [episode for episode in self.episodes if episode]


Groups = dict[PendingGroup, None]  # a set that keeps its order


@dataclass(eq=False)
class Source(AbstractContextManager["Source"]):
    """The groups under way on one rank. The caller decides when to sample, to score and to wait."""

    policy: Policy
    rewards: Rewards
    task: Task
    rollout_func: RolloutFunction | None = None
    samples_ahead: bool = False  # If so, async reward functions get each group as soon as it ends.

    def __post_init__(self) -> None:
        self.engine = AutoEngine(self.policy)
        self.sampling: Groups = {}
        # The groups, sampled or not, that some reward function has yet to get.
        self.unscored: Groups = {}
        self.reward_seconds = 0.0  # in which this thread ran reward functions, or waited for them
        self.has_returned = threading.Event()  # set by each call of a reward function as it ends
        self._episodes = Episodes(self.engine, self.task)
        self._logged: deque[Logged] = deque()  # Reward functions add to it from other threads.
        timeout = self.task.settings.reward_timeout
        self._call = partial(RewardCall, self.rewards, log=self._logged.append, timeout=timeout)
        self._running: set[futures.Future[Any]] = set()

    def __exit__(self, *_: object) -> None:
        for future in self._running:
            future.cancel()
        self._episodes.close()
        self.engine.release()

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[PendingGroup]:
        """A group of `params.n` episodes for each prompt."""
        if not prompts:
            return []
        params = self._ending_with_the_turn(params, prompts)
        if self.rollout_func:
            repeated = [prompt for prompt in prompts for _ in range(params.n)]
            ended: Unfinished = list(self.rollout_func(self.policy, repeated, params))
            started = [ended[first : first + params.n] for first in range(0, len(ended), params.n)]
        else:
            started = self._episodes.start(prompts, params)
        groups = [PendingGroup(episodes) for episodes in started]
        self.sampling |= dict.fromkeys(groups)
        self.unscored |= dict.fromkeys(groups)
        return groups

    def sample(self, state: TrainerState) -> None:
        """One step of the engine. A group that ends goes to the rewards in the background."""
        self._episodes.step()
        helpers = {"trainer_state": state}
        ended = [group for group in self.sampling if group.is_sampled]
        for group in ended:
            del self.sampling[group]
            for name in self.rewards.in_background(all_async=self.samples_ahead):
                call = self._call(name, group.trajectories, helpers, is_one_group=True)
                self._attach(call, [group])
            if len(group.calls) == len(self.rewards.names):
                del self.unscored[group]

    @property
    def scorable(self) -> list[PendingGroup]:
        return [group for group in self.unscored if group not in self.sampling]

    def score(self, state: TrainerState) -> None:
        """Gives all sampled groups, as one batch, to each reward function that has not had them."""
        groups = self.scorable
        if not groups:
            return
        self.engine.pause()
        self.unscored = {group: None for group in self.unscored if group in self.sampling}
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        names = [name for name in self.rewards.names if name not in groups[0].calls]
        helpers = {"trainer_state": state}
        with self._timing_rewards():
            for name in names:
                call = self._call(name, trajectories, helpers)
                # A reward model may need the KV cache's memory.
                if call.ran_out_of_memory and self.policy.memory.held_bytes:
                    del call  # Its error holds the tensors of the failed attempt.
                    self.policy.memory.make_room()
                    call = self._call(name, trajectories, helpers)
                self._attach(call, groups)

    def wait(self) -> float:
        """Waits until one of the running reward functions returns, and gives the seconds taken."""
        before = self.reward_seconds
        with self._timing_rewards():
            _, self._running = futures.wait(self._running, return_when=futures.FIRST_COMPLETED)
        return self.reward_seconds - before

    def is_scored(self, group: PendingGroup) -> bool:
        if len(group.calls) < len(self.rewards.names):
            return False
        return all(call.future.done() for call, _ in group.calls.values())

    def result(self, group: PendingGroup) -> ScoredGroup:
        """Waits for the group's rewards. It raises `RewardError` if a reward function failed."""
        by_name = {}
        notes = {}
        interactions = [trajectory.interaction for trajectory in group.trajectories]
        has_failed = torch.tensor([bool(each and each.has_failed) for each in interactions])
        for name in self.rewards.names:
            call, part = group.calls[name]
            with self._timing_rewards():
                by_name[name] = call.rewards[part]
            has_failed |= call.failures[part]
            notes[name] = call.notes[part]
            self._running.discard(call.future)
        for trajectory in group.trajectories:
            if trajectory.interaction:
                trajectory.interaction.release()
        totals = total_rewards(torch.stack(list(by_name.values()), 1), self.rewards.weights)
        totals[has_failed] = torch.nan
        merged = [_merged_notes(notes, member) for member in range(len(totals))]
        return ScoredGroup(group.trajectories, totals, by_name, merged)

    def pop_logged(self) -> list[Logged]:
        """What the reward functions have given to `log_metric` since the last call."""
        return [self._logged.popleft() for _ in range(len(self._logged))]

    def each_batch(
        self,
        batches: Iterable[Sequence[Prompt]],
        params: SamplingParams,
        state: TrainerState,
        title: str | None = None,
    ) -> Iterator[list[ScoredGroup]]:
        """For weights that do not change. While async rewards judge a batch, the next is sampled.

        With a `title`, a progress bar counts the completions.
        """
        batches = list(batches)
        total = sum(map(len, batches)) * params.n
        ended = 0
        being_judged = None
        with progress_bar(title or "", "completions", total=total, disable=title is None) as bar:
            for prompts in batches:
                groups = self.start(prompts, params)
                while self.sampling:
                    self.sample(state)
                    bar.update(ended + sum(len(group.trajectories) for group in groups) - bar.n)
                self.engine.pause()
                ended += len(prompts) * params.n
                bar.update(ended - bar.n)
                if being_judged is not None:
                    yield [self.result(group) for group in being_judged]
                self.score(state)
                being_judged = groups
            if being_judged is not None:
                yield [self.result(group) for group in being_judged]

    def _attach(self, call: RewardCall, groups: Sequence[PendingGroup]) -> None:
        self._running.add(call.future)
        has_returned = self.has_returned  # The future must not keep the source alive.
        call.future.add_done_callback(lambda _: has_returned.set())
        start = 0
        for group in groups:
            stop = start + len(group.episodes)
            group.calls[call.name] = (call, slice(start, stop))
            start = stop

    @contextmanager
    def _timing_rewards(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.reward_seconds += time.perf_counter() - started

    def _ending_with_the_turn(
        self, params: SamplingParams, prompts: Sequence[Prompt]
    ) -> SamplingParams:
        """An answer in a chat also ends at the token with which the chat template ends a turn."""
        if params.ignore_eos or all(isinstance(prompt.content, str) for prompt in prompts):
            return params
        token = self.task.chat.end_of_turn
        if token is None:
            return params
        return replace(params, stop_token_ids=[*(params.stop_token_ids or ()), token])


def _merged_notes(notes: Mapping[str, Sequence[Mapping[str, Any]]], member: int) -> dict[str, Any]:
    """What all reward functions noted of one completion.

    A column that several of them use gets each function's name in front.
    """
    uses = Counter(column for own in notes.values() for column in own[member])
    merged = {}
    for function, own in notes.items():
        for column, value in own[member].items():
            key = f"{function}/{column}" if uses[column] > 1 else column
            merged[key] = value
    return merged
