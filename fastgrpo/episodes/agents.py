"""Episodes that the user's own agent plays, through a server in OpenAI's protocols."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastgrpo.engine.types import Request
from fastgrpo.episodes.answering import Answered, CallTask
from fastgrpo.episodes.call_log import CallLog, Entry
from fastgrpo.episodes.task import ContractError
from fastgrpo.episodes.types import NO_PROMPT, Episode, Interaction, Prompt, Steps
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.tokens import Messages
from fastgrpo.rewards.wrappers import is_async
from fastgrpo.server import hosting
from fastgrpo.server.calls import TRAINED, ApiError, Call, Pending
from fastgrpo.server.endpoint import Endpoint
from fastgrpo.server.inbox import Inbox
from fastgrpo.server.keys import Keys, wrong_key
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.background import Worker, limit_time, run_into
from fastgrpo.util.copies import copied
from fastgrpo.util.text import quoted

Agent = Callable[[dict[str, Any], Endpoint], Any]

MOST_CALLS = 200  # in an episode, unless `max_turns` says otherwise


class NoCallError(Exception):
    pass


class DroppedCallError(Exception):
    pass


class AgentTask(CallTask):
    makes_problems = True
    patience = 0.1  # Clients share one interpreter, so their calls come one after another.

    def __init__(
        self,
        agent: Agent,
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        _check_agent(agent)
        hosting.check_installed()
        most = settings.max_concurrent_episodes or getattr(agent, "max_concurrent_episodes", None)
        settings = replace(settings, max_concurrent_episodes=most)
        super().__init__(policy, template_kwargs, settings, max_prompt_length)
        self.own_rewards = [_agents_own]
        self.definitions = {"agent": agent}
        self.agent = agent
        self.keys = Keys()
        self.base_url = ""
        self.starting = asyncio.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.base_url:  # An evaluation in the middle of a run uses that run's server.
            yield
            return
        with hosting.Server(self.keys) as server:
            self.base_url = server.base_url
            try:
                yield
            finally:
                self.base_url = ""

    def prompt(self, content: str | Messages, columns: Mapping[str, Any]) -> Prompt:
        """The agent decides what the model reads."""
        return Prompt(content, (), columns)

    def check_images(self, content: str | Messages, columns: Mapping[str, Any]) -> None:
        pass

    def play(self, prompt: Prompt, request: Request) -> Episode:
        return _AgentEpisode(self, prompt, request).play()


class _AgentEpisode:
    def __init__(self, task: AgentTask, prompt: Prompt, request: Request) -> None:
        """`request` has the run's sampling settings, and this episode's seed."""
        self._task = task
        self._prompt = prompt
        self._request = request
        self._most_calls = task.settings.max_turns or MOST_CALLS
        self._inbox = Inbox([TRAINED])
        self._linker = task.new_linker(self._most_calls)
        self._log = CallLog(f"{request.seed}/{prompt.seed}")
        self._interaction = Interaction(has_started=False)
        self._in_flight: dict[Future[Answered], tuple[Pending, Entry]] = {}
        self._is_truncated = False

    def play(self) -> Episode:
        task = self._task
        interaction = self._interaction
        endpoint = Endpoint(task.base_url, task.keys.add(self._inbox), self._prompt.seed)
        key = endpoint.api_key
        try:
            with self._agent_running(endpoint) as result:
                yield from self._answer_calls(result, endpoint)
                interaction.reward = _reward(result.result(), endpoint)
            if not self._log.entries:
                raise NoCallError("It never called the model. Give its client endpoint.base_url.")
            interaction.has_started = True
        except ContractError:
            raise
        except Exception as error:  # noqa: BLE001
            interaction.has_failed = True
            task.note_error(interaction, "The agent", error)
        finally:
            task.keys.remove(key)
            self._end_calls()
        trajectory = self._log.trajectory(self._prompt, interaction, endpoint.credits)
        return replace(trajectory, truncated=self._is_truncated)

    @contextmanager
    def _agent_running(self, endpoint: Endpoint) -> Iterator[Future[Any]]:
        """An agent that has not returned by the block's end is stopped."""
        row = {"prompt": self._prompt.content, **self._prompt.columns}
        if self._prompt.content == NO_PROMPT:
            del row["prompt"]
        job = partial(self._task.agent, copied(row), endpoint)
        worker = Worker()
        if is_async(self._task.agent):
            result = run_into(Future(), partial(_in_its_turn, self._task.starting, job))
        else:
            result = worker.submit(job)
        result.add_done_callback(self._inbox.wake)
        try:
            yield result
        finally:
            if result.cancel():
                worker.abandon()

    def _answer_calls(self, result: Future[Any], endpoint: Endpoint) -> Steps[None]:
        """Until the agent returns. The time that it waits for the model has no limit."""
        while True:
            timeout = None if self._in_flight else self._task.settings.tool_timeout
            yield limit_time(self._inbox.news(), timeout)
            arrived = self._inbox.take()
            for pending in arrived:
                yield from self._begin(pending, endpoint)
            has_ended = result.done()
            if has_ended:
                result.result()  # Its own error says more than that it left a call.
            is_dropped = any(pending.is_dropped for pending, _ in self._in_flight.values())
            if is_dropped or (self._in_flight and has_ended):
                raise DroppedCallError("It left a call before the reply had ended.")
            if has_ended:
                return

    def _begin(self, pending: Pending, endpoint: Endpoint) -> Steps[None]:
        try:
            entry, request = self._admitted(pending.call)
        except ApiError as refusal:
            pending.send(refusal)
            return
        future = yield self._task.answer(pending, request, self._linker)
        self._in_flight[future] = (pending, entry)
        future.add_done_callback(partial(self._finish, endpoint))

    def _admitted(self, call: Call) -> tuple[Entry, Request]:
        task = self._task
        if len(self._log.entries) >= self._most_calls:
            message = f"An episode may make {self._most_calls} calls. To allow more, set max_turns."
            raise ApiError(message, code="too_many_calls")
        task.check_tools(call)
        ids, link = self._linker.prompt(call)
        if not link and len(ids) > task.prompt_limit.tokens:
            message = f"The messages have {len(ids):,} tokens, over {task.prompt_limit.setting}."
            raise ApiError(message, param="messages", code="context_length_exceeded")

        params = task.sampling_for(call, self._request.params)
        if any(getattr(params, name) != value for name, value in call.sampling.items()):
            warn_once(
                f"The agent asks for its own {' and '.join(call.sampling)}. The run's settings "
                "apply instead, so that a group's episodes differ, and training is on what was "
                "sampled."
            )
        limits = filter(None, (params.max_tokens, call.max_tokens))
        params = replace(params, max_tokens=min(limits, default=None))
        return self._log.add(call, link, replace(self._request, prompt_ids=ids, params=params))

    def _finish(self, endpoint: Endpoint, future: Future[Answered]) -> None:
        pending, entry = self._in_flight.pop(future)
        if future.cancelled():
            pending.send(wrong_key())
            return
        answered = future.result()
        self._log.finish(entry, answered)
        self._note(pending.call, answered)
        endpoint.credits[pending.call.id] = None
        pending.send(answered.outcome)
        self._inbox.wake()

    def _note(self, call: Call, answered: Answered) -> None:
        outcome = answered.outcome
        # A cut at the agent's own limit, or at `max_turn_length`, is part of the task.
        own_limits = (call.max_tokens, self._task.settings.max_turn_length)
        self._is_truncated |= outcome.is_cut and outcome.completion_tokens not in own_limits
        if answered.reply.call_error is not None:
            error = ValueError(answered.reply.call_error)
            self._task.note_error(self._interaction, "A malformed tool call", error)

    def _end_calls(self) -> None:
        self._inbox.close(wrong_key())
        for future in list(self._in_flight):
            future.cancel()
        self._log.close()


