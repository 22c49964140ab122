"""The model's engine, for TRL's padded prompts and for a `rollout_func` that expects vLLM."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from fastgrpo.engine.base import finish_requests
from fastgrpo.engine.outputs import RequestOutput
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import Completion, TokenIds
from fastgrpo.methods import PromptInput, complete
from fastgrpo.patches.stand_in import StandIn
from fastgrpo.patches.trl.generation import Sampled, StopToken
from fastgrpo.policy import engines
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.tokens import Messages, encode

# The `generation_kwargs` that an engine can follow: vLLM's names, and those of transformers that `_params` reads.
OUR_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} - {"n", "seed"}
THEIR_NAMES = {
    "max_new_tokens",
    "eos_token_id",
    "pad_token_id",
    "bos_token_id",
    "cache_implementation",
    "use_cache",
}


@dataclass
class TrlSampler:
    policy: Policy
    overrides: Mapping[str, Any]
    exact: bool  # whether TRL will take each completion as it is, and not look for its end
    stands_in_for_vllm: bool  # If so, TRL counts on the engine's log-probs.
    engine: engines.AutoEngine | None = field(
        default=None, kw_only=True
    )  # if one is kept between rollouts

    def __call__(self, ids: Tensor, mask: Tensor, config: GenerationConfig) -> Sampled | None:
        prompts = [tuple(compress(*row)) for row in zip(ids.tolist(), mask.tolist(), strict=True)]
        room = self.policy.max_seq_length - max(map(len, prompts))
        if room < 1 and not self.stands_in_for_vllm:
            return None
        params = self._params(config)
        if not self.exact:  # A row that stopped short for want of room would look finished.
            params = dataclasses.replace(params, max_tokens=min(params.max_tokens or room, room))
        completions = self.complete(prompts, params)

        rows, ends = list(map(_token_ids, completions)), self._end_ids(config)
        width = max(map(len, rows))
        # The longest rows need room for an EOS too, unless one of them is truncated and so must get none.
        if width < room and all(isinstance(row[-1], StopToken) for row in rows):
            width += any(len(row) == width and row[-1] not in ends for row in rows)
        padding = ends[0] if config.pad_token_id is None else config.pad_token_id
        # After a stop string, only an EOS tells TRL that the rest is padding.
        padded = [
            [*row, *ends[:1] * (row[-1] not in ends), *[padding] * width][:width] for row in rows
        ]
        return Sampled(
            torch.cat([ids, ids.new_tensor(padded)], 1),
            rows,
            [list(c.logprobs) for c in completions],
        )

    def as_vllm(
        self, config: GenerationConfig, prompts: Sequence[Sequence[int]], *_: object, **__: object
    ) -> Any:
        """The result of TRL's `VLLMGeneration.generate`: one completion for each prompt."""
        completions = self.complete([tuple(prompt) for prompt in prompts], self._params(config))
        rows = list(map(_token_ids, completions))
        logprobs = [[[logprob] for logprob in completion.logprobs] for completion in completions]
        return list(prompts), rows, logprobs, [[[token] for token in row] for row in rows], None

    def complete(self, prompts: list[TokenIds], params: SamplingParams) -> list[Completion]:
        if self.engine is None:
            return [group[0] for group in engines.generate(self.policy, prompts, params)]
        groups = finish_requests(self.engine, prompts, params)
        self.engine.weights_changed()  # They will have, by the next rollout.
        return [group[0] for group in groups]

    @contextmanager
    def keeping_its_engine(self) -> Iterator[None]:
        """So that its CUDA graphs and its copies of weights are made once, and not for every rollout."""
        self.engine = engines.AutoEngine(self.policy)
        try:
            with self.engine:
                yield
        finally:
            self.engine = None

    def _params(self, config: GenerationConfig) -> SamplingParams:
        settings: dict[str, Any] = {
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k,
            "min_p": config.min_p,
            "repetition_penalty": config.repetition_penalty,
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        settings |= {"max_tokens": config.max_new_tokens} | dict(self.overrides)
        # Only the ends that TRL will recognise.
        ends = [] if settings.get("ignore_eos") else self._end_ids(config)
        stops = [*ends, *(settings.get("stop_token_ids") or ())]
        return dataclasses.replace(
            SamplingParams(**settings), ignore_eos=True, stop_token_ids=stops
        )

    def _end_ids(self, config: GenerationConfig) -> list[int]:
        ids = (
            self.policy.tokenizer.eos_token_id
            if config.eos_token_id is None
            else config.eos_token_id
        )
        return list(ids) if isinstance(ids, Sequence) else [ids]


def _token_ids(completion: Completion) -> list[int]:
    *ids, last = completion.token_ids
    return [*ids, StopToken(last) if completion.finish_reason == "stop" else last]


def shared_llm(policy: Policy) -> StandIn:
    """For `vllm.LLM`, as TRL and rollout functions use it."""
    model_config = StandIn("llm.llm_engine.model_config", max_model_len=policy.max_seq_length)
    return StandIn(
        "llm",
        generate=partial(_generate, policy),
        chat=partial(_chat, policy),
        llm_engine=StandIn("llm.llm_engine", model_config=model_config),
    )


def _generate(
    policy: Policy,
    prompts: PromptInput | Sequence[PromptInput],
    sampling_params: object = None,
    use_tqdm: bool = False,
) -> list[RequestOutput]:
    return complete(policy, prompts, sampling_params)


def _chat(
    policy: Policy,
    messages: Any,
    sampling_params: object = None,
    use_tqdm: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[RequestOutput]:
    chats: Sequence[Messages] = [messages] if isinstance(messages[0], Mapping) else messages
    prompts = (encode(chat, policy.tokenizer, chat_template_kwargs or {}) for chat in chats)
    return complete(policy, [{"prompt_token_ids": ids} for ids in prompts], sampling_params)
