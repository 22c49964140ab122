"""Gets completions for prompts, from the model's engine or from the user's `rollout_func`."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastgrpo.model.runtime import Runtime
from fastgrpo.model.tokens import end_of_turn_id
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import eos_token_ids
from fastgrpo.training.types import Attempt, Prompt

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


def with_end_of_turn(
    params: SamplingParams, prompts: Sequence[Prompt], runtime: Runtime, template_kwargs: Mapping[str, Any]
) -> SamplingParams:
    """An answer in a chat also ends where the template ends a turn."""
    if params.ignore_eos or not runtime.tokenizer.chat_template or all(isinstance(p.content, str) for p in prompts):
        return params
    token = end_of_turn_id(runtime.tokenizer, template_kwargs)
    return (
        params if token is None else dataclasses.replace(params, stop_token_ids=[*(params.stop_token_ids or ()), token])
    )


def from_engine(runtime: Runtime, prompts: Sequence[Prompt], params: SamplingParams) -> list[Attempt]:
    groups = runtime.generate([prompt.token_ids for prompt in prompts], params)
    return [
        Attempt(
            group.prompt_ids,
            c.token_ids,
            (True,) * len(c.token_ids),
            prompt,
            c.text,
            c.finish_reason == "length",
            c.logprobs,
        )
        for prompt, group in zip(prompts, groups, strict=True)
        for c in group.completions
    ]


def from_function(
    rollout: Callable[[list[Any]], Mapping[str, Any]],
    runtime: Runtime,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    *,
    with_logprobs: bool,
) -> list[Attempt]:
    """As in TRL, the function gets each prompt once for each of its completions, and returns one entry for each."""
    repeated = [prompt for prompt in prompts for _ in range(params.n)]
    output = rollout([copy.deepcopy(prompt.content) for prompt in repeated])
    _check_output(output, len(repeated))
    extra = {name: values for name, values in output.items() if name not in (*_REQUIRED, "env_mask")}
    endings = {
        *eos_token_ids(runtime.model, runtime.tokenizer),
        *(params.stop_token_ids or ()),
        runtime.tokenizer.pad_token_id,
    }

    attempts = []
    for index, prompt in enumerate(repeated):
        prompt_ids, ids = (tuple(map(int, output[name][index])) for name in ("prompt_ids", "completion_ids"))
        mask = (True,) * len(ids) if output.get("env_mask") is None else tuple(map(bool, output["env_mask"][index]))
        if not prompt_ids or len(mask) != len(ids) or len(prompt_ids) + len(ids) > runtime.max_seq_length:
            raise ValueError(
                f"Entry {index} from rollout_func has {len(prompt_ids)} prompt tokens, {len(ids)} completion tokens "
                f"and a mask of {len(mask)}. It needs a prompt, a mask as long as the completion, and at most "
                f"max_seq_length={runtime.max_seq_length} tokens in all."
            )
        columns = {name: values[index] if isinstance(values, list) else values for name, values in extra.items()}
        source = dataclasses.replace(prompt, columns={**prompt.columns, **columns})
        text = runtime.tokenizer.decode(ids, skip_special_tokens=True)
        logprobs = _logprobs(output["logprobs"], index, len(ids)) if with_logprobs else None
        attempts.append(Attempt(prompt_ids, ids, mask, source, text, not ids or ids[-1] not in endings, logprobs))
    return attempts


def _logprobs(entries: Sequence[Sequence[float | None]] | None, index: int, count: int) -> tuple[float, ...]:
    if entries is None or len(entries[index]) != count:
        raise ValueError(
            f"Entry {index} from rollout_func needs a log-prob, or None, for each of its {count} completion tokens. "
            "Return those, or set use_vllm=False, which leaves them unread."
        )
    return tuple(math.nan if value is None else float(value) for value in entries[index])


def _check_output(output: object, count: int) -> None:
    if not isinstance(output, Mapping) or any(name not in output for name in _REQUIRED):
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(f"rollout_func returned {found}. Return a dict with {', '.join(_REQUIRED)}.")
    for name, values in output.items():
        if (isinstance(values, list) or name in _REQUIRED[:2]) and len(values) != count:
            raise ValueError(
                f"rollout_func returned {len(values)} entries in {name!r} for {count} prompts. "
                "The prompts are already repeated for their groups, so return one entry for each."
            )
