"""Counts the FLOPs, launches and bytes of the GPU's path at full size, on the `meta` device.

The engine's decode step, the scoring and the plan are those of a real run. The loss is a plain sum,
since a trainer's loss reads values. CUDA's context, the allocator's slack and cuBLAS's workspace
are not counted. Call the functions that take a `Job` inside `meta_gpu()`.
"""

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

from benchmarks import cards
from benchmarks.counter import WorkCounter
from benchmarks.meta_gpu import meta_gpu, quantise, standing_for
from fastgrpo.bench import roofline
from fastgrpo.bench.decoding import decoding, groups_in
from fastgrpo.bench.shapes import config_of
from fastgrpo.bench.work import GROUP_SIZE, RANK
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.decoder import Shape
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.scheduler import Prefill
from fastgrpo.patches.architecture import hollow_model
from fastgrpo.patches.dispatch import model_tensors
from fastgrpo.policy import memory, packing, scoring
from fastgrpo.policy.heads import TeacherHead
from fastgrpo.policy.memory import estimate
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.quantisation import quantise_experts_on_meta

QWEN = "Qwen2.5-1.5B"
DECODE_ROWS = (8, 32, 128)
_DTYPE = torch.float16
_MIXTURES = {"gpt-oss-20b": 15, "Qwen3-30B-A3B": 22}  # with the GiB of a T4 and of an L4
_IN_MXFP4 = ("gpt-oss-20b",)
_HALFWAY = 384  # through a completion of 768 tokens
_CHECKPOINTING_NAMES = {None: "auto", True: "on", False: "off", "offload": "offload"}


@dataclass(frozen=True)
class Job:
    """Completions of one length. An update takes them as one group, and decoding in eights."""

    shape: str
    prompt: int
    completion: int
    quantised: bool = True
    checkpointing: memory.Checkpointing = None
    rows: int = GROUP_SIZE
    card_gib: int = 15  # a T4's memory, which the plan fills
    teacher: str | None = None  # a shape
    offloads_teacher: bool = False

    def __str__(self) -> str:
        weights = "4-bit" if self.quantised else "16-bit"
        tokens = f"{self.prompt:,} + {self.rows} x {self.completion:,} tokens"
        described = f"{self.shape}, {weights}, {tokens}"
        if self.teacher:
            described += f", taught by {self.teacher}"
        if self.offloads_teacher:
            described += " from the host"
        return described


class Hollow(NamedTuple):
    """A model on `meta` with the default adapter."""

    model: Any  # PEFT's
    policy: Policy


def cases() -> Iterator[dict[str, Any]]:
    """Without bitsandbytes, the weights are in 16 bits."""
    has_4bit = importlib.util.find_spec("bitsandbytes") is not None
    usual = Job(QWEN, 256, 768, quantised=has_4bit)
    recomputed = replace(usual, checkpointing=True)

    yield _case("whole step", replace(usual, checkpointing="offload"), whole_step)
    yield _case("whole step", recomputed, whole_step)
    yield _case("whole step", usual, whole_step)
    yield _case("whole step", recomputed, plain_step, "transformers")
    if has_4bit:
        for job in (usual, recomputed):
            yield _case("whole step", replace(job, teacher="Qwen2.5-7B"), taught_step)
        offloading = replace(usual, teacher="Qwen2.5-7B", offloads_teacher=True)
        yield _case("whole step", offloading, taught_step)
    yield _case("update", usual, update)
    yield _case("update", Job("Llama-3.1-8B", 1000, 19000, quantised=has_4bit, rows=1), update)

    for quantised in (True, False):
        if quantised and not has_4bit:
            continue
        halfway = Job(QWEN, 256, _HALFWAY, quantised=quantised)
        yield _case("decode step", halfway, decode_step)
        yield _case("decode step", halfway, plain_decode_step, "transformers")

    yield _case("update", replace(recomputed, rows=1), update)
    yield _case("update", replace(recomputed, prompt=2560, completion=7680, rows=1), update)

    if has_4bit and Version(transformers.__version__).major >= 5:
        for shape, card_gib in _MIXTURES.items():
            yield _case("whole step", Job(shape, 256, 1792, card_gib=card_gib), whole_step)
        yield _case("decode step", Job("gpt-oss-20b", 256, _HALFWAY, rows=32), decode_step)


