"""Calls the user's `rollout_func`, and turns what it returns into trajectories."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.rows import eos_token_ids
from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.formats import ReplyFormat, Turn
from fastgrpo.episodes.types import Logprobs, Message, Prompt, SampledSequence, Trajectory
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.util.copies import copied
from fastgrpo.util.replies import Reply

_TOKENS = ("prompt_ids", "completion_ids")
_REQUIRED = (*_TOKENS, "logprobs")


def call_rollout_func(
    function: Callable[..., Any],
    trainer: Any,
    chat: Chat,
    policy: Policy,
    prompts: Sequence[Prompt],
    params: SamplingParams,
) -> list[Trajectory]:
    """As in TRL, the function gets a prompt for each completion, and returns an entry for each."""
    contents = [copy.deepcopy(prompt.content) for prompt in prompts]
    output = function(contents, trainer, **_columns_for(function, prompts))
    _check_output(output, len(prompts))

    endings = {
        *eos_token_ids(policy.model, policy.tokenizer),
        *(params.stop_token_ids or ()),
        policy.tokenizer.pad_token_id,
    }
    masks_off_policy = trainer.args.off_policy_mask_threshold is not None
    has_logprobs = output["logprobs"] is not None
    reads_logprobs = is_corrected(trainer.args) or (masks_off_policy and has_logprobs)
    reply_format = ReplyFormat(chat)

    trajectories = []
    for index, prompt in enumerate(prompts):
        sequence = _sequence(output, index, policy, reads_logprobs=reads_logprobs)
        messages, replies = _conversation(sequence, chat, reply_format)
        columns = {**prompt.columns, **_extra_columns(output, index)}
        ids = sequence.completion_ids
        trajectory = Trajectory(
            prompt=replace(prompt, columns=columns),
            messages=messages,
            replies=replies,
            sequences=[sequence],
            truncated=not ids or ids[-1] not in endings,
        )
        trajectories.append(trajectory)
    return trajectories


def is_corrected(args: TrainingSettings) -> bool:
    """Whether a rollout_func's log-probs weight the loss, as an engine's do."""
    return args.use_vllm or args.max_staleness > 0


def _columns_for(function: Callable[..., Any], prompts: Sequence[Prompt]) -> dict[str, list[Any]]:
    """After its first two parameters, the function may name columns, or `rows` for all of them."""
    rows = [{"prompt": prompt.content, **prompt.columns} for prompt in prompts]
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    asked = {}
    for parameter in parameters[2:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        name = parameter.name
        is_required = parameter.default is parameter.empty
        if name == "rows" and (is_required or parameter.default is None):
            asked[name] = copied(rows)
        elif is_required and any(name in row for row in rows):
            asked[name] = [copied(row.get(name)) for row in rows]
        elif is_required:
            raise ValueError(
                f"rollout_func asks for {name!r}, and the data's columns are {list(rows[0])}. "
                "Name one of those, or take `rows` to get them all."
            )
    return asked


def _check_output(output: object, count: int) -> None:
    advice = f"Return a dict with {', '.join(_REQUIRED)}."
    if not isinstance(output, Mapping):
        raise ValueError(f"rollout_func returned a {type(output).__name__}. {advice}")
    if any(name not in output for name in _REQUIRED):
        raise ValueError(f"rollout_func returned the keys {list(output)}. {advice}")
    for name, values in output.items():
        if (isinstance(values, list) or name in _TOKENS) and len(values) != count:
            raise ValueError(
                f"rollout_func returned {len(values)} entries in {name!r} for {count} prompts. "
                "The prompts are already repeated for their groups, so return one entry for each."
            )


def _sequence(
    output: Mapping[str, Any], index: int, policy: Policy, *, reads_logprobs: bool
) -> SampledSequence:
    prompt_ids = tuple(map(int, output["prompt_ids"][index]))
    ids = tuple(map(int, output["completion_ids"][index]))
    mask = (True,) * len(ids)
    if output.get("env_mask") is not None:
        mask = tuple(map(bool, output["env_mask"][index]))
    is_too_long = len(prompt_ids) + len(ids) > policy.max_seq_length
    if not prompt_ids or len(mask) != len(ids) or is_too_long:
        raise ValueError(
            f"Entry {index} from rollout_func has {len(prompt_ids)} prompt tokens, {len(ids)} "
            f"completion tokens and a mask of {len(mask)}. It needs a prompt, a mask as long as "
            f"the completion, and at most max_seq_length={policy.max_seq_length} tokens in all."
        )
    logprobs = _logprobs(output["logprobs"], index, len(ids)) if reads_logprobs else None
    return SampledSequence(prompt_ids, ids, mask, logprobs, versions=(policy.version,) * len(ids))


def _logprobs(entries: Sequence[Sequence[float | None]] | None, index: int, count: int) -> Logprobs:
    if entries is None or len(entries[index]) != count:
        raise ValueError(
            f"Entry {index} from rollout_func needs a log-prob, or None, for each of its {count} "
            "completion tokens. Return those, or set use_vllm=False and max_staleness=0, which "
            "leaves them unread."
        )
    return tuple(math.nan if value is None else float(value) for value in entries[index])


def _extra_columns(output: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The output's other keys go to the reward functions. A list has a value for each entry."""
    columns = {}
    for name, values in output.items():
        if name not in (*_REQUIRED, "env_mask"):
            columns[name] = values[index] if isinstance(values, list) else values
    return columns


def _conversation(
    sequence: SampledSequence, chat: Chat, reply_format: ReplyFormat
) -> tuple[list[Message], list[Reply]]:
    """Each stretch of the model's tokens is a turn, and each other stretch a user's message."""
    messages: list[Message] = []
    replies: list[Reply] = []

    def add_turn(context: tuple[int, ...], ids: tuple[int, ...]) -> None:
        turn = Turn(context, ids, reply_format.decode(ids), reply_format.opened_by(context))
        reply = reply_format.parse(turn)
        replies.append(reply)
        messages.append(reply.message)

    start = 0
    for is_own, run in groupby(sequence.mask):
        stop = start + len(list(run))
        ids = sequence.completion_ids[start:stop]
        if is_own:
            add_turn(sequence.prompt_ids + sequence.completion_ids[:start], ids)
        else:
            text = chat.text_between_turns(ids)
            if text:
                messages.append({"role": "user", "content": text})
        start = stop
    if not replies:  # Reward functions count on a message of the assistant's.
        add_turn(sequence.prompt_ids, ())
    return messages, replies
