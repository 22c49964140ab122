"""Computes the log-probs of completions for both trainers, in micro-batches that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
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
from fastgrpo.policy import fast_paths, memory, packing
from fastgrpo.policy.heads import (
    FusedPrediction,
    PartitionedPrediction,
    PlainPrediction,
    Prediction,
    TeacherHead,
)
from fastgrpo.policy.memory import measuring
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.packing import AnySequence, TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.threads import THREADS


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
    teacher_kl: Tensor | None = None  # 0 past the tokens that the teacher has read


class Lesson(NamedTuple):
    """A teacher's predictions. `states_of` gives them for a sequence's first scored tokens."""

    head: TeacherHead
    states_of: Callable[[Any], Tensor]


@dataclass
class Attempt(OutOfMemoryGuard, Generic[AnySequence]):
    micro_batches: list[MicroBatch[AnySequence]]


@dataclass
class Scorer:
    policy: Policy
    checkpointing: memory.Checkpointing = None
    max_tokens: int | None = None  # in a micro-batch, if the user has set that
    _latest: MicroBatch[Any] | None = None  # the one to blame if memory runs out

    def micro_batches(
        self, sequences: Sequence[AnySequence], at_once: bool = False
    ) -> list[MicroBatch[AnySequence]]:
        """Split `sequences`, and release the paused engine if the update needs its memory.

        With `at_once`, the caller makes one loss of them all, so their activations must fit
        together.
        """
        device = self.policy.device
        held = self.policy.memory.held_bytes
        if held and self._engine_may_stay():
            room = memory.usable_bytes(device)
            batches = self.beside_engine(sequences, room, held, at_once=at_once)
            if batches is not None:
                return batches
        if held:
            self.policy.memory.release_engine()
        return self.cut(sequences, memory.usable_bytes(device), at_once=at_once)

    def _engine_may_stay(self) -> bool:
        if self.policy.memory.update_needs_cache:
            return False
        if self.checkpointing and self.policy.device.type == "cpu":
            # The user wants a low peak, and on a CPU an idle engine is cheap to start again.
            return self.policy.memory.has_unfinished_rows
        return True

    def beside_engine(
        self, sequences: Sequence[AnySequence], room: int, held: int, *, at_once: bool = False
    ) -> list[MicroBatch[AnySequence]] | None:
        """The micro-batches for `room` bytes, or None if the engine must free its `held` bytes.

        On a GPU a released engine must copy its weights and capture its graphs again, which costs
        more than smaller micro-batches do. So it stays unless it makes the update recompute. On a
        CPU it stays only if the micro-batches are the same with it and without.
        """
        device = self.policy.device
        alone = self.cut(sequences, room + memory.usable(held, device), at_once=at_once)
        if torch.is_grad_enabled():
            # An optimizer step that runs out of memory cannot be tried again.
            room -= memory.optimizer_bytes(self.policy.model)
        if room <= 0:
            return None
        beside = self.cut(sequences, room, at_once=at_once)
        if device.type == "cpu":
            stays = beside == alone
        else:
            fits = all(batch.fits for batch in beside)
            stays = fits and _recomputed_rows(beside) <= _recomputed_rows(alone)
        return beside if stays else None

    def cut(
        self, sequences: Sequence[AnySequence], room: int, *, at_once: bool = False
    ) -> list[MicroBatch[AnySequence]]:
        """The micro-batches for `room` bytes."""
        trains = torch.is_grad_enabled()
        packed = fast_paths.packs(self.policy)
        cap = self.policy.memory.max_tokens
        # A pass without a gradient stores nothing, so at most it takes what checkpointing would.
        checkpointing = self.checkpointing if trains else True
        plan = self.plan(checkpointing, room).at_most(cap)
        limit = min(self.max_tokens, cap) if self.max_tokens else None
        stored_together = 0
        if at_once and trains:
            stored_together = packing.token_cost(sequences, packed=packed)
        short_row = longest_short_row(self.policy.model.config)
        length_kind = partial(packing.length_kind, longest_short_row=short_row)

        batches = []
        for _, alike in groupby(sequences, length_kind):
            for part in plan.batches(list(alike), packed=packed, limit=limit):
                tokens = max(packing.token_cost(part, packed=packed), stored_together)
                keep = plan.keep(tokens)
                batch = MicroBatch(
                    part,
                    keep=keep if trains else Keep.ALL,
                    can_shrink=len(part) > 1 or keep is not plan.leanest,
                    fits=tokens <= plan.most_tokens,
                )
                batches.append(batch)
        return batches

    def attempts(self, sequences: Sequence[AnySequence]) -> Iterator[Attempt[AnySequence]]:
        """Score an attempt's micro-batches inside `with attempt:`.

        If memory runs out, another attempt follows. That one has the paused engine's memory too
        or, if there is none to take, smaller micro-batches.
        """
        while True:
            attempt = Attempt(self.micro_batches(sequences))
            yield attempt
            if not attempt.ran_out():
                return
            assert self._latest is not None
            if torch.is_grad_enabled():
                # A backward pass that fails has added part of its gradient.
                self.policy.model.zero_grad()
            self.policy.memory.recover(
                shrink=partial(self._shrink, self._latest),
                advice=partial(self._advice, self._latest),
            )

    def score(
        self,
        batch: MicroBatch[AnySequence],
        temperature: float,
        kl_to: Reference | None = None,
        *,
        trains_entropy: bool = False,
        balances_experts: bool = False,
        lesson: Lesson | None = None,
    ) -> Scores:
        """Only with `trains_entropy` has the entropy a gradient, which runs the head again."""
        policy = self.policy
        if self._latest is None:
            fast_paths.warn_of_foreign_patches(policy)
        THREADS.adjust()
        self._latest = batch
        sequences: Sequence[TokenSequence] = batch.sequences
        if balances_experts:
            sequences = [_with_last_token_run(sequence) for sequence in sequences]
        rows = packing.lay_out(sequences, policy.device, packed=fast_paths.packs(policy))

        reference = None
        if kl_to is not None:
            with torch.no_grad(), policy.evaluating(), kl_to.applied(), policy.autocast():
                reference = predict(policy, rows.inputs, temperature)

        with policy.autocast(), ExitStack() as stack:
            if balances_experts:
                router_losses = stack.enter_context(router_loss(policy.model, rows.repeats()))
            inputs = replace(rows.inputs, asks_routers=balances_experts)
            prediction = predict(policy, inputs, temperature, batch.keep)
            logprobs, entropy = map(rows.per_token, prediction.logprobs(rows.targets))
            if trains_entropy:
                entropy = rows.per_token(prediction.entropy())
            kl = None
            if reference is not None:
                kl = rows.per_token(prediction.kl(reference))
            scores = Scores(logprobs, entropy, kl)
            if lesson:
                teacher_kl = _teacher_kl(prediction, rows, batch.sequences, lesson)
                scores = scores._replace(teacher_kl=teacher_kl)
            if balances_experts:
                scores = scores._replace(router_loss=router_losses.pop())
            return scores

    def hidden_states(self, batch: MicroBatch[AnySequence]) -> Tensor:
        """What the head would be given for each scored token."""
        policy = self.policy
        self._latest = batch
        rows = packing.lay_out(batch.sequences, policy.device, packed=fast_paths.packs(policy))
        with policy.autocast():
            prediction = predict(policy, rows.inputs, temperature=1.0)
        assert isinstance(prediction, FusedPrediction)
        return rows.per_token(prediction.hidden)

    def plan(
        self, checkpointing: memory.Checkpointing, room: int | None = None
    ) -> memory.UpdatePlan:
        """For `room` bytes or, by default, for the memory that is free now."""
        sizes = self.footprint  # Measuring it may allocate, so it comes first.
        device = self.policy.device
        if room is None:
            room = memory.usable_bytes(device)
        return memory.plan_update(sizes, memory.kind_of(device), room, checkpointing)

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.policy)

    def _shrink(self, failed: MicroBatch[Any]) -> bool:
        if not failed.can_shrink:
            return False
        tokens = packing.token_cost(failed.sequences, packed=fast_paths.packs(self.policy))
        self.policy.memory.halve_tokens(tokens)
        return True

    def _advice(self, failed: MicroBatch[Any]) -> str:
        (sequence,) = failed.sequences
        could_offload = self.checkpointing is True and self.policy.device.type == "cuda"
        checkpointing = ""
        if could_offload or self.checkpointing is False:
            checkpointing = "use_gradient_checkpointing='auto', "
        return (
            f"One sequence alone, a prompt of {len(sequence.prompt_ids):,} tokens and a "
            f"completion of {len(sequence.completion_ids):,}, does not fit in memory for the "
            "update. Lower max_completion_length or max_prompt_length, or load with "
            f"{checkpointing}load_in_4bit=True or a smaller model. `fastgrpo plan` says what fits."
        )


def _teacher_kl(
    prediction: Prediction, rows: packing.Batch, sequences: Sequence[TokenSequence], lesson: Lesson
) -> Tensor:
    """Tokens that share a target, as in a common prefix, go through the two heads once."""
    assert isinstance(prediction, FusedPrediction)
    device = rows.targets.device
    states = [lesson.states_of(sequence) for sequence in sequences]
    is_read = [
        torch.arange(each.scored) < len(own) for each, own in zip(sequences, states, strict=True)
    ]
    places = torch.cat(is_read).nonzero()[:, 0]
    targets = places if rows.target_of is None else rows.target_of.cpu()[places]
    distinct, number_of = targets.unique(return_inverse=True)
    given = torch.cat(states)
    teachers = given.new_empty(len(distinct), given.shape[1]).index_copy_(0, number_of, given)

    taught = replace(prediction, hidden=prediction.hidden.index_select(0, distinct.to(device)))
    kl = taught.kl_to_teacher(lesson.head, teachers.to(device))
    for_all = kl.new_zeros(sum(map(len, is_read)))
    return for_all.index_copy(0, places.to(device), kl.index_select(0, number_of.to(device)))


def _recomputed_rows(batches: Sequence[MicroBatch[Any]]) -> int:
    return sum(len(batch.sequences) for batch in batches if batch.keep.recomputes)


def _with_last_token_run(sequence: TokenSequence) -> TokenSequence:
    """The last token predicts nothing, so it is usually left out. TRL's router loss counts it."""
    completion_ids = (*sequence.completion_ids, 0)
    mask = (*sequence.mask, False)
    return TokenSequence(sequence.prompt_ids, completion_ids, mask)


