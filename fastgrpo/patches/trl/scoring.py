"""Hooks into the method with which TRL's `GRPOTrainer` computes the log-probs of padded rows."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from fastgrpo.patches.attributes import is_wrapped, replaced, wrapped
from fastgrpo.patches.trl import modules
from fastgrpo.patches.wrappers import logits_to_keep_understood

_METHODS = ("_get_per_token_logps_and_entropies", "_get_per_token_logps")
_UNDERSTOOD = {
    "self",
    "model",
    "input_ids",
    "attention_mask",
    "logits_to_keep",
    "batch_size",
    "compute_entropy",
}
_SCORER = "_fastgrpo_scorer"
# Takes a model, padded ids, their mask and a width. Returns the log-probs and entropies of each row's last `width`
# tokens, or None to leave them to TRL.
ScoreRows = Callable[[nn.Module, Tensor, Tensor, int], tuple[Tensor, Tensor] | None]


def seam() -> AbstractContextManager[None]:
    modules.skip_on_first_release()
    owner = modules.grpo().GRPOTrainer
    return wrapped(owner, _method_name(owner), _score)


def attach(trainer: Any, scorer: ScoreRows | None) -> None:
    setattr(trainer, _SCORER, scorer)


def logprobs(
    trainer: Any, scorer: ScoreRows | None, model: nn.Module, ids: Tensor, mask: Tensor, width: int
) -> Tensor:
    """Call the trainer's own log-prob method, backed by `scorer`, or by TRL's code if that is None."""
    with replaced(trainer, **{_SCORER: scorer}):
        result = getattr(trainer, _method_name(type(trainer)))(model, ids, mask, width)
    return result if isinstance(result, Tensor) else result[0]


def is_applied() -> bool:
    owner = modules.grpo().GRPOTrainer
    return any(is_wrapped(getattr(owner, name, None), _score) for name in _METHODS)


def has_own_loss(trainer: Any) -> bool:
    """Whether a subclass overrides one of the methods that use the log-probs."""
    owner = modules.grpo().GRPOTrainer
    names = ("compute_loss", "_compute_loss", "_prepare_inputs", "_generate_and_score_completions")
    return any(
        getattr(type(trainer), name, None) is not getattr(owner, name, None) for name in names
    )


def _method_name(owner: type) -> str:
    for name in _METHODS:
        if hasattr(owner, name):
            return name
    raise AttributeError(f"TRL's GRPOTrainer has no {' or '.join(_METHODS)}")


def _score(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    signature = inspect.signature(original)
    given = signature.bind(trainer, *args, **kwargs).arguments
    # TRL's own code handles any other argument: images, a sampling mask, a router's loss, or one from a later release.
    others = (value for name, value in given.items() if name not in _UNDERSTOOD)
    wants_more = any(value is not None and value is not False for value in others)
    scores = None
    if (scorer := getattr(trainer, _SCORER, None)) and not wants_more:
        scores = scorer(
            given["model"], given["input_ids"], given["attention_mask"], given["logits_to_keep"]
        )
    if scores is None:
        with logits_to_keep_understood(given["model"]):
            return original(trainer, *args, **kwargs)
    if "compute_entropy" not in signature.parameters:
        return scores[0]
    result: tuple[Tensor | None, ...] = (
        scores[0],
        scores[1] if given.get("compute_entropy") else None,
    )
    return (*result, None) if "compute_aux_loss" in signature.parameters else result
