"""How to sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fastgrpo.patches.vllm.params import changed_fields

_SET_BY_THE_TRAINER = {"n", "temperature", "max_tokens", "seed"}


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16  # None runs to the model's max_seq_length
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # The sampled token's log-prob is always returned.
    seed: int | None = None
    suppress_tokens: Sequence[int] | None = None  # never sampled; the name is transformers'

    def __post_init__(self) -> None:
        if not (isinstance(self.n, int) and self.n >= 1):
            raise self._invalid("n", "a whole number, at least 1")
        if not 0 <= self.temperature < math.inf:
            raise self._invalid("temperature", "0 or more")
        if not 0 < self.top_p <= 1:
            raise self._invalid("top_p", "above 0 and at most 1")
        if not (isinstance(self.top_k, int) and self.top_k >= -1):
            raise self._invalid("top_k", "a whole number, or 0 to keep every token")
        if not 0 <= self.min_p <= 1:
            raise self._invalid("min_p", "from 0 to 1")
        if not 0 < self.repetition_penalty < math.inf:
            raise self._invalid("repetition_penalty", "above 0")
        if not (self.max_tokens is None or self.max_tokens >= 1):
            raise self._invalid("max_tokens", "at least 1, or None")
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise self._invalid("stop", "one or more non-empty strings")
        if not _are_token_ids(self.suppress_tokens or []):
            raise self._invalid("suppress_tokens", "a list of token ids")
        if self.logprobs:
            raise self._invalid(
                "logprobs", "0 or None: only the sampled token's log-prob is returned"
            )

    @property
    def stop_strings(self) -> Sequence[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    def _invalid(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{name}={getattr(self, name)!r} is not valid. It must be {wanted}.")


def _are_token_ids(values: object) -> bool:
    if not isinstance(values, Sequence):
        return False
    return all(isinstance(value, int) and value >= 0 for value in values)


def as_sampling_params(params: object) -> SamplingParams:
    """Accepts our `SamplingParams` or vLLM's."""
    if isinstance(params, SamplingParams):
        return params
    return SamplingParams(**_changed_fields(params))


def sampling_overrides(params: object) -> dict[str, Any]:
    """What a config's `vllm_sampling_params` changes.

    The group's size and the seed are left out, since the trainer decides them.
    """
    if params is None:
        return {}
    changed = dict(params) if isinstance(params, Mapping) else _changed_fields(params)
    SamplingParams(**changed)  # It raises if a value is not valid.
    return {name: value for name, value in changed.items() if name not in ("n", "seed")}


def _changed_fields(params: object) -> dict[str, Any]:
    defaults = vars(SamplingParams())
    if isinstance(params, SamplingParams):
        return {name: value for name, value in vars(params).items() if value != defaults[name]}
    changed = changed_fields(params)
    if changed is None:
        raise TypeError(
            f"Got a {type(params).__name__} for sampling. Pass one SamplingParams, fastgrpo's or "
            "vLLM's."
        )
    unknown = sorted(changed.keys() - defaults.keys())
    if unknown:
        raise ValueError(
            f"fastgrpo does not implement the sampling setting {unknown[0]!r}. Leave it out."
        )
    return changed


def extra_sampling(generation_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """A config's `generation_kwargs`, checked to be fields that it may set."""
    extra = dict(generation_kwargs or {})
    allowed = {field.name for field in fields(SamplingParams)} - _SET_BY_THE_TRAINER
    unknown = sorted(extra.keys() - allowed)
    if unknown:
        raise ValueError(
            f"generation_kwargs cannot set {unknown[0]!r}. It takes {', '.join(sorted(allowed))}."
        )
    return extra


def sampling_of(settings: Mapping[str, Any], **changes: Any) -> SamplingParams:
    """How a run samples. `settings` are its config's fields, or its job."""
    plain: dict[str, Any] = {
        "temperature": settings.get("temperature", 1.0),
        "top_p": settings.get("top_p", 1.0),
        "top_k": settings.get("top_k") or 0,
        "min_p": settings.get("min_p") or 0.0,
        "repetition_penalty": settings.get("repetition_penalty", 1.0),
        "max_tokens": settings.get("max_completion_length", 512),
    }
    extra = extra_sampling(settings.get("generation_kwargs"))
    overrides = sampling_overrides(settings.get("vllm_sampling_params"))
    return SamplingParams(**plain | extra | overrides | changes)