def decode_cases(row_counts: Sequence[int], widths: Sequence[int]) -> Iterator[dict[str, Any]]:
    """The decode step on each card, which decides the kernels and the weights that are copied."""
    for bits in widths:
        job = Job(QWEN, 256, _HALFWAY, quantised=bits == 4)
        made = hollow(job)
        for (name, card), rows in itertools.product(cards.CARDS.items(), row_counts):
            with meta_gpu(), standing_for(card):
                counter = decode_step(replace(job, rows=rows), made)
            least = roofline.least(
                made.policy.model,
                _DTYPE,
                rows=rows,
                prompts=groups_in(rows),
                prompt_length=job.prompt,
                own_length=job.completion,
            )
            yield {
                "card": name,
                "bits": bits,
                "rows": rows,
                "launches": counter.launches,
                "moved_bytes": counter.moved_bytes,
                "least_bytes_in_use": counter.needed_bytes,
                "least_bytes_as_stored": least.bytes,
                "modelled_seconds": cards.modelled_seconds(counter.launched, card.rates),
                "roofline_seconds": least.seconds(card.rates),
            }


def _case(
    part: str, job: Job, count: Callable[[Job], WorkCounter], contender: str = "fastgrpo"
) -> dict[str, Any]:
    with meta_gpu():
        counter = count(job)
    case = {
        "part": part,
        "work": str(job),
        "contender": contender,
        "checkpointing": _CHECKPOINTING_NAMES[job.checkpointing],
        "flops": counter.flops,
        "launches": counter.launches,
        "moved_bytes": counter.moved_bytes,
        "peak_bytes": counter.peak_bytes,
    }
    if part == "decode step":
        return case | {"checkpointing": ""}
    if part == "whole step":
        # One decode step is counted for all, while a real one reads more of the cache each time.
        return case | {"moved_bytes": None}
    return case


def hollow(job: Job) -> Hollow:
    base = hollow_model(config_of(job.shape), _DTYPE)
    if job.quantised:
        quantise(base, _DTYPE)
        quantise_experts_on_meta(base, mxfp4=job.shape in _IN_MXFP4)
    model = estimate.with_adapter(base, RANK)
    return Hollow(model, Policy(base, None, _DTYPE, job.prompt + job.completion))


def update(job: Job) -> WorkCounter:
    model, policy = hollow(job)
    with _training(model) as (counter, optimizer):
        _update(policy, job, counter, reference=False)
        optimizer.step()
    return counter


def whole_step(job: Job) -> WorkCounter:
    """Rollouts, the reference's log-probs for the KL, and the update."""
    model, policy = hollow(job)
    with _training(model) as (counter, optimizer):
        reference_adapter = [parameter.detach().clone() for parameter in _trained(model)]
        with _decoding(policy, job, counter) as step:
            _repeated(step, job.completion - 1, counter)
        del step  # This frees the KV cache.
        _update(policy, job, counter, reference=True)
        optimizer.step()
        del reference_adapter  # It has counted towards the peak until now.
    return counter


def taught_step(job: Job) -> WorkCounter:
    """Rollouts, the teacher's pass, and the update with the KL to it.

    `meta` has no host. So an offloaded teacher's layers are made for its pass, and dropped after it.
    """
    model, policy = hollow(job)
    sequences = _sequences(job)
    teacher = _hollow_teacher(job)
    head = TeacherHead.of(teacher.model, policy.model, policy.device)
    whole_head = teacher.model.get_output_embeddings().weight
    layers = [each for each in model_tensors(teacher.model) if each is not whole_head]
    standing = [whole_head] if job.offloads_teacher else [whole_head, *layers]
    with _training(model, standing) as (counter, optimizer):
        with _decoding(policy, job, counter) as step:
            _repeated(step, job.completion - 1, counter)
        del step
        arrived = [torch.empty_like(each) for each in layers if job.offloads_teacher]
        plan = memory.plan_update(scoring.footprint(teacher), "cuda", _room(job, counter), True)
        with torch.no_grad():
            for part in plan.batches(sequences, packed=True):
                scoring.predict(teacher, packing.pack(part, policy.device).inputs, 1.0)
        del arrived
        _update(policy, job, counter, reference=False, teacher=head)
        optimizer.step()
    return counter


def _hollow_teacher(job: Job) -> Policy:
    assert job.teacher
    model = hollow_model(config_of(job.teacher), _DTYPE).requires_grad_(False)
    quantise(model, _DTYPE)
    return Policy(model.eval(), None, _DTYPE, job.prompt + job.completion)


def decode_step(job: Job, made: Hollow | None = None) -> WorkCounter:
    """The step at the completions' end. `made` is what `hollow` gave for these weights."""
    model, policy = made or hollow(job)
    counter = WorkCounter("meta", model_tensors(model))
    with counter, _decoding(policy, job, counter) as step:
        counter.restart()
        step()
    return counter


def plain_decode_step(job: Job) -> WorkCounter:
    model, _ = hollow(job)
    with WorkCounter("meta", model_tensors(model)) as counter, torch.no_grad():
        step = _plain_decoding(model, job.rows, job.prompt + job.completion)
        counter.restart()
        step()
    return counter