def predict(
    policy: Policy, inputs: forward.ModelInput, temperature: float, keep: Keep = Keep.ALL
) -> Prediction:
    """One forward pass, on the fast paths that work.

    Call it, and the result's methods, under `policy.autocast`.
    """
    model = policy.model
    fuses_head = fast_paths.fuses_head(policy)
    inputs = forward.with_images(model, inputs)
    forwards = {}
    if fast_paths.fuses_layers(policy):
        forwards = fusing.for_sequences(model, stores=keep is Keep.ALL)

    @contextmanager
    def while_recomputing() -> Iterator[None]:
        with forward.routed(model, inputs), fusing.swapped(forwards), without_cudnn_attention():
            yield

    on_host = keep is Keep.INPUT_ON_HOST
    with (
        checkpointed(model, while_recomputing, recompute=keep.recomputes, on_host=on_host),
        fusing.swapped(forwards),
        without_cudnn_attention(),
    ):
        if not fuses_head:
            return PlainPrediction.of(forward.logits(model, inputs), temperature)
        kind = PartitionedPrediction if policy.partitioned else FusedPrediction
        return kind.of(model, forward.hidden_states(model, inputs), temperature)


def footprint(policy: Policy) -> Footprint:
    model = policy.model
    fused = fast_paths.fuses_layers(policy)
    measured = None
    if not measuring.has_formula(model):
        packed = fast_paths.packs(policy)
        with policy.checking():
            measured = measuring.measure(model, packed=packed, fused=fused)
    return Footprint(
        model.config,
        policy.stored_dtype,
        lean_layers=fused and fusing.has_lean_mlp(model),
        fused_head=fast_paths.fuses_head(policy),
        uses_triton=policy.device.type != "cpu",
        measured=measured,
    )


def zero_loss(policy: Policy) -> Tensor:
    """The loss of a batch with nothing to learn from.

    The optimizer, a loss scaler and DDP still need a backward pass to every trained parameter.
    """
    loss = torch.zeros((), device=policy.device)
    for parameter in policy.model.parameters():
        if parameter.requires_grad:
            loss = loss + parameter.flatten()[:0].sum()
    return loss
