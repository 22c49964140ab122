"""Runs episodes on an engine until each has become a trajectory. None waits for another."""

import itertools
import os
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastgrpo.engine.base import Engine
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import Dialogue, Request
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.types import Episode, Prompt, Trajectory

# A group's trajectories, with None in place of each episode that is still under way.
Unfinished = list[Trajectory | None]

# Seconds that the engine waits for calls that have just begun, so that the episodes with quick ones
# join the same forward pass.
_GRACE = 0.02
_SKIPPED_WAITS = 8  # after one that was in vain, since the tools are then slow
_LONGEST_WAIT = 0.05  # seconds, after which the caller may have something else to do


@dataclass
class _Running:
    episode: Episode
    dialogue: Dialogue
    group: Unfinished
    member: int


class Episodes:
    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._task = task
        self._request_ids = itertools.count()
        self._folder = Path.cwd()
        self._queued: deque[_Running] = deque()  # until `max_concurrent_episodes` lets them begin
        self._sampling: dict[int, _Running] = {}  # by the id of the request
        # These wait for a tool or an environment, and have no row in the engine meanwhile.
        self._calling: dict[futures.Future[Any], _Running] = {}
        self._new_calls: list[futures.Future[Any]] = []
        self._waits_to_skip = 0

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Unfinished]:
        """`params.n` episodes for each prompt. `step` fills in the returned lists."""
        groups: list[Unfinished] = [[None] * params.n for _ in prompts]
        for request in self._engine.requests([prompt.token_ids for prompt in prompts], params):
            index, member = divmod(request.id, params.n)
            dialogue = Dialogue()
            first = replace(request, id=next(self._request_ids), dialogue=dialogue)
            episode = self._task.play(prompts[index], first)
            self._queued.append(_Running(episode, dialogue, groups[index], member))
        self._begin_queued()
        return groups

    def step(self) -> None:
        """Takes in what tools and environments have returned, and runs one step of the engine."""
        self._begin_queued()
        if self._calling:
            self._collect_results()
        for completion in self._engine.step():
            self._resume(self._sampling.pop(completion.request_id), completion)

    def close(self) -> None:
        """Gives up the episodes that are still under way, which closes their environments."""
        for running in (*self._sampling.values(), *self._calling.values()):
            running.episode.close()
        if self._calling:
            os.chdir(self._folder)

    def _begin_queued(self) -> None:
        while self._queued and self._has_room():
            self._resume(self._queued.popleft())

    def _has_room(self) -> bool:
        most = self._task.settings.max_concurrent_episodes
        return most is None or len(self._sampling) + len(self._calling) < most

    def _collect_results(self) -> None:
        if not self._sampling:
            futures.wait(self._calling, _LONGEST_WAIT, futures.FIRST_COMPLETED)
        while True:
            self._wait_for_quick_calls()
            finished = [future for future in self._calling if future.done()]
            for future in finished:
                running = self._calling.pop(future)
                error = future.exception()
                if error:
                    self._resume(running, error=error)
                else:
                    self._resume(running, future.result())
            if not self._new_calls:
                break
        if not self._calling:
            # A tool may have left the folder to which `output_dir` is relative.
            os.chdir(self._folder)

    def _wait_for_quick_calls(self) -> None:
        calls = self._new_calls
        self._new_calls = []
        if not calls:
            return
        if self._waits_to_skip:
            self._waits_to_skip -= 1
        elif not futures.wait(calls, _GRACE).done:
            self._waits_to_skip = _SKIPPED_WAITS

    def _resume(
        self, running: _Running, value: object = None, error: BaseException | None = None
    ) -> None:
        """Runs the episode until it next has to wait."""
        try:
            wanted = running.episode.throw(error) if error else running.episode.send(value)
        except StopIteration as end:
            running.group[running.member] = end.value
            running.dialogue.is_open = False
            return
        if isinstance(wanted, Request):
            self._engine.submit(wanted)
            self._sampling[wanted.id] = running
        else:
            self._calling[wanted] = running
            self._new_calls.append(wanted)
