"""The GPU's path at full size on the `meta` device: FLOPs, launches and bytes, with no GPU and no time.

The engine's decode step, the scoring and the plan are those of a real run. The loss is a plain sum, since a trainer's
reads values. CUDA's context, the allocator's slack and cuBLAS's workspace are not counted.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

from fastgrpo.bench import roofline
from fastgrpo.bench.counter import Counter
from fastgrpo.bench.decoding import decoding, groups_in
from fastgrpo.bench.shapes import IN_MXFP4, config_of
from fastgrpo.bench.work import GROUP_SIZE, RANK
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.decoder import Shape
from fastgrpo.engine.params import SamplingParams
from fastgrpo.engine.scheduler import Prefill
from fastgrpo.kernels.cards import standing_for
from fastgrpo.patches.architecture import hollow_model
from fastgrpo.patches.dispatch import fused_attention_on_meta, model_tensors, quantise_on_meta
from fastgrpo.policy import memory, packing, scoring
from fastgrpo.policy.memory import estimate
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.quantisation import quantise_experts_on_meta

_DTYPE = torch.float16
QWEN, _LLAMA = "Qwen2.5-1.5B", "Llama-3.1-8B"
_MIXTURES = {"gpt-oss-20b": 15, "Qwen3-30B-A3B": 22}  # with the GiB of a T4 and of an L4
_HALFWAY = 384  # through a completion of 768 tokens
DECODE_ROWS = (8, 32, 128)


@dataclass(frozen=True)
class Job:
    """Completions that all fill the context. An update takes them as one group, and decoding in groups of eight."""

    shape: str
    prompt: int
    completion: int
    quantised: bool = True
    checkpointing: memory.Checkpointing = None
    rows: int = GROUP_SIZE
    card_gib: int = 15  # a T4. The plan fills what there is.

    def __str__(self) -> str:
        weights = "4-bit" if self.quantised else "16-bit"
        return (
            f"{self.shape}, {weights}, {self.prompt:,} + {self.rows} x {self.completion:,} tokens"
        )


def cases() -> Iterator[dict[str, Any]]:
    """Without bitsandbytes, the weights are in 16 bits."""
    job = partial(Job, quantised=importlib.util.find_spec("bitsandbytes") is not None)
    settings: tuple[memory.Checkpointing, ...] = ("offload", True, None)
    for checkpointing in settings:
        yield _case("whole step", job(QWEN, 256, 768, checkpointing=checkpointing), whole_step)
    yield _case("whole step", job(QWEN, 256, 768, checkpointing=True), plain_step, "transformers")
    yield _case("update", job(QWEN, 256, 768), update)
    yield _case("update", job(_LLAMA, 1000, 19000, rows=1), update)
    for quantised in dict.fromkeys([job(QWEN, 1, 1).quantised, False]):
        yield _case("decode step", Job(QWEN, 256, _HALFWAY, quantised), decode_step)
        yield _case(
            "decode step", Job(QWEN, 256, _HALFWAY, quantised), plain_decode_step, "transformers"
        )
    for scale in (1, 10):
        yield _case(
            "update", job(QWEN, 256 * scale, 768 * scale, checkpointing=True, rows=1), update
        )
    if job(QWEN, 1, 1).quantised and Version(transformers.__version__).major >= 5:
        for shape, card_gib in _MIXTURES.items():
            yield _case("whole step", Job(shape, 256, 1792, card_gib=card_gib), whole_step)
        yield _case("decode step", Job("gpt-oss-20b", 256, _HALFWAY, rows=32), decode_step)


def decode_cases(row_counts: Sequence[int], bits: Sequence[int]) -> Iterator[dict[str, Any]]:
    """The decode step on each card, whose rules decide which kernels run and which weights are copied."""
    for width in bits:
        model = hollow(Job(QWEN, 256, _HALFWAY, width == 4))
        for name, card in roofline.CARDS.items():
            for rows in row_counts:
                job = Job(QWEN, 256, _HALFWAY, width == 4, rows=rows)
                with fused_attention_on_meta(), standing_for(card):
                    counter = decode_step(job, model)
                least = roofline.least(
                    model[1].model, _DTYPE, rows, groups_in(rows), job.prompt, job.completion
                )
                yield {
                    "card": name,
                    "bits": width,
                    "rows": rows,
                    "launches": counter.launches,
                    "moved_bytes": counter.moved_bytes,
                    "least_bytes_in_use": counter.needed_bytes,
                    "least_bytes_as_stored": least.bytes,
                    "modelled_seconds": roofline.modelled_seconds(counter.launched, card.rates),
                    "roofline_seconds": least.seconds(card.rates),
                }


def _case(
    part: str, job: Job, count: Callable[[Job], Counter], contender: str = "fastgrpo"
) -> dict[str, Any]:
    with fused_attention_on_meta():
        counter = count(job)
    setting = {None: "auto", True: "on", False: "off", "offload": "offload"}[job.checkpointing]
    return {
        "part": part,
        "work": str(job),
        "contender": contender,
        "checkpointing": "" if part == "decode step" else setting,
        "flops": counter.flops,
        "launches": counter.launches,
        # A whole step repeats one decode step, whose share of the cache would grow from token to token.
        "moved_bytes": None if part == "whole step" else counter.moved_bytes,
        "peak_bytes": counter.peak_bytes,
    }


def hollow(job: Job) -> tuple[Any, Policy]:
    base = hollow_model(config_of(job.shape), _DTYPE)
    if job.quantised:
        quantise_on_meta(base, _DTYPE)
        quantise_experts_on_meta(base, mxfp4=job.shape in IN_MXFP4)
    return estimate.with_adapter(base, RANK), Policy(
        base, None, _DTYPE, job.prompt + job.completion
    )


def update(job: Job) -> Counter:
    model, policy = hollow(job)
    with _training(model) as (counter, optimizer):
        _update(policy, job, counter, reference=False)
        optimizer.step()
    return counter


def whole_step(job: Job) -> Counter:
    """Rollouts, the reference's log-probs for the KL, and the update."""
    model, policy = hollow(job)
    with _training(model) as (counter, optimizer):
        reference = [
            parameter.detach().clone()
            for parameter in model.parameters()
            if parameter.requires_grad
        ]
        with _decoding(policy, job, counter) as step:
            _repeated(step, job.completion - 1, counter)
        del step
        _update(policy, job, counter, reference=bool(reference))
        optimizer.step()
    return counter


