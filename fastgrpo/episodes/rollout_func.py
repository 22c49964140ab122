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
from fastgrpo.episodes.types import Message, Prompt, Trajectory
from fastgrpo.policy.policy import Policy
from fastgrpo.util.copies import copied

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


def call_rollout_func(
    function: Callable[..., Any],
    trainer: Any,
    chat: Chat,
    policy: Policy,
    prompts: Sequence[Prompt],
    params: SamplingParams,
) -> list[Trajectory]:
    """As in TRL, the function gets each prompt once for each of its completions, and returns one entry for each."""
    output = function(
        [copy.deepcopy(prompt.content) for prompt in prompts],
        trainer,
        **_columns_for(function, prompts),
    )
    _check_output(output, len(prompts))
    extra = {
        name: values for name, values in output.items() if name not in (*_REQUIRED, "env_mask")
    }
    tokenizer = policy.tokenizer
    endings = {
        *eos_token_ids(policy.model, tokenizer),
        *(params.stop_token_ids or ()),
        tokenizer.pad_token_id,
    }

    args, trajectories = trainer.args, []
    is_masked = args.off_policy_mask_threshold is not None and output["logprobs"] is not None
    for index, prompt in enumerate(prompts):
        prompt_ids, ids = (
            tuple(map(int, output[name][index])) for name in ("prompt_ids", "completion_ids")
        )
        mask = (
            (True,) * len(ids)
            if output.get("env_mask") is None
            else tuple(map(bool, output["env_mask"][index]))
        )
        if (
            not prompt_ids
            or len(mask) != len(ids)
            or len(prompt_ids) + len(ids) > policy.max_seq_length
        ):
            raise ValueError(
                f"Entry {index} from rollout_func has {len(prompt_ids)} prompt tokens, {len(ids)} completion "
                f"tokens and a mask of {len(mask)}. It needs a prompt, a mask as long as the completion, and at "
                f"most max_seq_length={policy.max_seq_length} tokens in all."
            )
        columns = {
            name: values[index] if isinstance(values, list) else values
            for name, values in extra.items()
        }
        source = replace(prompt, columns={**prompt.columns, **columns})
        messages, truncated = _messages(ids, mask, chat), not ids or ids[-1] not in endings
        last_turn = next(
            (i for i in reversed(range(1, len(ids))) if mask[i] and not mask[i - 1]), 0
        )
        opened = chat.open_thought(prompt_ids + ids[:last_turn])
        logprobs = (
            _logprobs(output["logprobs"], index, len(ids))
            if is_corrected(args) or is_masked
            else None
        )
        trajectories.append(
            Trajectory(prompt_ids, ids, mask, source, messages, truncated, logprobs, opened)
        )
    return trajectories


def _columns_for(function: Callable[..., Any], prompts: Sequence[Prompt]) -> dict[str, list[Any]]:
    """After its first two parameters, the function may name columns of the data, or `rows` for all of them."""
    rows = [{"prompt": prompt.content, **prompt.columns} for prompt in prompts]
    asked = {}
    for name, parameter in list(
        inspect.signature(function, follow_wrapped=False).parameters.items()
    )[2:]:
        is_required = parameter.default is parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name == "rows" and (is_required or parameter.default is None):
            asked[name] = copied(rows)
        elif is_required and any(name in row for row in rows):
            asked[name] = [copied(row.get(name)) for row in rows]
        elif is_required:
            raise ValueError(
                f"rollout_func asks for {name!r}, and the data's columns are {list(rows[0])}. Name one of those, or "
                "take `rows` to get them all."
            )
    return asked


def _messages(ids: Sequence[int], mask: Sequence[bool], chat: Chat) -> list[Message]:
    """Each stretch of the model's tokens is a message of the assistant's, and each other one a reply to it."""
    messages = []
    for is_own, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        run = [token for token, _ in pairs]
        role, text = ("assistant", chat.decode(run)) if is_own else ("user", chat.reply_text(run))
        messages += [{"role": role, "content": text}] * bool(is_own or text)
    return messages if any(mask) else [*messages, {"role": "assistant", "content": ""}]


def is_corrected(args: Any) -> bool:
    """Whether a rollout_func's log-probs weight the loss, as an engine's do."""
    return args.use_vllm or args.max_staleness > 0


def _logprobs(
    entries: Sequence[Sequence[float | None]] | None, index: int, count: int
) -> tuple[float, ...]:
    if entries is None or len(entries[index]) != count:
        raise ValueError(
            f"Entry {index} from rollout_func needs a log-prob, or None, for each of its {count} completion tokens. "
            "Return those, or set use_vllm=False and max_staleness=0, which leaves them unread."
        )
    return tuple(math.nan if value is None else float(value) for value in entries[index])


def _check_output(output: object, count: int) -> None:
    if not isinstance(output, Mapping) or any(name not in output for name in _REQUIRED):
        found = (
            f"the keys {list(output)}"
            if isinstance(output, Mapping)
            else f"a {type(output).__name__}"
        )
        raise ValueError(
            f"rollout_func returned {found}. Return a dict with {', '.join(_REQUIRED)}."
        )
    for name, values in output.items():
        if (isinstance(values, list) or name in _REQUIRED[:2]) and len(values) != count:
            raise ValueError(
                f"rollout_func returned {len(values)} entries in {name!r} for {count} prompts. "
                "The prompts are already repeated for their groups, so return one entry for each."
            )
