"""Packed groups and the fused head, against each model's ordinary forward pass over one sequence at a time."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastgrpo.engine.padded import PaddedEngine
from fastgrpo.kernels.attention import Segment
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.layers.activations import Keep
from fastgrpo.patches import recurrence
from fastgrpo.policy import fast_paths, packing, scoring
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE


def sequences():
    """Prompts and completions from one token to more than a block's worth, some masked, and some alike."""
    generator = random.Random(0)

    def draw(length):
        return tuple(generator.choices(range(len(tiny.VOCABULARY)), k=length))

    system, answer, long = draw(4), draw(12), draw(70)
    groups = [
        (system + draw(5), [answer[:7], draw(1), answer, answer[:3] + draw(4), answer]),
        (draw(1), [draw(3), long, long[:66] + draw(3)]),
        (system + draw(5), [draw(2), draw(8)]),
        (draw(66), [draw(6)]),
    ]
    return [
        TokenSequence(prompt, ids, tuple(place % 5 != 3 for place in range(len(ids))))
        for prompt, completions in groups
        for ids in completions
    ]


def our_logprobs(model, keep=Keep.ALL):
    ours = Policy.of(model)
    batch = tiny.batch(ours, sequences())
    with ours.autocast():
        return batch.per_token(
            scoring.predict(ours, batch.inputs, 0.8, keep=keep).logprobs(batch.targets)[0]
        )


def assert_matches_plain(model, tolerance=1e-4, keep=Keep.ALL):
    model.train()
    actual = our_logprobs(model, keep)
    upstream = torch.randn_like(actual)
    actual.backward(upstream)
    gradient = tiny.gradient(model)
    expected = torch.cat(
        [
            tiny.plain_logprobs(model, e.prompt_ids, e.completion_ids, 0.8)[list(e.mask)]
            for e in sequences()
        ]
    )
    expected.backward(upstream)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert tiny.distance(gradient, tiny.gradient(model)) < tolerance


@pytest.mark.parametrize("keep", Keep)
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_logprobs_and_gradients(folder_of, name, keep):
    model = tiny.load(folder_of(name))
    assert fast_paths.packs(Policy.of(model)) == (name in tiny.PACKED)
    assert fast_paths.fuses_head(Policy.of(model))
    assert_matches_plain(model, keep=keep)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "gpt2"])
def test_half_precision_passes_its_self_checks(folder_of, name, dtype):
    model = tiny.load(folder_of(name), dtype=dtype)
    assert fast_paths.packs(Policy.of(model))
    assert not isinstance(best_engine(Policy.of(model)), PaddedEngine)
    errors = our_logprobs(model) - our_logprobs(tiny.load(folder_of(name)))
    assert errors.abs().median() < 8 * torch.finfo(dtype).eps


def test_4bit_base(folder_of):
    model = tiny.load(folder_of(), load_in_4bit=True)
    assert fast_paths.packs(Policy.of(model))
    assert_matches_plain(model)


