"""Rehearses a TRL trainer with our engine and our scoring, and keeps whichever of them pass.

The rehearsal tests only the calls that the installed release makes. So its engine and its scorer
give scripted answers, and it takes milliseconds. The numbers have self-checks of their own.
"""

from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.types import Completion, TokenIds
from fastgrpo.kernels.selfcheck import NotNeeded, try_to_start
from fastgrpo.patches.trl import TESTED_RELEASE, generation, rehearsal, scoring
from fastgrpo.trl_bridge import coverage
from fastgrpo.trl_bridge.sampler import TrlSampler, shared_llm

_PATH = "the rehearsal of TRL's calls"


class TrlReleaseError(RuntimeError):
    """The installed TRL has changed in a way that this run cannot do without."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"fastgrpo cannot serve this run on TRL {metadata.version('trl')}: {cause}. "
            f'Run `pip install "trl=={TESTED_RELEASE}.*"`, '
            "or import GRPOConfig and GRPOTrainer from fastgrpo."
        )


@dataclass(frozen=True)
class Seams:
    """What takes the place of TRL's own code."""

    sampler: TrlSampler | None = None
    scorer: scoring.ScoreRows | None = None
    keeps_groups: bool = False

    def attach(self, trainer: Any) -> None:
        sampler = self.sampler
        scoring.attach(trainer, self.scorer)
        generation.attach(trainer, sampler, keeps_groups=self.keeps_groups)
        if sampler and sampler.stands_in_for_vllm:
            as_vllm = partial(sampler.as_vllm, trainer.generation_config)
            generation.stand_in_for_vllm(trainer, shared_llm(sampler.policy), as_vllm)

    @property
    def stands_in_for_vllm(self) -> bool:
        return self.sampler is not None and self.sampler.stands_in_for_vllm


def rehearsed(trainer: Any, wanted: Seams) -> Seams:
    """As much of `wanted` as works. If that is less than all, a notice says so."""
    failure = _failure(trainer, wanted)
    if failure is None:
        _record_outcome(None)
        return wanted

    chosen = _first_that_works(trainer, _fallbacks(wanted))
    if chosen is None:
        chosen = Seams()
        if repr(_failure(trainer, chosen)) == repr(failure):
            _record_outcome(NotNeeded(f"TRL's own code fails it too, with {failure!r}"))
            return wanted

    _check_run_is_unchanged(trainer, wanted, chosen, failure)
    _record_outcome(failure, fallback=_what_trl_does(wanted, chosen))
    return chosen


def _first_that_works(trainer: Any, candidates: list[Seams]) -> Seams | None:
    for seams in candidates:
        if _failure(trainer, seams) is None:
            return seams
    return None


def _check_run_is_unchanged(trainer: Any, wanted: Seams, chosen: Seams, failure: Exception) -> None:
    """Raise an error if falling back to `chosen` would cost more than speed."""
    cause = f"{type(failure).__name__}: {failure}"
    if wanted.sampler and wanted.sampler.overrides and chosen.sampler is None:
        names = ", ".join(wanted.sampler.overrides)
        raise TrlReleaseError(
            f"only its engines follow {names}, and they failed a rehearsal ({cause})"
        ) from failure
    loses_vllm = wanted.stands_in_for_vllm and not chosen.stands_in_for_vllm
    if loses_vllm and rehearsal.has_rollout_func(trainer):
        raise TrlReleaseError(
            f"the vLLM that it gives to rollout_func failed a rehearsal ({cause})"
        ) from failure


def _record_outcome(error: Exception | None, fallback: str = "") -> None:
    """Report the rehearsal as a self-check, so that `doctor` lists it and a failure warns."""

    def outcome() -> None:
        if error is not None:
            raise error

    try_to_start(_PATH, outcome, fallback=fallback)


def _fallbacks(wanted: Seams) -> list[Seams]:
    """What to try in place of `wanted`, fastest first."""
    samplers = [wanted.sampler, None]
    if wanted.sampler and wanted.stands_in_for_vllm:
        samplers.insert(1, replace(wanted.sampler, stands_in_for_vllm=False))
    candidates = []
    for sampler in samplers:
        if wanted.scorer:
            candidates.append(Seams(sampler, wanted.scorer, wanted.keeps_groups))
        candidates.append(Seams(sampler))
    return candidates[1:-1]  # The first is `wanted`, and the last is plain TRL.


def _what_trl_does(wanted: Seams, chosen: Seams) -> str:
    parts = []
    if chosen.sampler is None:
        parts.append("TRL's own generation")
    elif wanted.stands_in_for_vllm and not chosen.stands_in_for_vllm:
        parts.append(
            "the same engine with use_vllm=False, and so without TRL's correction for vLLM,"
        )
    if wanted.scorer and chosen.scorer is None:
        parts.append("TRL's own scoring")
    return " and ".join(parts)


def _failure(trainer: Any, seams: Seams) -> Exception | None:
    try:
        _rehearse(trainer, seams, training=True)
        if trainer.eval_dataset is not None:
            _rehearse(trainer, seams, training=False)
    except Exception as error:  # noqa: BLE001  (Whatever it is, it is reported.)
        return error
    return None


def _rehearse(trainer: Any, seams: Seams, *, training: bool) -> None:
    completion = _completion(trainer)
    sampler = None
    if seams.sampler:
        sampler = _ScriptedSampler(**vars(seams.sampler), completion=tuple(completion))
    scorer = _ScriptedScorer() if seams.scorer else None
    double = rehearsal.double_of(trainer, completion)
    Seams(sampler, scorer, seams.keeps_groups).attach(double)
    inputs = rehearsal.run_one_batch(double, training=training)

    if sampler and not rehearsal.has_rollout_func(trainer):
        if not sampler.calls:
            raise ValueError("TRL no longer samples by the call that fastgrpo answers")
        if not any(_begins_each_row(completion, value) for value in inputs.values()):
            raise ValueError("the engine's tokens did not reach TRL's loss")
    if scorer and not scorer.calls and coverage.has_usual_loss(double):
        raise ValueError("TRL no longer scores by the call that fastgrpo answers")


def _completion(trainer: Any) -> list[int]:
    """One ordinary token, and an EOS."""
    tokenizer = trainer.processing_class
    special = tokenizer.all_special_ids
    ordinary = (token for token in range(len(tokenizer)) if token not in special)
    return [next(ordinary), tokenizer.eos_token_id]


def _begins_each_row(tokens: list[int], rows: object) -> bool:
    if not isinstance(rows, Tensor) or rows.ndim != 2:
        return False
    return all(row[: len(tokens)] == tokens for row in rows.tolist())


@dataclass
class _ScriptedSampler(TrlSampler):
    completion: TokenIds
    calls: int = 0

    def complete(self, prompts: list[TokenIds], params: SamplingParams) -> list[Completion]:
        self.calls += 1
        logprobs = (0.0,) * len(self.completion)
        return [
            Completion(index, self.completion, "", logprobs, "stop", None)
            for index in range(len(prompts))
        ]


@dataclass
class _ScriptedScorer:
    calls: int = 0

    def __call__(
        self, model: nn.Module, ids: Tensor, mask: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        self.calls += 1
        zeros = torch.zeros(len(ids), width, device=ids.device)
        return zeros, zeros
