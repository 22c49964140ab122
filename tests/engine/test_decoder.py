"""The decode step can be captured: it never waits for the host, and all that it changes is in tensors."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_map

from fastgrpo import SamplingParams
from fastgrpo.bench.counter import Counter
from fastgrpo.bench.decoding import decoding
from fastgrpo.engine import builtin, graphs
from fastgrpo.engine.base import generate
from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.decoder import Shape
from fastgrpo.patches.architecture import hollow_model
from fastgrpo.patches.dispatch import Watcher, fused_attention_on_meta, tensors_in
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.memory import estimate
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE

EVERY_FILTER = {
    "temperature": 0.8,
    "top_k": 30,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
}


class Tape(Watcher):
    """Records operations as a CUDA graph records launches: a replay runs no Python of the model's or the engine's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def observe(self, *call):
        self.calls.append(call)

    def replay(self):
        fresh = {}
        for operation, args, kwargs, result in self.calls:
            args, kwargs = tree_map(lambda x: fresh.get(id(x), x), (args, kwargs))
            fresh.update(
                zip(
                    map(id, tensors_in(result)), tensors_in(operation(*args, **kwargs)), strict=True
                )
            )


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_a_recorded_step_gives_the_same_text(folder_of, monkeypatch, name):
    policy, shapes = Policy.of(tiny.load(folder_of(name)).eval()), []
    monkeypatch.setattr(builtin, "MAX_ROWS", 6)

    def record(step):
        shapes.append(step.args[0])
        if captures:
            return captures(step)
        with Tape() as tape:
            step()
        return tape.replay

    prompts = [(5, 6, 7), tuple(range(8, 30)), (9,)]
    params = SamplingParams(n=3, max_tokens=40, stop_token_ids=[5, 9, 13], seed=0, **EVERY_FILTER)
    engines = [
        dataclasses.replace(best_engine(policy), graphs=r)
        for r in (None, lambda: nullcontext(record))
    ]
    with graphs.cuda_graphs(DEVICE) if DEVICE.type == "cuda" else nullcontext() as captures:
        eager, recorded = (
            [c.token_ids for group in generate(engine, prompts, params) for c in group]
            for engine in engines
        )
    assert recorded == eager
    assert len(shapes) == len(set(shapes))
    assert {8} < {shape.inputs for shape in shapes} <= {8, 4, 2, 1}


@pytest.mark.newest  # Older transformers asks for autocast on `meta`, which has none.
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_on_meta_every_step_is_the_same_and_sorts_nothing(name):
    """Reading a value, or mixing in a tensor of the host's, raises there."""
    model = (
        estimate.with_adapter(hollow_model(tiny.config(name), torch.float16), 4)
        .get_base_model()
        .eval()
    )
    engine, steps = builtin.BuiltinEngine(model, None, 50, lambda: 2**30, torch.float16), []
    params = SamplingParams(**EVERY_FILTER)
    with torch.no_grad(), fused_attention_on_meta():
        runner, batch = decoding(engine, params, 4, 20, 30)
        decoder = runner.decoder(batch)
        for _ in range(3):
            with Tape() as tape:
                decoder.decode_token(Shape(4, 50))
            steps.append(
                [(call[0].name(), [x.shape for x in tensors_in(call[1:])]) for call in tape.calls]
            )
    assert steps[1] == steps[2]
    assert not [operation for operation, _ in steps[1] if operation.startswith("aten::sort")]


def test_generating_leaves_the_weights_and_frees_the_cache(folder_of):
    model = tiny.load(folder_of(), dtype="bfloat16")
    model.fast_generate("a")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with Counter(DEVICE.type, model.parameters()) as counter:
        model.fast_generate("a" * 50, SamplingParams(n=8, max_tokens=20, ignore_eos=True))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert counter.peak_bytes > weights + 50_000
    assert counter.live_bytes < weights + 1000


def test_a_groups_prompt_is_cached_once(llama, monkeypatch):
    llama.fast_generate("a")
    sizes, grow = [], KVCache.grow
    monkeypatch.setattr(
        KVCache, "grow", lambda cache, pages: sizes.append(pages) or grow(cache, pages)
    )
    llama.fast_generate("a" * 100, SamplingParams(n=8, max_tokens=10))
    assert sizes == [1 + 100 + 8 * 10]