async def _in_its_turn(starting: asyncio.Lock, job: Callable[[], Awaitable[Any]]) -> Any:
    """Agents start one at a time, and those that have started go on in between.

    Making a client blocks the loop for about 30 ms. Hundreds in a row would make the first
    connections time out.
    """
    async with starting:
        await asyncio.sleep(0)
    return await job()


def _agents_own(agent_rewards: Sequence[float | None], **_: Any) -> Sequence[float | None]:
    return agent_rewards


_agents_own.__name__ = "agent"


def _check_agent(agent: Any) -> None:
    try:
        inspect.signature(agent).bind("row", "endpoint")
    except TypeError:
        raise TypeError(
            f"agent is {agent!r:.80}. Pass a function, plain or async, that takes (row, endpoint). "
            "For a program, pass fastgrpo.environments.agent_command('node agent.js')."
        ) from None


def _reward(returned: Any, endpoint: Endpoint) -> float | None:
    """What the agent returned, with its credits."""
    if not (returned is None or hasattr(returned, "__float__")):
        raise ContractError(
            f"The agent returned {quoted(returned):.100}. Return the episode's reward as a number, "
            "or None to leave it to the reward functions."
        )
    given = [float(each) for each in (returned, *endpoint.credits.values()) if each is not None]
    if any(map(math.isinf, given)):
        raise ValueError("The reward is infinite. Return a finite number.")
    return sum(given) if given else None
