"""How to sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastgrpo.patches.vllm.params import changed_fields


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
    suppress_tokens: Sequence[int] | None = (
        None  # are never sampled; this one has transformers' name
    )

    def __post_init__(self) -> None:
        rules = {
            "n": (isinstance(self.n, int) and self.n >= 1, "a whole number, at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "top_k": (
                isinstance(self.top_k, int) and self.top_k >= -1,
                "a whole number, or 0 to keep every token",
            ),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "max_tokens": (self.max_tokens is None or self.max_tokens >= 1, "at least 1, or None"),
            "stop": (
                all(isinstance(s, str) and s for s in self.stop_strings),
                "one or more non-empty strings",
            ),
            "suppress_tokens": (_are_token_ids(self.suppress_tokens or []), "a list of token ids"),
            "logprobs": (
                not self.logprobs,
                "0 or None: only the sampled token's log-prob is returned",
            ),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is not valid. It must be {wanted}."
                )

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _are_token_ids(values: object) -> bool:
    return isinstance(values, Sequence) and all(
        isinstance(value, int) and value >= 0 for value in values
    )


def as_sampling_params(params: object) -> SamplingParams:
    """Accepts our `SamplingParams` or vLLM's."""
    return (
        params if isinstance(params, SamplingParams) else SamplingParams(**_changed_fields(params))
    )


def sampling_overrides(params: object) -> dict[str, Any]:
    """What a config's `vllm_sampling_params` changes. The trainer decides the group's size and the seed."""
    changed = (
        dict(params)
        if isinstance(params, Mapping)
        else {}
        if params is None
        else _changed_fields(params)
    )
    SamplingParams(**changed)
    return {name: value for name, value in changed.items() if name not in ("n", "seed")}


def _changed_fields(params: object) -> dict[str, Any]:
    defaults = vars(SamplingParams())
    if isinstance(params, SamplingParams):
        return {name: value for name, value in vars(params).items() if value != defaults[name]}
    changed = changed_fields(params)
    if changed is None:
        raise TypeError(
            f"Got a {type(params).__name__} for sampling. Pass one SamplingParams, fastgrpo's or vLLM's."
        )
    if unknown := sorted(changed.keys() - defaults.keys()):
        raise ValueError(
            f"fastgrpo does not implement the sampling setting {unknown[0]!r}. Leave it out."
        )
    return changed
