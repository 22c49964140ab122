"""Samples from our engines, for TRL's padded prompts and for a `rollout_func` that expects vLLM."""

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

# The `generation_kwargs` that an engine can follow: vLLM's names, and those of transformers that
# `_params` reads.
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
    # The engine that is kept between rollouts, if there is one.
    engine: engines.AutoEngine | None = field(default=None, kw_only=True)

    def __call__(self, ids: Tensor, mask: Tensor, config: GenerationConfig) -> Sampled | None:
        prompts = [
            tuple(compress(row_ids, row_mask))
            for row_ids, row_mask in zip(ids.tolist(), mask.tolist(), strict=True)
        ]
        room = self.policy.max_seq_length - max(len(prompt) for prompt in prompts)
        if room < 1 and not self.stands_in_for_vllm:
            return None
        params = self._params(config)
        if not self.exact:  # A row that stopped short for want of room would look finished.
            params = dataclasses.replace(params, max_tokens=min(params.max_tokens or room, room))
        completions = self.complete(prompts, params)

        rows = [_token_ids(completion) for completion in completions]
        padded = _padded(rows, self._end_ids(config), config.pad_token_id, room)
        return Sampled(
            rows=torch.cat([ids, ids.new_tensor(padded)], 1),
            token_ids=rows,
            logprobs=[list(completion.logprobs) for completion in completions],
        )

    def as_vllm(
        self, config: GenerationConfig, prompts: Sequence[Sequence[int]], *_: object, **__: object
    ) -> Any:
        """The result of TRL's `VLLMGeneration.generate`: one completion for each prompt."""
        completions = self.complete([tuple(prompt) for prompt in prompts], self._params(config))
        rows = [_token_ids(completion) for completion in completions]
        # For each position, TRL takes a list of candidates. The only one is the sampled token.
        logprobs = [_each_in_a_list(completion.logprobs) for completion in completions]
        candidates = [_each_in_a_list(row) for row in rows]
        return list(prompts), rows, logprobs, candidates, None

    def complete(self, prompts: list[TokenIds], params: SamplingParams) -> list[Completion]:
        if self.engine is None:
            return [group[0] for group in engines.generate(self.policy, prompts, params)]
        groups = finish_requests(self.engine, prompts, params)
        self.engine.weights_changed()  # They will have, by the next rollout.
        return [group[0] for group in groups]

    @contextmanager
    def keeping_its_engine(self) -> Iterator[None]:
        """Use one engine inside the block, so that its graphs and copies of weights are reused."""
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
        settings["max_tokens"] = config.max_new_tokens
        settings.update(self.overrides)
        # The engine ignores its own EOS tokens, and stops only at those that TRL will recognise.
        stops = []
        if not settings.get("ignore_eos"):
            stops += self._end_ids(config)
        stops += settings.get("stop_token_ids") or ()
        params = SamplingParams(**settings)
        return dataclasses.replace(params, ignore_eos=True, stop_token_ids=stops)

    def _end_ids(self, config: GenerationConfig) -> list[int]:
        ids = config.eos_token_id
        if ids is None:
            ids = self.policy.tokenizer.eos_token_id
        if isinstance(ids, Sequence):
            return list(ids)
        return [ids]


def _token_ids(completion: Completion) -> list[int]:
    *ids, last = completion.token_ids
    if completion.finish_reason == "stop":
        last = StopToken(last)
    return [*ids, last]


def _padded(
    rows: list[list[int]], end_ids: list[int], padding: int | None, room: int
) -> list[list[int]]:
    """Pad completions to one width, as `generate` would.

    After a stop string, only an EOS tells TRL that the rest of a row is padding. So a row that
    lacks an EOS gets one, if it fits.
    """
    width = max(len(row) for row in rows)
    # The longest rows need a place for that EOS too, unless a row is truncated and must get none.
    all_stopped = all(isinstance(row[-1], StopToken) for row in rows)
    longest_lacks_eos = any(len(row) == width and row[-1] not in end_ids for row in rows)
    if width < room and all_stopped and longest_lacks_eos:
        width += 1
    if padding is None:
        padding = end_ids[0]

    padded = []
    for row in rows:
        tokens = list(row)
        if row[-1] not in end_ids:
            tokens += end_ids[:1]
        tokens += [padding] * width
        padded.append(tokens[:width])
    return padded


def _each_in_a_list(values: Sequence[float]) -> list[list[float]]:
    return [[value] for value in values]


def shared_llm(policy: Policy) -> StandIn:
    """A stand-in for `vllm.LLM`, as TRL and rollout functions use it."""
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
    chats: Sequence[Messages] = messages
    if isinstance(messages[0], Mapping):
        chats = [messages]
    prompts = [encode(chat, policy.tokenizer, chat_template_kwargs or {}) for chat in chats]
    return complete(policy, [{"prompt_token_ids": ids} for ids in prompts], sampling_params)
