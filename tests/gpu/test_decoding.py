"""The decode step on a GPU: which products it launches, what it copies, and how long its graphs live."""

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import builtin
from fastgrpo.engine.costs import Costs
from fastgrpo.engine.decoder import Decoder
from fastgrpo.engine.rows import Row
from fastgrpo.layers.activations import Keep
from fastgrpo.layers.products import Budget, products
from fastgrpo.patches.dispatch import Watcher, model_tensors
from fastgrpo.patches.fused_gemm import has_fused_gemm
from fastgrpo.policy import fast_paths, memory, scoring
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.test_lasting import rollout

PARAMS = SamplingParams(n=8, max_tokens=6, top_k=20, top_p=0.9, min_p=0.01, ignore_eos=True, seed=0)


class FourBitProducts(Watcher):
    """The rows, outputs and inputs of each product that is left to bitsandbytes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def observe(self, operation, args, *_):
        if "gemm_4bit" in operation.name():
            self.shapes.add((args[0].shape[:-1].numel(), *args[2]))


def assert_logprobs_are_the_models(model, half):
    (output,) = model.fast_generate("one two", PARAMS)
    with torch.no_grad():
        plain = [
            tiny.plain_logprobs(model, output.prompt_token_ids, c.token_ids).cpu()
            for c in output.outputs
        ]
    ours = [
        step[token].logprob
        for c in output.outputs
        for token, step in zip(c.token_ids, c.logprobs, strict=True)
    ]
    assert tiny.distance(torch.tensor(ours), torch.cat(plain)) < 4 * torch.finfo(half).eps


@pytest.mark.parametrize(
    "name", ["qwen2", "phi3"]
)  # decoded by our own layers, and through the model's
def test_no_weight_is_dequantised_at_every_token_and_none_changes(
    folder_of, name, bits, half, seen
):
    model = tiny.load(folder_of(name), dtype=None, load_in_4bit=True).eval()
    before = [tensor.clone() for tensor in model_tensors(model)]
    assert_logprobs_are_the_models(model, half)
    replays = seen.replays
    with FourBitProducts() as watcher:
        model.fast_generate("one two", PARAMS)

    assert seen.replays > replays
    assert all(has_fused_gemm(model.device, half, *shape, 64) for shape in watcher.shapes)
    # bitsandbytes has a fused kernel for eight rows of weights this small on every card but a V100.
    assert bool(watcher.shapes) == (torch.cuda.get_device_capability() > (7, 0))
    assert all(map(torch.equal, model_tensors(model), before))


@pytest.mark.parametrize("rows", [2, 600])  # fused on every card, and on none
def test_joined_weights_give_each_layers_own_output(folder_of, bits, half, rows):
    attention = (
        tiny.load(folder_of("qwen2"), dtype=None, load_in_4bit=True)
        .base_model.model.model.layers[0]
        .self_attn
    )
    layers = [layer.base_layer for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    x = torch.randn(rows, 64).to("cuda", half)
    with torch.no_grad():
        for layer in layers:
            layer.bias.copy_(torch.randn(layer.bias.shape))
        (product,) = products([layers], Budget(half, [2, 600], 2**20))
        with FourBitProducts() as watcher:
            outputs = product(x)
        assert watcher.shapes == ({(2, 128, 64)} if rows == 2 else set())
        for output, layer in zip(outputs, layers, strict=True):
            assert tiny.distance(output.float(), layer(x).float()) < 2 * torch.finfo(half).eps


@pytest.mark.one_card
def test_without_room_for_copies_it_still_decodes(load, half, monkeypatch):
    model = load().eval()
    monkeypatch.setattr(
        memory, "cache_bytes", lambda *_: 8 * 46 * 32 + 63 * 256
    )  # the sampler's share, and the cache
    with FourBitProducts() as watcher:
        assert_logprobs_are_the_models(model, half)
    assert (8, 32, 64) in watcher.shapes  # The keys' weights were not joined with any others.


@pytest.mark.one_card
@pytest.mark.parametrize("bits", [16], indirect=True)
def test_an_interrupted_calls_graphs_end_with_it(load, monkeypatch):
    """Ended later, by the garbage collector, they would free the cuBLAS workspace that the next call's graphs use."""
    model, live = load().eval(), set()
    expected = model.fast_generate("a", PARAMS)[0].outputs
    end, reset, extend = torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.reset, Row.extend

    def interrupt(row, tokens):
        if live:
            raise KeyboardInterrupt
        extend(row, tokens)

    with monkeypatch.context() as patch:
        patch.setattr(
            torch.cuda.CUDAGraph, "capture_end", lambda graph: live.add(id(graph)) or end(graph)
        )
        patch.setattr(
            torch.cuda.CUDAGraph, "reset", lambda graph: live.discard(id(graph)) or reset(graph)
        )
        patch.setattr(Row, "extend", interrupt)
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last traceback
            model.fast_generate("a", PARAMS)
    assert kept.traceback
    assert not live
    assert [c.token_ids for c in model.fast_generate("a", PARAMS)[0].outputs] == [
        c.token_ids for c in expected
    ]


@pytest.mark.one_card
@pytest.mark.parametrize("is_packed", [True, False])
def test_attention_never_goes_to_cudnn(folder_of, monkeypatch, is_packed):
    monkeypatch.setattr(fast_paths, "has_known_layers", lambda _: is_packed)
    model, allowed = tiny.load(folder_of()).train(), set()
    policy = Policy.of(model)

    class Attention(Watcher):
        def observe(self, operation, *_):
            if "attention" in operation.name() and "backward" not in operation.name():
                allowed.add(torch.backends.cuda.cudnn_sdp_enabled())

    def step():
        model.fast_generate("one two", SamplingParams(max_tokens=2))
        batch = tiny.batch(policy, [TokenSequence((5, 6, 7), (8, 9, 10), (True,) * 3)] * 2)
        scoring.predict(policy, batch.inputs, 1.0, keep=Keep.INPUT).logprobs(batch.targets)[
            0
        ].sum().backward()

    step()  # The self-checks run the model's own attention, at a few fixed lengths.
    with Attention():
        step()
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.one_card
@pytest.mark.parametrize("bits", [16], indirect=True)
def test_graphs_with_merged_rows_are_replayed_under_new_weights(load, half, seen, monkeypatch):
    model, shapes, decode_token = load().eval(), [], Decoder.decode_token
    params = SamplingParams(n=3, max_tokens=10, temperature=0.2, ignore_eos=True, seed=0)
    with AutoEngine(Policy.of(model)) as engine:
        engine.new_seed()  # The self-checks run now.
        engine.release()
        monkeypatch.setattr(
            builtin, "costs_of", lambda *_: Costs(lambda inputs, _: 100 + inputs, lambda _: 0.0)
        )
        monkeypatch.setattr(
            Decoder, "decode_token", lambda *args: shapes.append(args[1]) or decode_token(*args)
        )
        for seed in (3, 4, 3):
            tiny.warm_up(model, seed)
            engine.weights_changed()
            captured, replays = len(shapes), seen.replays
            completions = rollout(engine, [(5, 6, 7)], params)
            engine.pause()
            with torch.no_grad():
                plain = [
                    tiny.plain_logprobs(model, (5, 6, 7), c.token_ids, 0.2).cpu()
                    for c in completions
                ]
            ours = torch.tensor([c.logprobs for c in completions])
            assert (ours - torch.stack(plain)).abs().max() < 100 * torch.finfo(
                half
            ).eps  # The logits are times 5.
    assert len(shapes) == captured
    assert seen.replays > replays
    assert any(shape.draws for shape in shapes)
