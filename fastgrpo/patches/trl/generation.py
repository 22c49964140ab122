"""Hooks into the places where TRL's `GRPOTrainer` samples completions and shuffles them.

Every release can sample with `model.generate`, while its vLLM code changes monthly. So TRL is
always made to call `generate`, and one of fastgrpo's engines answers that call.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig

from fastgrpo.patches.attributes import is_wrapped, replaced, wrapped
from fastgrpo.patches.stand_in import StandIn
from fastgrpo.patches.trl import modules

_STATE = "_fastgrpo_generation"
_TURN = "_generate_single_turn"
_PLAIN_ARGUMENTS = {"input_ids", "attention_mask", "generation_config"}
_SHUFFLES = ("shuffle_tensor_dict", "shuffle_sequence_dict", "permute_sequence_dict")


class Sampled(NamedTuple):
    rows: Tensor  # what `generate` would return
    token_ids: list[list[int]]
    logprobs: list[list[float]]


# Completes left-padded prompts, given their ids and mask, or returns None to leave them to TRL.
Sampler = Callable[[Tensor, Tensor, GenerationConfig], Sampled | None]


class StopToken(int):
    """The last token of a completion that a stop string, or a stop token, has ended."""


class _EosOrStop(StopToken):
    """An EOS that also equals every `StopToken`.

    TRL calls a completion truncated unless its last token equals an EOS.
    """

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StopToken) or int(self) == other


@dataclass
class _State:
    sampler: Sampler | None = None
    keeps_groups: bool = False
    stands_in_for_vllm: bool = False
    latest: Sampled | None = None


@contextmanager
def seam() -> Iterator[None]:
    modules.skip_on_first_release()
    owner = modules.grpo().GRPOTrainer
    with ExitStack() as stack:
        stack.enter_context(wrapped(owner, "_prepare_inputs", _prepare_inputs))
        if hasattr(owner, _TURN):
            stack.enter_context(wrapped(owner, _TURN, _single_turn))
        yield


def is_applied() -> bool:
    return is_wrapped(modules.grpo().GRPOTrainer._prepare_inputs, _prepare_inputs)


def takes_exact_completions(trainer: Any) -> bool:
    """Whether TRL can take token ids from us.

    If not, it cuts each completion at an EOS, and needs no log-probs from the engine.
    """
    return hasattr(trainer, _TURN)


def attach(trainer: Any, sampler: Sampler | None, *, keeps_groups: bool) -> None:
    setattr(trainer, _STATE, _State(sampler, keeps_groups))


def stand_in_for_vllm(trainer: Any, llm: StandIn, generate: Callable[..., Any]) -> None:
    """Make a trainer that was built without vLLM act as if it had one, with current weights."""
    getattr(trainer, _STATE).stands_in_for_vllm = True
    trainer.use_vllm = True
    trainer.args.use_vllm = True
    trainer.vllm_mode = "colocate"
    trainer._last_loaded_step = -1
    trainer._move_model_to_vllm = _noop
    trainer.llm = llm
    trainer.vllm_generation = StandIn(
        "vllm_generation",
        llm=llm,
        generate=generate,
        sync_weights=_noop,
        sleep=_noop,
        structured_outputs_regex=None,
    )


def _noop(*_: object, **__: object) -> None:
    pass


def _prepare_inputs(
    original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    state = getattr(trainer, _STATE, None) or _State()
    with ExitStack() as stack:
        if state.sampler:
            stack.enter_context(_generate_replaced(trainer, state))
            stack.enter_context(_stops_count_as_eos(trainer))
        if state.keeps_groups:
            stack.enter_context(_without_shuffling())
        return original(trainer, *args, **kwargs)


def _without_shuffling() -> AbstractContextManager[None]:
    def unshuffled(batch: Any, *_: object, **__: object) -> Any:
        return batch

    module = modules.grpo()
    shuffles = {name: unshuffled for name in _SHUFFLES if hasattr(module, name)}
    return replaced(module, **shuffles)


def _stops_count_as_eos(trainer: Any) -> AbstractContextManager[None]:
    ids = getattr(trainer, "eos_token_ids", None)
    if ids:
        return replaced(trainer, eos_token_ids=[_EosOrStop(token) for token in ids])
    if takes_exact_completions(trainer) and isinstance(getattr(trainer, "eos_token_id", None), int):
        return replaced(trainer, eos_token_id=_EosOrStop(trainer.eos_token_id))
    return nullcontext()


def _generate_replaced(trainer: Any, state: _State) -> AbstractContextManager[None]:
    model = trainer.accelerator.unwrap_model(trainer.model)
    return replaced(model, generate=partial(_generate, model.generate, trainer, state))


def _generate(
    original: Callable[..., Any], trainer: Any, state: _State, /, *args: Any, **kwargs: Any
) -> Any:
    """A reward function or a tool may call `generate` too. Only TRL passes the trainer's config."""
    given = dict(kwargs)
    if args:
        given.setdefault("input_ids", args[0])
    is_plain = given.keys() - {"disable_compile", "token_type_ids"} == _PLAIN_ARGUMENTS
    if state.sampler and is_plain and given["generation_config"] is trainer.generation_config:
        state.latest = state.sampler(
            given["input_ids"], given["attention_mask"], trainer.generation_config
        )
        if state.latest:
            return state.latest.rows
    return original(*args, **kwargs)


def _single_turn(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = getattr(trainer, _STATE, None)
    if state is None or state.sampler is None:
        return original(trainer, *args, **kwargs)
    state.latest = None
    with replaced(trainer, use_vllm=False), _generate_replaced(trainer, state):
        result = list(original(trainer, *args, **kwargs))
    latest = getattr(trainer, _STATE).latest
    if latest:
        # The tuple's length varies by release. Its first None stands for the log-probs, and comes
        # right after the completions.
        place = next(index for index, value in enumerate(result) if value is None)
        result[place - 1] = latest.token_ids
        if state.stands_in_for_vllm:
            result[place] = latest.logprobs
    return tuple(result)
