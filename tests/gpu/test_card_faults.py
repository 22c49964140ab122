"""Faults of torch, vLLM and bitsandbytes that only a card shows. The simulated one copies each of them."""

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import graphs
from fastgrpo.kernels import attention
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.patches.vllm.isolation import OwnStream
from fastgrpo.policy import fast_paths
from fastgrpo.policy.policy import Policy
from tests import simulated_gpu, tiny
from tests.gpu.test_trainers import SHORT, varied, with_a_low_loss_scale
from tests.policy.test_longrope import LONGROPE, assert_each_row_is_as_alone
from tests.training.runs import make_trainer, moved

pytestmark = pytest.mark.one_card


@pytest.fixture
def small_gemma(folder_of):
    """One key head and a window, as Gemma 3 1B and 270M have."""
    return folder_of("gemma3", num_key_value_heads=1, sliding_window=32)


@pytest.mark.parametrize("length", [64, 65, 97])
def test_one_key_head_under_a_window(small_gemma, length):
    model = tiny.load(small_gemma).eval()
    prompt = torch.randint(4, 40, [length]).tolist()
    (output,) = model.fast_generate(
        {"prompt_token_ids": prompt}, SamplingParams(max_tokens=3, ignore_eos=True)
    )
    plain = model.get_base_model()
    plain.config._attn_implementation = "eager"
    with torch.no_grad():
        expected = tiny.plain_logprobs(plain, prompt, output.outputs[0].token_ids).sum().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.skipif(not simulated_gpu.is_active(), reason="a later torch may have mended the fault")
def test_the_self_check_would_catch_keys_at_head_stride_0(small_gemma, monkeypatch):
    gather = attention._gather

    def without_a_copy(packed, places, heads):
        return gather(packed, places, packed.shape[1]).expand(-1, heads, -1)

    monkeypatch.setattr(attention, "_gather", without_a_copy)
    with pytest.raises(SelfCheckError, match="after 97 tokens"):
        fast_paths.packs(Policy.of(tiny.load(small_gemma)))


def test_a_reward_may_sample_from_another_model(folder_of, seen, tmp_path):
    judge, model = (tiny.load(folder_of(name), dtype=None) for name in ("qwen3", "llama"))

    def judged(completion_ids, **_):
        judge.fast_generate("good?", SamplingParams(max_tokens=3, ignore_eos=True))
        return varied(completion_ids)

    trainer = make_trainer(
        model, tmp_path, judged, generation_kwargs={"ignore_eos": True}, max_steps=3, **SHORT
    )
    assert moved(with_a_low_loss_scale(trainer)).isfinite().all()
    assert seen.replays


def test_live_graphs_never_share_a_stream():
    device, streams = torch.device("cuda", 0), []
    x = torch.ones(2, device=device)

    def work():
        streams.append(torch.cuda.current_stream())
        x.add_(1)

    with graphs.cuda_graphs(device) as first:
        replay = first(work)
        for _ in range(40):  # more than torch has streams
            torch.cuda.Stream()
            with graphs.cuda_graphs(device) as other:
                other(work)
        replay()
    assert streams[0] not in streams[2:]
    assert len(set(streams)) == 2


def test_vllm_has_its_stream_only_during_our_calls():
    own, default = OwnStream(torch.device("cuda", 0)), torch.cuda.default_stream()
    with own.entered():
        assert torch.cuda.current_stream() != default
        torch.cuda.set_stream(
            vllms := torch.cuda.Stream()
        )  # as its `current_stream` does at the first call
    assert torch.cuda.current_stream() == default

    def fail():
        with own.entered():
            assert torch.cuda.current_stream() == vllms
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert torch.cuda.current_stream() == default


def test_longrope_keeps_its_graphs(folder_of, seen):
    model = tiny.load(folder_of("phi3", **LONGROPE))
    assert fast_paths.builtin_engine(Policy.of(model)).graphs
    replays = seen.replays
    assert_each_row_is_as_alone(model)
    assert seen.replays > replays


def test_losing_the_graphs_is_not_silent(folder_of, caplog):
    model = tiny.load(folder_of("granite"))
    model.get_base_model().model.rotary_emb.register_forward_hook(
        lambda _, __, angles: angles[0].sum().item() and None
    )
    assert fast_paths.builtin_engine(Policy.of(model)).graphs is None
    assert "GraniteForCausalLM decodes without CUDA graphs" in caplog.text
