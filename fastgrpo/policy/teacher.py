"""`Teacher`: a frozen model whose predictions the student is pulled towards.

It gives its last hidden states, and never logits. The KL kernel takes those with its head.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.layers.image_tokens import images_of
from fastgrpo.patches.architecture import context_limit, logit_transform
from fastgrpo.patches.dispatch import model_tensors
from fastgrpo.policy import fast_paths
from fastgrpo.policy.heads import TeacherHead
from fastgrpo.policy.loading import bits_as_saved, load, saved_tokenizer, tokenizer_for
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.util.text import quoted


class Teacher:
    def __init__(self, given: str | nn.Module, student: Policy, *, offload: bool) -> None:
        """`student` is on the device where it trains. With `offload`, the layers wait on the host."""
        if not isinstance(given, str | nn.Module):
            raise TypeError(f"teacher is {given!r:.80}. Pass a model, or its name or folder.")
        device = student.device
        model = _load(given, student) if isinstance(given, str) else given
        own = Policy.of(model, tokenizer_for(model, None))
        self.name: str = given if isinstance(given, str) else own.model.name_or_path
        _check_vocabulary(self.name, own.tokenizer, student.tokenizer)
        _check_fits(self.name, own, student)
        if own.device.type != device.type:
            model.to(device)
        # It must know of the student's engine, whose memory it may need.
        self._policy = dataclasses.replace(own, memory=student.memory)
        if student.dtype == torch.float32:
            self._policy.go_back_to_fp32()
        self._scorer = Scorer(self._policy)
        self._device = self._policy.device
        self.head = TeacherHead.of(own.model, student.model, device)

        self.nbytes = sum(tensor.nbytes for tensor in set(model_tensors(own.model)))
        self._on_host: dict[nn.Parameter, Tensor] = {}
        if offload and self._device.type != "cpu":
            self._move_to_the_host()

    @property
    def offloaded_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._on_host.values())

    @torch.no_grad()
    def read(self, sequences: Sequence[TokenSequence], most: int | None) -> list[Tensor]:
        """For each sequence, the hidden states at its first `most` scored tokens, on the host."""
        if not sequences:
            return []
        shortened = [self._readable(sequence, most) for sequence in sequences]
        with self._on_the_device(), self._policy.evaluating():
            for attempt in self._scorer.attempts(shortened):
                with attempt:
                    states: list[Tensor] = []
                    for micro_batch in attempt.micro_batches:
                        lengths = [sequence.scored for sequence in micro_batch.sequences]
                        states += self._scorer.hidden_states(micro_batch).cpu().split(lengths)
        return states

    def _readable(self, sequence: TokenSequence, most: int | None) -> TokenSequence:
        if images_of(sequence.prompt_ids):
            raise ValueError("A teacher cannot read a prompt's images. Leave one of the two out.")
        scored = (place for place, is_scored in enumerate(sequence.mask) if is_scored)
        *_, last = islice(scored, most)
        # A head may have spare rows, which are no tokens, and which the teacher's may lack.
        size = len(self.head.weight)
        ids = tuple(token if token < size else 0 for token in sequence.completion_ids[: last + 1])
        return TokenSequence(sequence.prompt_ids, ids, sequence.mask[: last + 1])

    def _move_to_the_host(self) -> None:
        """The head stays, since the update needs it."""
        head = set(self._policy.model.get_output_embeddings().parameters())
        for weight in self._policy.model.parameters():
            if weight not in head:
                self._on_host[weight] = weight.data.cpu()
                weight.data = self._on_host[weight]

    @contextmanager
    def _on_the_device(self) -> Iterator[None]:
        """The weights never change, so nothing is copied back."""
        if self._on_host:
            self._policy.memory.release_engine()
        try:
            for weight, kept in self._on_host.items():
                weight.data = kept.to(self._device)
            yield
        finally:
            for weight, kept in self._on_host.items():
                weight.data = kept


def _load(name: str, student: Policy) -> nn.Module:
    """In 4 bits on a GPU. The vocabulary is checked before any weights are fetched."""
    device = student.device
    hub = {"trust_remote_code": False}
    _check_vocabulary(name, saved_tokenizer(name, hub), student.tokenizer)
    bits = bits_as_saved(name, hub, None)
    dtype = None
    if device.type == "cpu":
        dtype = student.dtype  # Weights that are never trained need no copy in fp32.
    else:
        bits = bits or 4
    model = load(name, max_seq_length=None, dtype=dtype, bits=bits, device=device, hub=hub)
    return model.requires_grad_(False)


def _check_vocabulary(
    name: str, own: PreTrainedTokenizerBase, students: PreTrainedTokenizerBase
) -> None:
    theirs = own.get_vocab()
    ours = students.get_vocab()
    differences = theirs.items() ^ ours.items()
    if differences:
        token, _ = min(differences, key=lambda pair: pair[::-1])
        raise ValueError(
            f"The teacher {name!r} has another vocabulary than the model, with {len(theirs):,} "
            f"tokens against {len(ours):,}. For one, {quoted(token)} is {theirs.get(token)} there "
            f"and {ours.get(token)} here. Choose a larger model of the same family."
        )


def _check_fits(name: str, own: Policy, student: Policy) -> None:
    if own.model is student.model:
        raise ValueError("The teacher is the model that is being trained. Load it a second time.")
    longest = context_limit(own.model.config)
    if longest < student.max_seq_length:
        raise ValueError(
            f"The teacher {name!r} reads at most {longest:,} tokens. Load the model with a "
            "max_seq_length of no more than that."
        )
    if logit_transform(own.model.config)[1] != logit_transform(student.model.config)[1]:
        raise ValueError(
            f"The teacher {name!r} caps its logits differently from the model. Choose one of the "
            "same family."
        )
    if not (fast_paths.fuses_head(own) and fast_paths.fuses_head(student)):
        raise ValueError(
            "With a teacher, both models need a plain linear head. Leave lm_head out of the "
            "adapter's targets, or merge the teacher's adapter."
        )
