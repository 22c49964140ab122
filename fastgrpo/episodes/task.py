"""A task says how its episodes go. In the plainest one, the model answers once."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from fastgrpo.data import images
from fastgrpo.engine.rows import eos_token_ids
from fastgrpo.engine.types import Request, TokenIds
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.formats import ReplyFormat
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import Episode, Interaction, Prompt
from fastgrpo.layers.image_tokens import images_of, last_image_token
from fastgrpo.policy import image_prompts, tokens
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import PromptLimit, prompt_limit
from fastgrpo.policy.tokens import Messages
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.background import Job, TimeLimitError, Worker, limit_time, run_into
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_LONGEST_ERROR = 500  # characters


class ContractError(ValueError):
    """The environment is written wrongly, so every episode would fail in the same way. This does end the run."""


class Task:
    has_environment = False  # If so, a row needs no prompt, since `reset` can supply it.

    def __init__(
        self,
        policy: Policy,
        template_kwargs: Mapping[str, Any],
        settings: EpisodeSettings,
        max_prompt_length: int | None = None,
    ) -> None:
        self.chat = Chat(
            policy.tokenizer, template_kwargs, eos_token_ids(policy.model, policy.tokenizer)
        )
        self.format = ReplyFormat(self.chat)
        self.settings, self._policy, self._context = settings, policy, policy.max_seq_length
        self.prompt_limit: PromptLimit = prompt_limit(policy.max_seq_length, max_prompt_length)
        self.own_rewards: list[
            Callable[..., Any]
        ] = []  # reward functions that give the environments' rewards
        self.definitions: dict[str, object] = {}  # the user's tools and environments, by name

    def prompt(self, content: str | Messages, columns: Mapping[str, Any]) -> Prompt:
        return Prompt(content, self._encode(content, columns, self.chat.template_kwargs), columns)

    def check_images(self, content: str | Messages, columns: Mapping[str, Any]) -> None:
        """Raises what `prompt` would for a missing or huge image, but reads only the files' headers."""
        if images.has_images(content, columns):
            image_prompts.check_takes_images(self._policy.model)
            for source in images.in_row(content, columns)[1]:
                if not (self.settings.fetch_images and images.is_address(source)):
                    with images.opened(images.fetched(source, allowed=self.settings.fetch_images)):
                        pass

    def _encode(
        self, content: str | Messages, columns: Mapping[str, Any], options: Mapping[str, Any]
    ) -> TokenIds:
        if images.has_images(content, columns):
            return image_prompts.encode(
                self._policy, content, columns, options, fetch=self.settings.fetch_images
            )
        return tokens.encode(content, self.chat.tokenizer, options)

    def play(self, prompt: Prompt, request: Request) -> Episode:
        transcript = self._transcript(prompt, request)
        yield from transcript.take_turn()
        return transcript.trajectory()

    def _transcript(self, prompt: Prompt, request: Request) -> Transcript:
        return Transcript(
            prompt,
            request,
            chat=self.chat,
            reply_format=self.format,
            settings=self.settings,
            max_seq_length=self._context,
        )