def decode_step(job: Job, made: tuple[Any, Policy] | None = None) -> Counter:
    """At the completions' end. `made` is what `hollow` gave for these weights."""
    model, policy = made or hollow(job)
    with Counter("meta", model_tensors(model)) as counter, _decoding(policy, job, counter) as step:
        counter.restart()
        step()
    return counter


def plain_decode_step(job: Job) -> Counter:
    model, _ = hollow(job)
    with Counter("meta", model_tensors(model)) as counter, torch.no_grad():
        step = _plain_decoding(model, job.rows, job.prompt + job.completion)
        counter.restart()
        step()
    return counter


def plain_step(job: Job) -> Counter:
    """At its smallest: a row at a time, with checkpointing."""
    model, _ = hollow(job)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.zeros(1, job.prompt + job.completion, dtype=torch.long, device="meta")

    def logprobs() -> torch.Tensor:
        logits = model(
            ids, attention_mask=_no_mask(), use_cache=False, logits_to_keep=job.completion
        ).logits[0]
        return -torch.nn.functional.cross_entropy(
            logits.float(), ids[0, job.prompt :], reduction="none"
        )

    with _training(model) as (counter, optimizer):
        with torch.no_grad():
            _repeated(_plain_decoding(model, job.rows, job.prompt), job.completion - 1, counter)
            _repeated(logprobs, job.rows, counter)
        model.train()
        logprobs().sum().backward()  # From now on there are gradients to add to.
        _repeated(lambda: logprobs().sum().backward(), job.rows - 1, counter)
        optimizer.step()
    return counter


@contextmanager
def _training(model: Any) -> Iterator[tuple[Counter, torch.optim.Optimizer]]:
    """As in any step after the first, AdamW has its state. Its fused kernel makes no other tensor."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=True)
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    state = [
        tensor
        for values in optimizer.state.values()
        for tensor in values.values()
        if tensor.is_meta
    ]
    with Counter("meta", [*model_tensors(model), *state]) as counter:
        yield counter, optimizer


def _update(policy: Policy, job: Job, counter: Counter, *, reference: bool) -> None:
    prompt, mask = (0,) * job.prompt, (True,) * job.completion
    sequences = [
        packing.TokenSequence(prompt, (row,) * job.completion, mask) for row in range(job.rows)
    ]
    plan = memory.plan_update(
        scoring.footprint(policy), "cuda", _room(job, counter), job.checkpointing
    )
    policy.model.train()
    for trains in [False] * reference + [True]:
        for part in plan.batches(sequences, packed=True):
            with torch.set_grad_enabled(trains):
                batch, keep = (
                    packing.pack(part, policy.device),
                    plan.keep(packing.token_cost(part, packed=True)),
                )
                loss = (
                    scoring.predict(policy, batch.inputs, 1.0, keep)
                    .logprobs(batch.targets)[0]
                    .sum()
                )
            if trains:
                loss.backward()


def _room(job: Job, counter: Counter) -> int:
    return int((job.card_gib * 2**30 - counter.live_bytes) * memory.USABLE["cuda"])


@contextmanager
def _decoding(policy: Policy, job: Job, counter: Counter) -> Iterator[Callable[[], None]]:
    """Runs a prompt, and gives the decode step."""
    engine = BuiltinEngine(
        policy.model, None, policy.max_seq_length, partial(_room, job, counter), _DTYPE
    )
    sizes = (job.rows, job.prompt, job.completion)
    with torch.no_grad(), policy.evaluating():
        runner, batch = decoding(engine, SamplingParams(), *sizes)
        runner.prefill([Prefill((0,) * job.prompt, range(1, 1 + job.prompt), 0, [], [])])
        yield partial(runner.decoder(batch).decode_token, Shape(job.rows, policy.max_seq_length))


def _plain_decoding(model: Any, rows: int, length: int) -> Callable[[], object]:
    """Runs the prompts, and gives the work of one pass of `generate`, less its bookkeeping."""
    model.eval()
    cache, ids = DynamicCache(), torch.zeros(rows, length, dtype=torch.long, device="meta")
    run = partial(
        model, attention_mask=_no_mask(), past_key_values=cache, use_cache=True, logits_to_keep=1
    )
    run(ids)
    return lambda: torch.multinomial(run(ids[:, :1]).logits[:, -1].float().softmax(1), 1)


def _no_mask() -> torch.Tensor:
    """A mask that is ready made. Given none, transformers would read the positions' values."""
    return torch.ones(1, 1, 1, 1, dtype=torch.bool, device="meta")


def _repeated(work: Callable[[], object], times: int, counter: Counter) -> None:
    """Do it once, and count it that often."""
    before = counter.launches
    work()
    counter.launched += counter.launched[before:] * (times - 1)