def plain_step(job: Job) -> WorkCounter:
    """transformers' whole step in the least memory: a row at a time, with checkpointing."""
    model, _ = hollow(job)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.zeros(1, job.prompt + job.completion, dtype=torch.long, device="meta")

    def logprobs() -> torch.Tensor:
        logits = model(
            ids, attention_mask=_no_mask(), use_cache=False, logits_to_keep=job.completion
        ).logits[0]
        targets = ids[0, job.prompt :]
        return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    def train_on_a_row() -> None:
        logprobs().sum().backward()

    with _training(model) as (counter, optimizer):
        with torch.no_grad():
            _repeated(_plain_decoding(model, job.rows, job.prompt), job.completion - 1, counter)
            _repeated(logprobs, job.rows, counter)
        model.train()
        train_on_a_row()  # The later rows do more, since they have gradients to add to.
        _repeated(train_on_a_row, job.rows - 1, counter)
        optimizer.step()
    return counter


def _trained(model: Any) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def _training(
    model: Any, others: Sequence[torch.Tensor] = ()
) -> Iterator[tuple[WorkCounter, torch.optim.Optimizer]]:
    """Counts a step after the first, when AdamW already has its state.

    `others` are tensors that are on the device beside the model's.
    """
    optimizer = torch.optim.AdamW(_trained(model), foreach=True)
    for parameter in _trained(model):
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    existing = [*model_tensors(model), *others]
    for state in optimizer.state.values():
        existing += [tensor for tensor in state.values() if tensor.is_meta]
    with WorkCounter("meta", existing) as counter:
        yield counter, optimizer


def _sequences(job: Job) -> list[packing.TokenSequence]:
    prompt = (0,) * job.prompt
    mask = (True,) * job.completion
    return [packing.TokenSequence(prompt, (row,) * job.completion, mask) for row in range(job.rows)]


def _update(
    policy: Policy,
    job: Job,
    counter: WorkCounter,
    *,
    reference: bool,
    teacher: TeacherHead | None = None,
) -> None:
    sequences = _sequences(job)
    footprint = scoring.footprint(policy)
    plan = memory.plan_update(footprint, "cuda", _room(job, counter), job.checkpointing)
    policy.model.train()
    passes = [False, True] if reference else [True]  # whether each has a gradient
    for trains in passes:
        for part in plan.batches(sequences, packed=True):
            with torch.set_grad_enabled(trains):
                batch = packing.pack(part, policy.device)
                keep = plan.keep(packing.token_cost(part, packed=True))
                loss = _summed_scores(policy, batch, keep, teacher)
            if trains:
                loss.backward()


def _summed_scores(
    policy: Policy, batch: Any, keep: Any, teacher: TeacherHead | None
) -> torch.Tensor:
    prediction: Any = scoring.predict(policy, batch.inputs, 1.0, keep)
    total = prediction.logprobs(batch.targets)[0].sum()
    if teacher:
        states = teacher.weight.new_empty(len(batch.targets), teacher.weight.shape[1])
        total = total + prediction.kl_to_teacher(teacher, states).sum()
    return total


def _room(job: Job, counter: WorkCounter) -> int:
    free = job.card_gib * 2**30 - counter.live_bytes
    return int(free * memory.USABLE["cuda"])


@contextmanager
def _decoding(policy: Policy, job: Job, counter: WorkCounter) -> Iterator[Callable[[], None]]:
    """Runs a prompt, and gives the decode step."""
    room = partial(_room, job, counter)
    engine = BuiltinEngine(policy.model, None, policy.max_seq_length, room, _DTYPE)
    with torch.no_grad(), policy.evaluating():
        runner, batch = decoding(engine, SamplingParams(), job.rows, job.prompt, job.completion)
        runner.prefill([Prefill((0,) * job.prompt, range(1, 1 + job.prompt), 0, [], [])])
        yield partial(runner.decoder(batch).decode_token, Shape(job.rows, policy.max_seq_length))


def _plain_decoding(model: Any, rows: int, length: int) -> Callable[[], object]:
    """Runs the prompts, and gives the work of one pass of `generate`, less its bookkeeping."""
    model.eval()
    ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
    forward = partial(
        model,
        attention_mask=_no_mask(),
        past_key_values=DynamicCache(),
        use_cache=True,
        logits_to_keep=1,
    )
    forward(ids)

    def step() -> None:
        probs = forward(ids[:, :1]).logits[:, -1].float().softmax(1)
        torch.multinomial(probs, 1)

    return step


def _no_mask() -> torch.Tensor:
    """A mask that is ready made. Given none, transformers would read the positions' values."""
    return torch.ones(1, 1, 1, 1, dtype=torch.bool, device="meta")


def _repeated(work: Callable[[], object], times: int, counter: WorkCounter) -> None:
    """Does the work once, and counts it `times` times."""
    before = counter.launches
    work()
    counter.launched += counter.launched[before:] * (times - 1)