@pytest.mark.parametrize(
    ("lora", "fused"),
    [
        ({"use_dora": True}, True),
        ({"target_modules": ["q_proj", "embed_tokens"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_other_adapters(folder_of, lora, fused):
    model = tiny.load(folder_of(), lora)
    assert fast_paths.fuses_head(Policy.of(model)) == fused
    assert_matches_plain(model)


@pytest.mark.parametrize("name", ["llama", "qwen2"])  # an untied and a tied head
def test_whole_model(folder_of, name):
    model = tiny.plain(folder_of(name)).to(DEVICE)
    assert fast_paths.fuses_head(Policy.of(model, tiny.tokenizer()))
    assert_matches_plain(model)


def test_recomputation_happens_only_when_asked_and_replays_dropout(folder_of):
    model = tiny.load(folder_of(attention_dropout=0.3), {"lora_dropout": 0.3}).train()
    our_logprobs(model)  # runs the self-checks
    calls, gradients = [], []
    model.get_base_model().model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: calls.append(keep)
    )
    for keep in Keep:
        torch.manual_seed(0)
        our_logprobs(model, keep).sum().backward()
        gradients.append(tiny.gradient(model))
    assert calls == [Keep.ALL, Keep.BLOCK_INPUTS, *[Keep.INPUT] * 2, *[Keep.INPUT_ON_HOST] * 2]
    torch.testing.assert_close(gradients[1:], gradients[:1] * 3)


def test_a_prefix_is_run_once_and_no_logits_are_kept(llama):
    ours = Policy.of(llama)
    assert fast_paths.packs(ours)
    assert fast_paths.fuses_head(ours)
    assert fast_paths.fuses_layers(ours)
    shapes = []
    for module in (ours.model.model.layers[0].mlp, ours.model.lm_head):
        module.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    prompts, completions = (
        [(*range(20), *[own] * 10) for own in (1, 2)],
        [(5, 6, 7), (5, 6, 8), (5, 9, 7)] * 4,
    )
    batch = tiny.batch(
        ours, [TokenSequence(prompt, ids, (True,) * 3) for prompt in prompts for ids in completions]
    )
    assert len(scoring.predict(ours, batch.inputs, 1.0).hidden) == 2 * 6
    assert shapes == [(1, 20 + 2 * (10 + 3)), (1, 0)]


def test_later_micro_batches_do_not_look_at_the_whole_model_again(llama, monkeypatch):
    looks, has_lean_mlp = [], scoring.fusing.has_lean_mlp
    monkeypatch.setattr(fast_paths, "foreign_patches", lambda _: looks.append("patches") or [])
    monkeypatch.setattr(
        scoring.fusing, "has_lean_mlp", lambda model: looks.append("layers") or has_lean_mlp(model)
    )
    scorer = scoring.Scorer(Policy.of(llama), max_tokens=1)
    for _ in range(2):
        tiny.scored(scorer, sequences()[:2])
    assert looks == ["layers", "patches"]


def test_attention_grows_in_step_with_the_group(folder_of):
    ours = Policy.of(
        tiny.load(folder_of("gemma2"))
    )  # Its soft cap makes attention plain, countable products.
    costs = []
    for size in (4, 8, 12):
        batch = tiny.batch(
            ours,
            [TokenSequence(tuple(range(40)), (row,) * 20, (True,) * 20) for row in range(size)],
        )
        assert fast_paths.fuses_head(ours)
        assert fast_paths.fuses_layers(ours)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            scoring.predict(ours, batch.inputs, 1.0)
        costs.append(counter.get_total_flops())
    assert costs[2] - costs[1] == costs[1] - costs[0] > 0


def test_an_unknown_hybrid_is_caught_and_runs_padded(folder_of, monkeypatch, caplog):
    monkeypatch.setattr(fast_paths, "has_known_layers", lambda model: True)
    monkeypatch.setattr(recurrence, "_replaceable", lambda source: {})
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(SelfCheckError, match="packed attention on Lfm2ForCausalLM"):
            our_logprobs(tiny.load(folder_of("lfm2"), dtype=dtype))
    monkeypatch.delenv("FASTGRPO_STRICT")
    assert_matches_plain(tiny.load(folder_of("lfm2")))
    assert caplog.text.count("Using padded rows instead") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "wrong",
    [
        lambda own, prefix, _: Segment(own, range(own.start)),
        lambda own, prefix, overlap: Segment(own, prefix[: len(prefix) - overlap]),
    ],
    ids=["sees the other branches", "misses the tokens that it shares"],
)
def test_a_branch_with_the_wrong_context_is_caught(folder_of, monkeypatch, dtype, wrong):
    monkeypatch.setattr(packing, "Segment", wrong)
    with pytest.raises(SelfCheckError, match="rounding explains"):
        our_logprobs(tiny.load(folder_of(), dtype=dtype))


def test_an_unknown_step_after_the_head_is_caught(llama, monkeypatch, caplog):
    forward = llama.get_base_model().forward

    def capped(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = 50 * torch.tanh(output.logits / 50)
        return output

    llama.get_base_model().forward = capped
    monkeypatch.delenv("FASTGRPO_STRICT")
    assert_matches_plain(llama)
    assert "the fused head on LlamaForCausalLM failed" in caplog.text


def test_a_window_that_attention_is_not_told_of_runs_padded(llama):
    llama.config.sliding_window = 100
    assert not fast_paths.packs(Policy.of(llama))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("budget", [1, 60, 100, 10_000])
def test_split_keeps_order_and_the_budget(packed, budget):
    batches = packing.split(sequences(), budget, packed=packed)
    assert [sequence for batch in batches for sequence in batch] == sequences()
    assert all(
        len(batch) == 1 or packing.token_cost(batch, packed=packed) <= budget for batch in batches
    )
    assert (len(batches) == 1) == (budget == 10_000)


def test_split_keeps_a_group_whole_if_it_fits():
    groups = [
        [TokenSequence((prompt,) * 4, (row,) * 10, (True,) * 10) for row in range(3)]
        for prompt in (1, 2)
    ]
    assert packing.split(groups[0] + groups[1], 50, packed=True) == groups
