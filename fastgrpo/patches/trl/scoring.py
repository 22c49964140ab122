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
# Takes a model, padded ids, their mask and a width. Returns the log-probs and entropies of each
# row's last `width` tokens, or None to leave them to TRL.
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
    """Call the trainer's log-prob method, backed by `scorer`, or by TRL's code if that is None."""
    with replaced(trainer, **{_SCORER: scorer}):
        method = getattr(trainer, _method_name(type(trainer)))
        result = method(model, ids, mask, width)
    if isinstance(result, Tensor):
        return result
    return result[0]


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
    scorer = getattr(trainer, _SCORER, None)
    scores = None
    if scorer and not _asks_for_more(given):
        scores = scorer(
            given["model"], given["input_ids"], given["attention_mask"], given["logits_to_keep"]
        )
    if scores is None:
        with logits_to_keep_understood(given["model"]):
            return original(trainer, *args, **kwargs)

    # The method's parameters show what this release expects it to return.
    token_logprobs, all_entropies = scores
    if "compute_entropy" not in signature.parameters:
        return token_logprobs
    entropies = all_entropies if given.get("compute_entropy") else None
    if "compute_aux_loss" in signature.parameters:
        return token_logprobs, entropies, None
    return token_logprobs, entropies


def _asks_for_more(given: dict[str, Any]) -> bool:
    """Whether the call has an argument that only TRL's own code can handle.

    That may be images, a sampling mask, a router's loss, or something from a later release.
    """
    others = [value for name, value in given.items() if name not in _UNDERSTOOD]
    return any(value is not None and value is not False for value in others)
