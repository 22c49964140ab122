"""Computes the log-probs of completions, in micro-batches that fit in memory. Both trainers score through it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels.out_of_memory import OutOfMemoryGuard
from fastgrpo.kernels.torch_settings import without_cudnn_attention
from fastgrpo.layers import forward, fusing
from fastgrpo.layers.activations import Keep
from fastgrpo.patches.checkpointing import checkpointed
from fastgrpo.patches.experts import router_loss
from fastgrpo.patches.rotary import longest_short_row
from fastgrpo.policy import engines, fast_paths, memory, packing
from fastgrpo.policy.heads import (
    FusedPrediction,
    PartitionedPrediction,
    PlainPrediction,
    Prediction,
)
from fastgrpo.policy.memory import measuring
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.packing import AnySequence, TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.threads import THREADS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MicroBatch(Generic[AnySequence]):
    sequences: Sequence[AnySequence]
    keep: Keep = Keep.ALL  # which activations are stored for the backward pass
    can_shrink: bool = False  # whether splitting it, or storing less, would take less memory
    fits: bool = True  # by the plan. One sequence alone may not, and is tried all the same.


class Scores(NamedTuple):
    """One value for each scored token of a micro-batch."""

    logprobs: Tensor
    entropy: Tensor
    exact_kl: Tensor | None
    router_loss: Tensor | None = None  # one number for the whole micro-batch


@dataclass
class Attempt(OutOfMemoryGuard, Generic[AnySequence]):
    micro_batches: list[MicroBatch[AnySequence]]


@dataclass
class Scorer:
    policy: Policy
    checkpointing: memory.Checkpointing = None
    max_tokens: int | None = None  # in a micro-batch, if the user has set that
    _token_cap: int = sys.maxsize  # half of the smallest micro-batch that ran out of memory
    _latest: MicroBatch[Any] | None = None
    _needs_engines_memory: bool = (
        False  # True once a micro-batch has run out of memory beside a paused engine
    )

    def micro_batches(
        self, sequences: Sequence[AnySequence], at_once: bool = False
    ) -> list[MicroBatch[AnySequence]]:
        """With `at_once`, the caller makes one loss of them all, so all their activations must fit together."""
        policy, device = self.policy, self.policy.device
        held = engines.held_bytes(policy)
        # Checkpointing asks for a low peak. A CPU has no graphs to lose, so an idle engine is cheap to start again.
        saves_memory = (
            self.checkpointing and device.type == "cpu" and not engines.has_unfinished_rows(policy)
        )
        if held and not (self._needs_engines_memory or saves_memory):
            batches = self.beside_engine(
                sequences, memory.usable_bytes(device), held, at_once=at_once
            )
            if batches is not None:
                return batches
        if held:
            engines.release(policy)
        return self.cut(sequences, memory.usable_bytes(device), at_once=at_once)

    def beside_engine(
        self, sequences: Sequence[AnySequence], room: int, held: int, *, at_once: bool = False
    ) -> list[MicroBatch[AnySequence]] | None:
        """The micro-batches for `room` bytes, or None if the update needs the `held` bytes of a paused engine too.

        On a GPU a released engine must copy its weights and capture its graphs again, which costs more than smaller
        micro-batches do. So it stays unless it makes the update recompute. On a CPU it must change nothing.
        """
        device = self.policy.device
        alone = self.cut(sequences, room + memory.usable(held, device), at_once=at_once)
        if (
            torch.is_grad_enabled()
        ):  # An optimizer step that runs out of memory cannot be tried again.
            room -= memory.optimizer_bytes(self.policy.model)
        if room <= 0:
            return None
        beside = self.cut(sequences, room, at_once=at_once)
        if device.type == "cpu":
            stays = beside == alone
        else:
            stays = all(batch.fits for batch in beside) and _recomputed_rows(
                beside
            ) <= _recomputed_rows(alone)
        return beside if stays else None

    def cut(
        self, sequences: Sequence[AnySequence], room: int, *, at_once: bool = False
    ) -> list[MicroBatch[AnySequence]]:
        trains = torch.is_grad_enabled()
        packed = fast_paths.packs(self.policy)
        plan = self.plan(self.checkpointing if trains else True, room).at_most(self._token_cap)
        limit = self.max_tokens and min(self.max_tokens, self._token_cap)
        whole = packing.token_cost(sequences, packed=packed) if at_once else 0
        kind = partial(
            packing.length_kind, longest_short_row=longest_short_row(self.policy.model.config)
        )
        batches = []
        for _, alike in groupby(sequences, kind):
            for part in plan.batches(list(alike), packed=packed, limit=limit):
                tokens = packing.token_cost(part, packed=packed)
                if trains:
                    tokens = max(tokens, whole)
                keep = plan.keep(tokens)
                can_shrink = len(part) > 1 or keep is not plan.leanest
                batches.append(
                    MicroBatch(
                        part, keep if trains else Keep.ALL, can_shrink, tokens <= plan.most_tokens
                    )
                )
        return batches

    def attempts(self, sequences: Sequence[AnySequence]) -> Iterator[Attempt[AnySequence]]:
        """Score an attempt's micro-batches inside `with attempt:`. If memory runs out, another follows.

        That one has the memory of a paused engine too or, if there is none to take, smaller micro-batches.
        """
        while True:
            yield (attempt := Attempt(self.micro_batches(sequences)))
            if not attempt.ran_out():
                return
            assert self._latest is not None
            if (
                torch.is_grad_enabled()
            ):  # A backward pass that fails has added part of its gradient.
                self.policy.model.zero_grad()
            if engines.held_bytes(self.policy):
                self._needs_engines_memory = True
                logger.warning(
                    "fastgrpo: the update ran out of memory. Trying again, with the KV cache freed for it."
                )
                continue
            if not self._latest.can_shrink:
                raise MemoryError(self._advice(self._latest))
            tokens = packing.token_cost(
                self._latest.sequences, packed=fast_paths.packs(self.policy)
            )
            self._token_cap = tokens // 2
            logger.warning(
                "fastgrpo: a micro-batch of %d tokens ran out of memory. Trying again with at most %d, "
                "which gives the same gradient.",
                tokens,
                self._token_cap,
            )

    def score(
        self,
        batch: MicroBatch[AnySequence],
        temperature: float,
        kl_to: Reference | None = None,
        *,
        trains_entropy: bool = False,
        balances_experts: bool = False,
    ) -> Scores:
        """The entropy has a gradient only with `trains_entropy`, which takes another pass through the head."""
        if self._latest is None:
            fast_paths.warn_of_foreign_patches(self.policy)
        THREADS.adjust()
        self._latest, policy = batch, self.policy
        sequences = (
            [*map(_with_last_token_run, batch.sequences)] if balances_experts else batch.sequences
        )
        rows = (packing.pack if fast_paths.packs(policy) else packing.pad)(sequences, policy.device)
        reference = None
        if kl_to is not None:
            with torch.no_grad(), policy.evaluating(), kl_to.applied(), policy.autocast():
                reference = predict(policy, rows.inputs, temperature)
        with policy.autocast(), ExitStack() as stack:
            balance = (
                stack.enter_context(router_loss(policy.model, rows.repeats()))
                if balances_experts
                else []
            )
            prediction = predict(
                policy, replace(rows.inputs, asks_routers=balances_experts), temperature, batch.keep
            )
            logprobs, entropy = map(rows.per_token, prediction.logprobs(rows.targets))
            entropy = rows.per_token(prediction.entropy()) if trains_entropy else entropy
            kl = None if reference is None else rows.per_token(prediction.kl(reference))
            return Scores(logprobs, entropy, kl, balance.pop() if balances_experts else None)

    def logprobs(
        self,
        sequences: Sequence[TokenSequence],
        temperature: float,
        reference: Reference | None = None,
    ) -> list[tuple[float, ...]]:
        """Each sequence's log-probs as plain numbers, by the model or by its `reference`."""
        with reference.applied() if reference else nullcontext():
            return self._without_gradient("logprobs", sequences, temperature)

    def entropies(
        self, sequences: Sequence[TokenSequence], temperature: float
    ) -> list[tuple[float, ...]]:
        return self._without_gradient("entropy", sequences, temperature)

    def _without_gradient(
        self, name: str, sequences: Sequence[TokenSequence], temperature: float
    ) -> list[tuple[float, ...]]:
        with torch.no_grad(), self.policy.evaluating():
            for attempt in self.attempts(sequences):
                with attempt:
                    parts = [
                        getattr(self.score(batch, temperature), name).tolist()
                        for batch in attempt.micro_batches
                    ]
        values = chain.from_iterable(parts)
        return [tuple(islice(values, sequence.scored)) for sequence in sequences]

    def plan(
        self, checkpointing: memory.Checkpointing, room: int | None = None
    ) -> memory.UpdatePlan:
        """For `room` bytes or, by default, for the memory that is free now."""
        sizes, device = self.footprint, self.policy.device
        room = memory.usable_bytes(device) if room is None else room
        return memory.plan_update(sizes, memory.kind_of(device), room, checkpointing)

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.policy)

    def _advice(self, batch: MicroBatch[Any]) -> str:
        (sequence,) = batch.sequences
        could_offload = self.checkpointing is True and self.policy.device.type == "cuda"
        checkpointing = "use_gradient_checkpointing='auto', " * (
            could_offload or self.checkpointing is False
        )
        return (
            f"One sequence alone, a prompt of {len(sequence.prompt_ids):,} tokens and a completion of "
            f"{len(sequence.completion_ids):,}, does not fit in memory for the update. Lower max_completion_length or "
            f"max_prompt_length, or load with {checkpointing}load_in_4bit=True or a smaller model. "
            "`fastgrpo plan` says what fits."
        )


