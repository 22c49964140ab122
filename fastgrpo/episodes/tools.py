"""Episodes in which the model calls tools. `tools` and `environment_factory` are as in TRL."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from fastgrpo.engine.types import Request
from fastgrpo.episodes.call_syntax import Schemas
from fastgrpo.episodes.format_choice import tool_format
from fastgrpo.episodes.task import ContractError, InteractiveTask, as_text, own_reward
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import NO_PROMPT, Episode, Interaction, Message, Prompt, Steps
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.background import TimeLimitError, Worker
from fastgrpo.util.copies import copied
from fastgrpo.util.replies import ToolCall
from fastgrpo.util.text import quoted

Tool = Callable[..., Any]
Factory = Callable[[], Any]


@dataclass
class _Toolbox:
    """One episode's tools, and the thread in which its environment runs."""

    tools: dict[str, Tool]
    worker: Worker | None
    environment: Any = None


@dataclass
class _Pool:
    """The instances of one environment. They are reset and used again, since making one is slow."""

    factory: Factory | None
    schemas: Schemas = ()
    idle: list[_Toolbox] = field(default_factory=list)


class _Stuck(Exception):
    """A method of the environment ran out of time, which leaves the instance unfit for reuse."""


class ToolUse(InteractiveTask):
    def __init__(
        self,
        tools: Sequence[Tool],
        factory: Factory | Mapping[str, Factory] | None,
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        super().__init__(policy, template_kwargs, settings, max_prompt_length)
        if not isinstance(tools, Sequence) or not all(map(_is_function, tools)):
            raise TypeError(
                f"tools is {tools!r:.80}. Pass a list of functions, as in tools=[search]."
            )
        self.format = tool_format(self.chat)
        self.has_environment = factory is not None
        self.makes_problems = self.has_environment
        self._tools = tools
        # With several environments, the column `environment` says which one a row uses.
        self._by_column = isinstance(factory, Mapping)
        factories: Mapping[Any, Any] = factory if isinstance(factory, Mapping) else {None: factory}
        self._pools = {name: self._checked_pool(each) for name, each in factories.items()}

        kinds = self._environment_classes()
        for kind in kinds:
            if hasattr(kind, "get_reward"):
                self.own_rewards.append(own_reward(kind.__name__, kind))
        self.definitions = _by_name([*tools, *kinds])

    def play(self, prompt: Prompt, request: Request) -> Episode:
        pool = self._pool(prompt.columns)
        box = (
            pool.idle.pop()
            if pool.idle
            else _Toolbox(_by_name(self._tools), self._worker_for(pool.factory))
        )
        interaction = Interaction(tool_calls=0)
        try:
            if pool.factory:
                prompt = yield from self._reset(box, pool.factory, prompt)
        except ContractError:
            raise
        except Exception as error:  # noqa: BLE001
            self.note_error(interaction, "reset", error)
            interaction.has_started = False
            return self._transcript(prompt, request).trajectory(interaction)

        transcript = self._transcript(prompt, request)
        interaction.environment = box.environment
        try:
            yield from self._converse(transcript, box, pool.schemas, interaction)
        except _Stuck:
            interaction.has_failed = True
            return transcript.trajectory(interaction)
        try:
            if hasattr(box.environment, "get_reward"):
                reward = yield self._call(box.worker, box.environment.get_reward)
                if reward is not None:
                    interaction.reward = float(reward)
            if pool.factory:
                interaction.give_back = partial(pool.idle.append, box)
        except Exception as error:  # noqa: BLE001
            self.note_error(interaction, "get_reward", error)
            interaction.has_failed = True
        return transcript.trajectory(interaction)

    def _reset(self, box: _Toolbox, factory: Factory, prompt: Prompt) -> Steps[Prompt]:
        if box.environment is None:
            box.environment = yield self._call(box.worker, factory)
            box.tools |= _by_name(_methods(box.environment))
        row = copied({"prompt": prompt.content, **prompt.columns})
        if self._by_column:
            del row["environment"]
        if prompt.content == NO_PROMPT:
            del row["prompt"]
        try:
            inspect.signature(box.environment.reset).bind(**row)
        except TypeError as error:
            raise ContractError(
                f"reset cannot take the row's columns, {list(row)}: {error}. Let it take **row."
            ) from None
        opening = yield self._call(box.worker, partial(box.environment.reset, **row))
        if opening is None:
            return prompt
        return self._with_opening(prompt, as_text(opening))

    def _converse(
        self, transcript: Transcript, box: _Toolbox, schemas: Schemas, interaction: Interaction
    ) -> Steps[None]:
        """The model takes turns until it calls no tool, or reaches a limit."""
        for rounds in itertools.count():
            reply = yield from transcript.take_turn(schemas)
            if reply.call_error is not None:  # As in TRL, the text then counts as the final answer.
                self.note_error(interaction, "A malformed tool call", ValueError(reply.call_error))
                return
            is_last_round = rounds == self.settings.max_tool_calling_iterations
            is_last_turn = rounds + 1 == self.settings.max_turns
            if is_last_round or is_last_turn or not reply.tool_calls:
                return
            results = yield from self._results(reply.tool_calls, box, interaction)
            for result, call in zip(results, reply.message["tool_calls"], strict=True):
                if "id" in call:
                    result["tool_call_id"] = call["id"]
            if not transcript.add_messages(results):
                characters = sum(len(result["content"]) for result in results)
                self._note_overflow(interaction, "A tool's result", characters)
                return
            if not transcript.room:
                return

    def _results(
        self, calls: list[ToolCall], box: _Toolbox, interaction: Interaction
    ) -> Steps[list[Message]]:
        """A turn's async tools run side by side, and its plain ones in order."""
        started = {}
        for place, call in enumerate(calls):
            if inspect.iscoroutinefunction(box.tools.get(call.name)):
                started[place] = self._start(call, box)
        interaction.tool_calls = (interaction.tool_calls or 0) + len(calls)

        results = []
        for place, call in enumerate(calls):
            try:
                if place not in started:
                    started[place] = self._start(call, box)
                content = as_text((yield started[place]))
            except Exception as error:  # noqa: BLE001
                interaction.tool_failures += 1
                tool = box.tools.get(call.name)
                where = f"The tool {call.name}" if tool else "An unknown tool"
                self.note_error(interaction, where, error)
                if isinstance(error, TimeLimitError) and tool not in self._tools:
                    raise _Stuck from None
                content = str({"error": str(error)})
            results.append({"role": "tool", "name": call.name, "content": content})
        return results

    def _start(self, call: ToolCall, box: _Toolbox) -> Future[Any]:
        """An environment's method runs in the environment's thread, and a function in a new one."""
        is_function = box.tools.get(call.name) in self._tools
        worker = self._worker_for(box.tools[call.name]) if is_function else box.worker
        return self._call(worker, partial(_run, box.tools, call.name, copied(call.arguments)))

    def _template_options(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {"tools": list(self._pool(columns).schemas) or None}

    def _pool(self, columns: Mapping[str, Any]) -> _Pool:
        name = columns.get("environment") if self._by_column else None
        names = list(self._pools)  # The column's value may be unhashable.
        if name not in names:
            raise ValueError(
                f"A row has environment={quoted(name):.80}. That column must hold one of {names}."
            )
        return self._pools[name]

    def _checked_pool(self, factory: Factory | None) -> _Pool:
        """Makes the first instance, whose methods show which tools the environment has."""
        pool = _Pool(factory)
        tools = list(self._tools)
        if self.has_environment:
            box = self._first_instance(factory)
            tools += _methods(box.environment)
            box.tools = _by_name(tools)
            pool.idle.append(box)
        names = [tool.__name__ for tool in tools]
        if len(set(names)) < len(names):
            raise ValueError(f"Two tools have the same name, among {names}. Rename one.")
        pool.schemas = [_schema(tool) for tool in tools]
        return pool

    def _first_instance(self, factory: Factory | None) -> _Toolbox:
        if not callable(factory):
            raise TypeError(
                f"environment_factory holds a {type(factory).__name__}. Pass the class, or a "
                "function that makes an instance of it."
            )
        box = _Toolbox({}, self._worker_for(factory))
        if box.worker:
            box.environment = box.worker.submit(factory).result()
        else:
            box.environment = factory()
        if not callable(getattr(box.environment, "reset", None)):
            raise ValueError(
                f"{type(box.environment).__name__} has no method 'reset'. Add reset(self, **row), "
                "which is called at the start of each episode."
            )
        return box

    def _environment_classes(self) -> list[type]:
        kinds = []
        for pool in self._pools.values():
            for box in pool.idle:
                if type(box.environment) not in kinds:
                    kinds.append(type(box.environment))
        return kinds


def _is_function(tool: object) -> bool:
    return callable(tool) and hasattr(tool, "__name__")


def _run(tools: Mapping[str, Tool], name: str, arguments: Any) -> Any:
    if name not in tools:
        raise ValueError(f"Tool {name} not found.")
    return tools[name](**arguments)


def _methods(environment: object) -> list[Tool]:
    """Those of the environment's methods that are tools."""
    methods = []
    for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
        if not name.startswith("_") and name not in ("reset", "get_reward"):
            methods.append(getattr(environment, name))
    return methods


def _by_name(tools: Sequence[Tool]) -> dict[str, Any]:
    return {tool.__name__: tool for tool in tools}


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(
            f"The tool {tool.__name__!r} cannot be described to the model: {error}\n"
            "Give each argument a type hint, and a line under 'Args:' in the docstring. "
            "Start the name of a method that is no tool with an underscore."
        ) from error
