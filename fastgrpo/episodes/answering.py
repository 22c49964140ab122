"""Samples the reply to one call, for an agent in training and for `fastgrpo serve` alike."""

import json
import secrets
from dataclasses import dataclass, replace
from functools import cached_property

from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import Request, TokenIds
from fastgrpo.episodes.formats import ReplyFormat, Turn
from fastgrpo.episodes.linking import Link, Linker
from fastgrpo.episodes.task import InteractiveTask
from fastgrpo.episodes.transcript import Transcript
from fastgrpo.episodes.types import Branch, Prompt, SampledSequence, Steps
from fastgrpo.server.calls import ApiError, Call, FunctionCall, Message, Outcome, Pending
from fastgrpo.util import thinking
from fastgrpo.util.replies import Reply


@dataclass(frozen=True)
class Answered:
    outcome: Outcome
    reply: Reply
    sequence: SampledSequence  # whose prompt is all that the model read
    link: Link


class CallTask(InteractiveTask):
    """A task whose prompts come as calls."""

    def new_linker(self, most: int) -> Linker:
        return Linker(self.chat, self._max_seq_length, most)

    def sampling_for(self, call: Call, params: SamplingParams) -> SamplingParams:
        """With the call's stop strings, and the token that ends a turn."""
        stop = [*params.stop_strings, *call.stop]
        stop_tokens = list(params.stop_token_ids or ())
        end_of_turn = self.chat.end_of_turn
        if end_of_turn is not None and end_of_turn not in stop_tokens:
            stop_tokens.append(end_of_turn)
        return replace(params, stop=stop or None, stop_token_ids=stop_tokens)

    def check_tools(self, call: Call) -> None:
        if call.tools and isinstance(self._tool_format, ValueError):
            reason = str(self._tool_format).partition(". ")[0]
            message = f"{reason}. Leave out tools, or use a model such as Qwen3."
            raise ApiError(message, param="tools", code="unsupported_parameter")

    def answer(self, pending: Pending, request: Request, linker: Linker) -> Branch:
        """Its result is an `Answered`, whose outcome the caller has yet to send."""
        call = pending.call
        transcript = Transcript(
            Prompt("", request.prompt_ids, {}),
            request,
            chat=self.chat,
            reply_format=self._format_with_calls if call.tools else self.format,
            settings=self.settings,
            max_seq_length=self._max_seq_length,
        )
        stream = _Stream(pending, request, transcript.format)
        # Until a turn has ended, a tool call or a channel cannot be told from its text.
        is_gradual = call.is_streamed and type(transcript.format) is ReplyFormat
        steps = _answer(call, transcript, stream, linker)
        return Branch(steps, stream.add_tokens if is_gradual else None)

    @cached_property
    def _tool_format(self) -> ReplyFormat | ValueError:
        try:
            return self._format_with_calls
        except ValueError as error:
            return error


class _Stream:
    """Sends a streamed call its text, as far as that is sure to be part of the answer."""

    def __init__(self, pending: Pending, request: Request, reply_format: ReplyFormat) -> None:
        self._pending = pending
        self._context = request.prompt_ids
        self._format = reply_format
        self._opened = reply_format.opened_by(request.prompt_ids)
        self._marks = [*request.params.stop_strings, *thinking.ALL_TAGS]
        self._sent = ""
        if pending.call.is_streamed:
            pending.send("")

    def add_tokens(self, all_ids: TokenIds) -> None:
        ids = all_ids[len(self._context) :]
        text = self._format.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        for mark in self._marks:
            text = _without_the_start_of(mark, text)
        answer = self._format.parse(Turn(self._context, ids, text, self._opened)).answer
        if answer.startswith(self._sent):
            self.send_up_to(answer)

    def send_up_to(self, answer: str) -> None:
        """If what was sent has turned out to be a thought, the whole answer follows it."""
        piece = answer.removeprefix(self._sent)
        self._sent = answer
        if piece and self._pending.call.is_streamed:
            self._pending.send(piece)


def _without_the_start_of(mark: str, text: str) -> str:
    for length in range(len(mark) - 1, 0, -1):
        if text.endswith(mark[:length]):
            return text[:-length]
    return text


def _answer(call: Call, transcript: Transcript, stream: _Stream, linker: Linker) -> Steps[Answered]:
    reply = yield from transcript.take_turn(call.tools)
    (sequence,) = transcript.trajectory().sequences
    content = reply.answer
    for stop in call.stop:  # A format with tools reads the tokens, which go on to the stop's end.
        content = content.partition(stop)[0].rstrip()

    calls = []
    own_ids = {}
    written = reply.message.get("tool_calls", [])
    for each in written if call.allows_several_tool_calls else written[:1]:
        function = each["function"]
        arguments = json.dumps(function["arguments"], default=str)
        # A model's own ids may repeat. Mistral's templates take nine letters and digits.
        calls.append(FunctionCall(secrets.token_hex(5)[:9], function["name"], arguments))
        if "id" in each:
            own_ids[calls[-1].id] = each["id"]

    message = Message("assistant", content, reply.thought, calls)
    link = Link(sequence.prompt_ids + sequence.completion_ids, len(call.messages) + 1, own_ids)
    linker.remember(call, message, link)
    stream.send_up_to(content)
    outcome = Outcome(
        message,
        is_cut=transcript.truncated,
        prompt_tokens=len(sequence.prompt_ids),
        completion_tokens=len(sequence.completion_ids),
    )
    return Answered(outcome, reply, sequence, link)