def _recomputed_rows(batches: Sequence[MicroBatch[Any]]) -> int:
    return sum(len(batch.sequences) for batch in batches if batch.keep.recomputes)


def _with_last_token_run(sequence: TokenSequence) -> TokenSequence:
    """The last token predicts nothing, so it is usually left out. TRL counts it in the routers' loss."""
    return TokenSequence(
        sequence.prompt_ids, (*sequence.completion_ids, 0), (*sequence.mask, False)
    )


def predict(
    policy: Policy, inputs: forward.ModelInput, temperature: float, keep: Keep = Keep.ALL
) -> Prediction:
    """One forward pass, on the fast paths that work. Call it, and the result's methods, under `policy.autocast`."""
    model, fuses_head = policy.model, fast_paths.fuses_head(policy)
    inputs = forward.with_images(model, inputs)
    forwards = (
        fusing.for_sequences(model, stores=keep is Keep.ALL)
        if fast_paths.fuses_layers(policy)
        else {}
    )

    @contextmanager
    def while_recomputing() -> Iterator[None]:
        with forward.routed(model, inputs), fusing.swapped(forwards), without_cudnn_attention():
            yield

    with (
        checkpointed(
            model, while_recomputing, recompute=keep.recomputes, on_host=keep is Keep.INPUT_ON_HOST
        ),
        fusing.swapped(forwards),
        without_cudnn_attention(),
    ):
        if not fuses_head:
            return PlainPrediction.of(forward.logits(model, inputs), temperature)
        kind = PartitionedPrediction if policy.partitioned else FusedPrediction
        return kind.of(model, forward.hidden_states(model, inputs), temperature)


def footprint(policy: Policy) -> Footprint:
    model, fused, measured = policy.model, fast_paths.fuses_layers(policy), None
    if not measuring.has_formula(model):
        packed = fast_paths.packs(policy)
        with policy.checking():
            measured = measuring.measure(model, packed=packed, fused=fused)
    lean, on_gpu = fused and fusing.has_lean_mlp(model), policy.device.type != "cpu"
    return Footprint(
        model.config, policy.stored_dtype, lean, fast_paths.fuses_head(policy), on_gpu, measured
    )


def zero_loss(policy: Policy) -> Tensor:
    """For a batch with nothing to learn from. The optimizer, a loss scaler and DDP still need a backward pass."""
    trained = (parameter for parameter in policy.model.parameters() if parameter.requires_grad)
    return sum(
        (parameter.flatten()[:0].sum() for parameter in trained),
        torch.zeros((), device=policy.device),
    )
