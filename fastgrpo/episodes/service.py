"""`Service` answers calls from a trained model and its base, for `fastgrpo serve`."""

import logging
import secrets
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from peft import PeftModel

from fastgrpo.engine.params import sampling_of
from fastgrpo.engine.types import Request
from fastgrpo.episodes.answering import Answered, CallTask
from fastgrpo.episodes.running import Episodes
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from fastgrpo.server.calls import BASE, TRAINED, ApiError, Call, Message, Pending
from fastgrpo.server.inbox import Inbox
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

MOST_WAITING = 1024  # calls
_REMEMBERED = 256  # conversations of each model, which a call may continue
_LONGEST_WAIT = 0.5  # seconds, so that Ctrl-C is noticed everywhere
# For a model that was trained on plain text.
_LAST_MESSAGE_ALONE = "{{ start }}{{ messages[-1]['content'] }}"


class Service:
    """Its thread has the model. The server's thread only puts calls in the `inbox`."""

    def __init__(self, model: Any, job: Mapping[str, Any]) -> None:
        """`job` has the settings of the run. They apply wherever a call gives none."""
        self._model = model
        self._policy = Policy.of(model)
        self._params = sampling_of(job)
        limits = filter(None, (self._params.max_tokens, job.get("max_turn_length")))
        self._max_tokens = min(limits, default=None)
        self._system_prompt = job.get("system_prompt")

        template = job.get("chat_template_kwargs") or {}
        tokenizer = self._policy.tokenizer
        remembered = _REMEMBERED
        if not (job.get("chat", True) and (tokenizer.chat_template or "chat_template" in template)):
            has_bos = tokenizer.bos_token_id in tokenizer.encode("")
            start = tokenizer.bos_token if has_bos else ""
            template = {"chat_template": _LAST_MESSAGE_ALONE, "start": start}
            remembered = 0
        settings = EpisodeSettings(thinking_budget=job.get("thinking_budget"))
        self._task = CallTask(self._policy, template, settings)

        self.inbox = Inbox([TRAINED, BASE] if isinstance(model, PeftModel) else [TRAINED])
        self._linkers = {name: self._task.new_linker(remembered) for name in self.inbox.models}
        self._waiting: deque[Pending] = deque()
        self._in_flight: dict[futures.Future[Answered], Pending] = {}
        self._is_stopping = False

    def run(self) -> None:
        """Until `stop`. The two models take turns, in the order in which their calls came."""
        try:
            while not self._is_stopping:
                self._take_calls()
                if self._waiting:
                    self._serve(self._waiting[0].call.model)
        finally:
            refusal = ApiError("The server is stopping.", status=503)
            self.inbox.close(refusal)
            self._refuse_in_flight(refusal)
            for pending in self._waiting:
                pending.send(refusal)

    def stop(self) -> None:
        self._is_stopping = True
        self.inbox.wake()

    def _serve(self, model: str) -> None:
        """Answers that model's calls, until it is the other one's turn."""
        with ExitStack() as stack:
            if model == BASE:
                stack.enter_context(adapters_disabled(self._model))
            episodes = Episodes(stack.enter_context(AutoEngine(self._policy)), self._task)
            try:
                while not self._is_stopping:
                    while self._waiting and self._waiting[0].call.model == model:
                        self._begin(self._waiting.popleft(), episodes)
                    episodes.step()
                    if self._waiting and not self._in_flight:
                        return
                    self._take_calls()
            except (FloatingPointError, MemoryError, RuntimeError) as error:
                logger.error("fastgrpo: sampling failed. %s", printable(str(error)))
                self._refuse_in_flight(ApiError(f"Sampling failed. {error}", status=500))

    def _take_calls(self) -> None:
        if not (self._in_flight or self._waiting):
            futures.wait([self.inbox.news()], _LONGEST_WAIT)
        for pending in self.inbox.take():
            if len(self._waiting) + len(self._in_flight) < MOST_WAITING:
                self._waiting.append(pending)
            else:
                message = f"{MOST_WAITING:,} calls are waiting already. Try again later."
                pending.send(ApiError(message, status=429, code="rate_limit_exceeded"))
        for future, pending in list(self._in_flight.items()):
            if pending.is_dropped:
                future.cancel()

    def _begin(self, pending: Pending, episodes: Episodes) -> None:
        call = pending.call = self._with_the_system_prompt(pending.call)
        linker = self._linkers[call.model]
        try:
            self._task.check_tools(call)
            ids, _ = linker.prompt(call)
            params = replace(
                self._task.sampling_for(call, self._params),
                max_tokens=call.max_tokens or self._max_tokens,
                **call.sampling,
            )
            seed = secrets.token_hex() if params.seed is None else str(params.seed)
            branch = self._task.answer(pending, Request(0, ids, params, seed), linker)
            future = episodes.run_beside(branch)
        except ApiError as refusal:
            pending.send(refusal)
        except ValueError as error:  # The engine cannot take these tokens.
            pending.send(ApiError(str(error), param="messages"))
        else:
            self._in_flight[future] = pending
            future.add_done_callback(partial(self._finish, pending))

    def _with_the_system_prompt(self, call: Call) -> Call:
        if not self._system_prompt or call.messages[0].role == "system":
            return call
        return replace(call, messages=[Message("system", self._system_prompt), *call.messages])

    def _finish(self, pending: Pending, future: futures.Future[Answered]) -> None:
        del self._in_flight[future]
        if not future.cancelled():
            pending.send(future.result().outcome)

    def _refuse_in_flight(self, refusal: ApiError) -> None:
        for future, pending in list(self._in_flight.items()):
            future.cancel()
            pending.send(refusal)