class InteractiveTask(Task):
    """What tools and games share: the user's code runs between the model's turns, and may fail."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._warned: set[tuple[str, type]] = set()
        if not self.chat.has_template:
            raise ValueError(
                "Tools and environments reply in chat messages, and this tokenizer has no chat template. "
                "Use an instruction-tuned model, or set tokenizer.chat_template."
            )

    def prompt(self, content: str | Messages, columns: Mapping[str, Any]) -> Prompt:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        options = {**self.chat.template_kwargs, **self._template_options(columns)}
        return Prompt(messages, self._encode(messages, columns, options), columns)

    def _template_options(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def _transcript(self, prompt: Prompt, request: Request) -> Transcript:
        """Rows that differ only by their environment's seed must not sample with the same random numbers."""
        return super()._transcript(prompt, replace(request, seed=f"{request.seed}/{prompt.seed}"))

    def _call(self, worker: Worker, function: Job) -> Future[Any]:
        if self.settings.tools_in_threads:
            return worker.submit(function, self.settings.tool_timeout)
        return limit_time(run_into(Future(), function), self.settings.tool_timeout)

    def _with_opening(self, prompt: Prompt, opening: str) -> Prompt:
        """Adds the text that `reset` returned to the prompt's last message."""
        if not opening:
            return prompt
        assert not isinstance(prompt.content, str)
        *earlier, last = prompt.content

        def joined(text: str) -> list[Any]:
            content = last["content"]
            added = text if isinstance(content, str) else [{"type": "text", "text": text}]
            return [*earlier, {**last, "content": content + added}]

        ids: tuple[int, ...] = ()
        if self.chat.could_fit(len(opening), self.prompt_limit.tokens):
            options = {"add_generation_prompt": True} | self._template_options(prompt.columns)
            ids = self.chat.encode(
                self.chat.render(joined(self.chat.as_plain_text(opening)), **options)
            )
            if images_of(prompt.token_ids):
                ids = self._with_images_of(
                    prompt, joined(self.chat.as_plain_text(opening)), options
                )
        if not 0 < len(ids) <= self.prompt_limit.tokens:
            raise ValueError(
                f"With the {len(opening):,} characters from reset, the prompt is over {self.prompt_limit.setting}."
            )
        return replace(prompt, content=joined(opening), token_ids=ids)

    def _with_images_of(
        self, prompt: Prompt, messages: Messages, options: Mapping[str, Any]
    ) -> TokenIds:
        """`messages` are the prompt's, with more text at their end. The images keep the tokens that they have."""
        old, placeholder = prompt.token_ids, last_image_token(prompt.token_ids)
        assert placeholder is not None
        start = old.index(placeholder) + 1
        before, after = (
            self.chat.encode(self.chat.render(images.in_row(each, prompt.columns)[0], **options))
            for each in (prompt.content, messages)
        )
        same = next(
            (i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]),
            len(before),
        )
        return old[: max(start, len(old) - len(before) + same)] + after[same:]

    def _note_error(self, interaction: Interaction, where: str, error: Exception) -> None:
        """Every error is counted, and the first of each kind is also shown."""
        text = f"{where}: {type(error).__name__}: {error}"[:_LONGEST_ERROR]
        interaction.errors.append(text)
        if (where, type(error)) not in self._warned:
            self._warned.add((where, type(error)))
            advice = " To allow more time, raise tool_timeout." * isinstance(error, TimeLimitError)
            logger.warning(
                "fastgrpo: an episode met an error, and the run goes on. More of this kind are only counted, in the "
                "metric episodes/errors.%s\n  %s",
                advice,
                printable(text).replace("\n", " "),
            )

    def _note_overflow(self, interaction: Interaction, what: str, characters: int) -> None:
        error = OverflowError(
            f"Its {characters:,} characters do not fit in what is left of max_completion_length and max_seq_length, "
            "so the episode ends. Return less, or raise those limits."
        )
        self._note_error(interaction, what, error)


def as_text(result: object) -> str:
    """What a tool or an environment returned, as the text that the model will read."""
    if not (
        isinstance(result, list)
        and result
        and all(isinstance(x, Mapping) and "type" in x for x in result)
    ):
        return str(result)
    if any(block["type"] == "image" for block in result):
        raise TypeError(
            "The result holds an image, and only a prompt can have those. Return a description in its place."
        )
    is_text = all(block["type"] == "text" and "text" in block for block in result)
    return "".join(str(block["text"]) for block in result) if is_text else str(result)


def own_reward(name: str, kind: type | None = None) -> Callable[..., list[float | None]]:
    """A reward function that hands on the rewards of the environments, or of those of one class."""

    def reward(
        environments: list[Any], environment_rewards: list[float | None], **_: Any
    ) -> list[float | None]:
        pairs = zip(environments, environment_rewards, strict=True)
        return [
            value if kind in (None, type(environment)) else None for environment, value in pairs
        ]

    reward.__name__ = name
    return reward
