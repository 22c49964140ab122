"""A task says how its episodes go. In the plainest one, the model answers once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from fastgrpo.data import images
from fastgrpo.data.layouts import tools_to_show
from fastgrpo.engine.rows import eos_token_ids
from fastgrpo.engine.types import Request, TokenIds
from fastgrpo.episodes.chat import Chat, shared_length
from fastgrpo.episodes.format_choice import plain_format, tool_format
from fastgrpo.episodes.formats import ReplyFormat
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import Episode, Interaction, Prompt
from fastgrpo.layers.image_tokens import images_of, last_image_token
from fastgrpo.policy import image_prompts, tokens
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import PromptLimit, prompt_limit
from fastgrpo.policy.tokens import Messages
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.alarms import can_set_alarm, run_here
from fastgrpo.util.background import Job, TimeLimitError, Worker
from fastgrpo.util.reading_code import may_calculate
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_LONGEST_ERROR = 500  # characters


class ContractError(ValueError):
    """The environment is written wrongly. Every episode would fail alike, so this ends the run."""


class Task:
    has_environment = False  # If so, rows with the same prompt may be different problems.
    makes_problems = False  # If so, a row needs no prompt, and a run no data.
    patience = 0.0  # seconds that an idle engine waits for one more episode to be ready

    def __init__(
        self,
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        eos_ids = eos_token_ids(policy.model, policy.tokenizer)
        self.chat = Chat(policy.tokenizer, template_kwargs, eos_ids)
        self.format = plain_format(self.chat)
        self.settings = settings
        self.prompt_limit: PromptLimit = prompt_limit(policy.max_seq_length, max_prompt_length)
        # Reward functions that pass on the environments' own rewards.
        self.own_rewards: list[Callable[..., Any]] = []
        self.definitions: dict[str, object] = {}  # the user's tools and environments, by name
        self._policy = policy
        self._max_seq_length = policy.max_seq_length

    def running(self) -> AbstractContextManager[object]:
        """Episodes are played inside this block."""
        return nullcontext()

    def prompt(self, content: str | Messages, columns: Mapping[str, Any]) -> Prompt:
        options = dict(self.chat.template_kwargs)
        tools = self._tools_of_the_row(content, columns)
        if tools:
            if isinstance(content, str) or self.chat.call_style is None:
                raise ValueError(
                    "A row has tools, which the model would not see. They need chat messages, and "
                    "a chat template with tool calls, such as Qwen's. Or rename that column."
                )
            options["tools"] = tools
        return Prompt(content, self._encode(content, columns, options), columns)

    def check_images(self, content: str | Messages, columns: Mapping[str, Any]) -> None:
        """Raises what `prompt` would for a missing or huge image, but reads only files' headers."""
        if not images.has_images(content, columns):
            return
        image_prompts.check_takes_images(self._policy.model)
        may_fetch = self.settings.fetch_images
        _, sources = images.in_row(content, columns)
        for source in sources:
            if may_fetch and images.is_address(source):
                continue
            with images.opened(images.fetched(source, allowed=may_fetch)):
                pass

    def play(self, prompt: Prompt, request: Request) -> Episode:
        tools = self._tools_of_the_row(prompt.content, prompt.columns)
        transcript = self._transcript(prompt, request)
        if tools:  # The model's calls are read for the rewards, and nothing runs them.
            transcript.format = self._format_with_calls
        yield from transcript.take_turn(tools)
        return transcript.trajectory()

    @cached_property
    def _format_with_calls(self) -> ReplyFormat:
        return tool_format(self.chat)

    def _tools_of_the_row(self, content: object, columns: Mapping[str, Any]) -> list[Any]:
        if "tools" in self.chat.template_kwargs or "tools" not in columns:
            return []
        return tools_to_show(content, columns)

    def _encode(
        self, content: str | Messages, columns: Mapping[str, Any], options: Mapping[str, Any]
    ) -> TokenIds:
        if images.has_images(content, columns):
            may_fetch = self.settings.fetch_images
            return image_prompts.encode(self._policy, content, columns, options, fetch=may_fetch)
        return tokens.encode(content, self.chat.tokenizer, options)

    def _transcript(self, prompt: Prompt, request: Request) -> Transcript:
        return Transcript(
            prompt,
            request,
            chat=self.chat,
            reply_format=self.format,
            settings=self.settings,
            max_seq_length=self._max_seq_length,
        )


