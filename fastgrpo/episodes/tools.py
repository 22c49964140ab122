"""Episodes in which the model calls tools, with the meaning that TRL gives to `tools` and `environment_factory`."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from fastgrpo.engine.types import Request
from fastgrpo.episodes.formats import Schemas, tool_format
from fastgrpo.episodes.task import ContractError, InteractiveTask, as_text, own_reward
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import NO_PROMPT, Episode, Interaction, Message, Prompt, Steps
from fastgrpo.util.background import TimeLimitError, Worker
from fastgrpo.util.copies import copied
from fastgrpo.util.text import quoted

Tool = Callable[..., Any]
Factory = Callable[[], Any]


@dataclass
class _Toolbox:
    """One episode's tools, and the thread in which its environment runs."""

    tools: dict[str, Tool]
    worker: Worker = field(default_factory=Worker)
    environment: Any = None


@dataclass
class _Pool:
    """The instances of one environment. They are made once and reset often, since making one may be slow."""

    factory: Factory | None
    schemas: Schemas = ()
    idle: list[_Toolbox] = field(default_factory=list)


class ToolUse(InteractiveTask):
    def __init__(
        self,
        tools: Sequence[Tool],
        factory: Factory | Mapping[str, Factory] | None,
        *arguments: Any,
    ) -> None:
        super().__init__(*arguments)
        if not isinstance(tools, Sequence) or not all(
            callable(tool) and hasattr(tool, "__name__") for tool in tools
        ):
            raise TypeError(
                f"tools is {tools!r:.80}. Pass a list of functions, as in tools=[search]."
            )
        self._tools = tools
        self.format = tool_format(self.chat)
        self._by_column, self.has_environment = isinstance(factory, Mapping), factory is not None
        factories: Mapping[Any, Any] = factory if isinstance(factory, Mapping) else {None: factory}
        self._pools = {name: self._checked_pool(each) for name, each in factories.items()}
        kinds = dict.fromkeys(
            type(box.environment) for pool in self._pools.values() for box in pool.idle
        )
        self.own_rewards = [
            own_reward(kind.__name__, kind) for kind in kinds if hasattr(kind, "get_reward")
        ]
        self.definitions = _by_name([*tools, *kinds])

    def play(self, prompt: Prompt, request: Request) -> Episode:
        pool, interaction = self._pool(prompt.columns), Interaction(tool_calls=0)
        box = pool.idle.pop() if pool.idle else _Toolbox(_by_name(self._tools))
        try:
            prompt = (yield from self._reset(box, pool, prompt)) if pool.factory else prompt
        except ContractError:
            raise
        except Exception as error:  # noqa: BLE001
            self._note_error(interaction, "reset", error)
            interaction.has_started = False
            return self._transcript(prompt, request).trajectory(interaction)

        transcript, interaction.environment = self._transcript(prompt, request), box.environment
        try:
            yield from self._converse(transcript, box, pool.schemas, interaction)
        except _Stuck:
            return transcript.trajectory(interaction)
        try:
            if hasattr(box.environment, "get_reward"):
                reward = yield self._call(box.worker, box.environment.get_reward)
                interaction.reward = None if reward is None else float(reward)
            if pool.factory:
                interaction.give_back = partial(pool.idle.append, box)
        except Exception as error:  # noqa: BLE001
            self._note_error(interaction, "get_reward", error)
        return transcript.trajectory(interaction)

    def _reset(self, box: _Toolbox, pool: _Pool, prompt: Prompt) -> Steps[Prompt]:
        if box.environment is None and pool.factory:
            box.environment = yield self._call(box.worker, pool.factory)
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
        return self._with_opening(prompt, "" if opening is None else as_text(opening))

    def _converse(
        self, transcript: Transcript, box: _Toolbox, schemas: Schemas, interaction: Interaction
    ) -> Steps[None]:
        for rounds in itertools.count():
            reply = yield from transcript.take_turn(schemas)
            if reply.call_error is not None:  # As in TRL, the text then counts as the final answer.
                self._note_error(interaction, "A malformed tool call", ValueError(reply.call_error))
                return
            is_last = (
                rounds == self.settings.max_tool_calling_iterations
                or rounds + 1 == self.settings.max_turns
            )
            if is_last or not (
                calls := [call["function"] for call in reply.message.get("tool_calls", ())]
            ):
                return
            results = yield from self._results(calls, box, interaction)
            if not transcript.add_messages(results):
                self._note_overflow(
                    interaction, "A tool's result", sum(len(each["content"]) for each in results)
                )
                return
            if not transcript.room:
                return

    def _results(
        self, calls: list[Message], box: _Toolbox, interaction: Interaction
    ) -> Steps[list[Message]]:
        """A turn's async tools run side by side, and its plain ones in order."""

        def start(call: Message) -> Future[Any]:
            worker = Worker() if box.tools.get(call["name"]) in self._tools else box.worker
            return self._call(
                worker, partial(_run, box.tools, call["name"], copied(call["arguments"]))
            )

        is_async = [inspect.iscoroutinefunction(box.tools.get(call["name"])) for call in calls]
        started, results = (
            [start(call) if early else None for call, early in zip(calls, is_async, strict=True)],
            [],
        )
        interaction.tool_calls = (interaction.tool_calls or 0) + len(calls)
        for call, future in zip(calls, started, strict=True):
            tool = box.tools.get(call["name"])
            try:
                content = as_text((yield future or start(call)))
            except Exception as error:  # noqa: BLE001
                interaction.tool_failures += 1
                self._note_error(
                    interaction, f"The tool {call['name']}" if tool else "An unknown tool", error
                )
                if isinstance(error, TimeLimitError) and tool not in self._tools:
                    raise _Stuck from None
                content = str({"error": str(error)})
            results.append({"role": "tool", "name": call["name"], "content": content})
        return results

    def _template_options(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {"tools": list(self._pool(columns).schemas) or None}

    def _pool(self, columns: Mapping[str, Any]) -> _Pool:
        name = columns.get("environment") if self._by_column else None
        if name not in [*self._pools]:
            raise ValueError(
                f"A row has environment={quoted(name):.80}. That column must hold one of {list(self._pools)}."
            )
        return self._pools[name]

    def _checked_pool(self, factory: Factory | None) -> _Pool:
        """Makes the first instance, whose methods show which tools the environment has."""
        pool, tools = _Pool(factory), [*self._tools]
        if self.has_environment:
            if not callable(factory):
                raise TypeError(
                    f"environment_factory holds a {type(factory).__name__}. Pass the class, or a function that makes "
                    "an instance of it."
                )
            box = _Toolbox({})
            box.environment = (
                box.worker.submit(factory).result() if self.settings.tools_in_threads else factory()
            )
            if not callable(getattr(box.environment, "reset", None)):
                raise ValueError(
                    f"{type(box.environment).__name__} has no method 'reset'. Add reset(self, **row), which is called "
                    "at the start of each episode."
                )
            box.tools = _by_name(tools := tools + _methods(box.environment))
            pool.idle.append(box)
        if len(_by_name(tools)) < len(tools):
            raise ValueError(
                f"Two tools have the same name, among {[tool.__name__ for tool in tools]}. Rename one."
            )
        pool.schemas = list(map(_schema, tools))
        return pool


class _Stuck(Exception):
    """A method of the environment ran out of time. Its state is now unknown, so the instance is not used again."""


def _run(tools: Mapping[str, Tool], name: str, arguments: Any) -> Any:
    if name not in tools:
        raise ValueError(f"Tool {name} not found.")
    return tools[name](**arguments)


def _methods(environment: object) -> list[Tool]:
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return [
        getattr(environment, name)
        for name in names
        if name[0] != "_" and name not in ("reset", "get_reward")
    ]


def _by_name(tools: Sequence[Tool]) -> dict[str, Any]:
    return {tool.__name__: tool for tool in tools}


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(
            f"The tool {tool.__name__!r} cannot be described to the model: {error}\nGive each argument a type hint, "
            "and a line under 'Args:' in the docstring. Start the name of a method that is no tool with an underscore."
        ) from error