class InteractiveTask(Task):
    """What tools, games and agents share: the user's code runs between the model's turns, and may fail."""

    def __init__(
        self,
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        super().__init__(policy, template_kwargs, settings, max_prompt_length)
        self._warned: set[tuple[str, type]] = set()
        self._calculates: dict[int, bool] = {}  # by the id of a tool or an environment
        if not self.chat.has_template:
            raise ValueError(
                "Tools, environments and agents use chat messages, and this tokenizer has no chat "
                "template. Use an instruction-tuned model, or set tokenizer.chat_template."
            )

    def prompt(self, content: str | Messages, columns: Mapping[str, Any]) -> Prompt:
        if isinstance(content, str):
            content = [{"role": "user", "content": content}]
        options = {**self.chat.template_kwargs, **self._template_options(columns)}
        return Prompt(content, self._encode(content, columns, options), columns)

    def _template_options(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def _transcript(self, prompt: Prompt, request: Request) -> Transcript:
        # Rows that differ only by their environment's seed must not share their random numbers.
        return super()._transcript(prompt, replace(request, seed=f"{request.seed}/{prompt.seed}"))

    def _worker_for(self, code: object) -> Worker | None:
        """A thread for a tool or an environment, or None to run it in the training thread.

        Only there can a signal stop a calculation that has no end.
        """
        if id(code) not in self._calculates:
            self._calculates[id(code)] = may_calculate(code)
        is_stoppable_here = self._calculates[id(code)] and can_set_alarm()
        return Worker() if self.settings.tools_in_threads and not is_stoppable_here else None

    def _call(self, worker: Worker | None, function: Job) -> Future[Any]:
        """Starts a function of the user's, under `tool_timeout`."""
        timeout = self.settings.tool_timeout
        if worker:
            return worker.submit(function, timeout)
        return run_here(function, timeout)

    def _with_opening(self, prompt: Prompt, opening: str) -> Prompt:
        """Adds the text that `reset` returned to the prompt's last message."""
        if not opening:
            return prompt
        assert not isinstance(prompt.content, str)
        ids: TokenIds = ()
        if self.chat.could_fit(len(opening), self.prompt_limit.tokens):
            messages = _extended(prompt.content, self.chat.as_plain_text(opening))
            options = {"add_generation_prompt": True} | self._template_options(prompt.columns)
            ids = self.chat.encode(self.chat.render(messages, **options))
            if images_of(prompt.token_ids):
                ids = self._with_images_of(prompt, messages, options)
        if not 0 < len(ids) <= self.prompt_limit.tokens:
            raise ValueError(
                f"With the {len(opening):,} characters from reset, the prompt is over "
                f"{self.prompt_limit.setting}."
            )
        return replace(prompt, content=_extended(prompt.content, opening), token_ids=ids)

    def _with_images_of(
        self, prompt: Prompt, messages: Messages, options: Mapping[str, Any]
    ) -> TokenIds:
        """The tokens of `messages`, which are the prompt's with more text at their end.

        The images keep the tokens that they have in the prompt, so they are not processed again.
        """

        def text_ids(content: str | Messages) -> TokenIds:
            with_places, _ = images.in_row(content, prompt.columns)
            return self.chat.encode(self.chat.render(with_places, **options))

        old = prompt.token_ids
        placeholder = last_image_token(old)
        assert placeholder is not None
        end_of_images = old.index(placeholder) + 1
        before = text_ids(prompt.content)
        after = text_ids(messages)
        same = shared_length(before, after)
        replaced = len(before) - same
        return old[: max(end_of_images, len(old) - replaced)] + after[same:]

    def note_error(self, interaction: Interaction, where: str, error: Exception) -> None:
        """Every error is counted, and the first of each kind is also shown."""
        text = f"{where}: {type(error).__name__}: {error}"[:_LONGEST_ERROR]
        interaction.errors.append(text)
        kind = (where, type(error))
        if kind in self._warned:
            return
        self._warned.add(kind)
        advice = ""
        if isinstance(error, TimeLimitError):
            advice = " To allow more time, raise tool_timeout."
        logger.warning(
            "fastgrpo: an episode met an error, and the run goes on. More of this kind are only "
            "counted, in the metric episodes/errors.%s\n  %s",
            advice,
            printable(text).replace("\n", " "),
        )

    def _note_overflow(self, interaction: Interaction, what: str, characters: int) -> None:
        error = OverflowError(
            f"Its {characters:,} characters do not fit in what is left of max_completion_length "
            "and max_seq_length, so the episode ends. Return less, or raise those limits."
        )
        self.note_error(interaction, what, error)


def as_text(result: Any) -> str:
    """What a tool or an environment returned, as the text that the model will read."""
    if not _is_blocks(result):
        return str(result)
    if any(block["type"] == "image" for block in result):
        raise TypeError(
            "The result holds an image, and only a prompt can have those. "
            "Return a description in its place."
        )
    if all(block["type"] == "text" and "text" in block for block in result):
        return "".join(str(block["text"]) for block in result)
    return str(result)


def own_reward(name: str, kind: type | None = None) -> Callable[..., list[float | None]]:
    """A reward function that passes on the environments' rewards, or only those of one class."""

    def reward(
        environments: Sequence[Any], environment_rewards: Sequence[float | None], **_: Any
    ) -> list[float | None]:
        rewards = []
        for environment, value in zip(environments, environment_rewards, strict=True):
            applies = kind is None or type(environment) is kind
            rewards.append(value if applies else None)
        return rewards

    reward.__name__ = name
    return reward


def _is_blocks(result: object) -> bool:
    """Whether it is a message's content in parts, as in `[{"type": "text", "text": "Hi."}]`."""
    if not isinstance(result, list) or not result:
        return False
    return all(isinstance(block, Mapping) and "type" in block for block in result)


def _extended(messages: Messages, text: str) -> Messages:
    """The messages, with `text` at the end of the last one."""
    *earlier, last = messages
    content = last["content"]
    added = text if isinstance(content, str) else [{"type": "text", "text": text}]
    return [*earlier, {**last, "content": content + added}]
