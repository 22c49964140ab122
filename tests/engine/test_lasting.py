"""One built-in engine for a whole run: what it keeps from step to step, and what it must not."""

import dataclasses
import gc
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from transformers import DynamicCache

from fastgrpo import SamplingParams
from fastgrpo.engine.runner import Runner
from fastgrpo.engine.types import Request
from fastgrpo.kernels import decode_cpu
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE
from tests.engine.contract import GREEDY, PROMPTS, assert_greedy, finish

SAMPLED = SamplingParams(n=3, max_tokens=40, temperature=0.7, ignore_eos=True, seed=0)


def rollout(engine, prompts, params):
    """Unlike `generate`, it does not release the engine."""
    for request in engine.requests(prompts, params):
        engine.submit(request)
    return [completion for _, completion in sorted(finish(engine).items())]


def assert_logprobs_are_the_models(model, prompts, params, completions):
    for completion in completions:
        prompt = prompts[completion.request_id // params.n]
        expected = (
            tiny.plain_logprobs(model, prompt, completion.token_ids, params.temperature)
            .detach()
            .cpu()
        )
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)


@pytest.fixture
def engine(llama):
    with best_engine(Policy.of(llama.eval())) as engine:
        yield engine


@pytest.fixture
def prefilled(engine, monkeypatch):
    """The tokens of each prefill."""
    calls, prefill = [], Runner.prefill

    def recorded(runner, prefills):
        calls.extend(each.ids[each.start :] for each in prefills)
        return prefill(runner, prefills)

    monkeypatch.setattr(Runner, "prefill", recorded)
    return calls


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_prompts_that_share_a_prefix_get_the_models_logprobs(folder_of, name):
    model = tiny.load(folder_of(name)).eval()
    system, params = tuple(range(8, 28)), dataclasses.replace(SAMPLED, max_tokens=6)
    with best_engine(Policy.of(model)) as engine:
        for prompts in (
            [(*system, 5, 6), (*system, 7), system, (8, 9, 4), (8,)],
            [(*system, 5, 6, 7), (*system, 7)],
        ):
            assert_logprobs_are_the_models(model, prompts, params, rollout(engine, prompts, params))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it is the CPU's attention")
def test_a_large_batch_on_a_cpu_reads_the_cache_in_place(folder_of, monkeypatch):
    model, calls, attend = tiny.load(folder_of("gemma2")).eval(), [], decode_cpu.decode_attention
    monkeypatch.setattr("fastgrpo.engine.cache.CHEAP_COPY_BYTES", 0)
    monkeypatch.setattr(
        decode_cpu, "decode_attention", lambda *args: calls.append(len(args[0])) or attend(*args)
    )
    params = dataclasses.replace(SAMPLED, n=9, max_tokens=8, temperature=2.0)
    with best_engine(Policy.of(model)) as engine:
        assert_logprobs_are_the_models(model, PROMPTS, params, rollout(engine, PROMPTS, params))
    assert max(calls) == 27


def test_a_prompt_is_reused_until_the_weights_change(llama, engine, prefilled):
    rollout(engine, [(5, 6, 7, 8)], GREEDY)
    engine.pause()
    rollout(engine, [(5, 6, 7, 8), (5, 6, 9)], GREEDY)
    assert prefilled == [(5, 6, 7, 8), (9,)]
    tiny.warm_up(llama, seed=3)
    engine.weights_changed()
    assert_greedy(llama, (5, 6, 7, 8), rollout(engine, [(5, 6, 7, 8)], GREEDY)[0], 20)


def test_rows_that_run_out_of_pages_are_set_aside_and_write_the_same_tokens(
    llama, engine, prefilled
):
    expected = rollout(engine, PROMPTS, SAMPLED)
    assert len(prefilled) == 3
    with dataclasses.replace(engine, cache_bytes=lambda: 100_000) as small:
        completions = rollout(small, PROMPTS, SAMPLED)
        assert 0 < small._parts.runner.cache.nbytes < 100_000
    assert len(prefilled) > 6
    assert [c.token_ids for c in completions] == [c.token_ids for c in expected]
    assert_logprobs_are_the_models(llama, PROMPTS, SAMPLED, completions)


def test_a_late_long_request_starts_at_once_and_the_cache_grows_for_it(llama, engine):
    engine.submit(Request(0, PROMPTS[0], GREEDY, "a"))
    engine.step()
    held = engine.held_bytes
    engine.submit(Request(1, PROMPTS[2] * 3, dataclasses.replace(GREEDY, max_tokens=50), "b"))
    engine.step()
    assert all(row.token_ids for row in engine.rows.values())
    assert engine.held_bytes > held + 66 * 512
    ended = finish(engine)
    assert_greedy(llama, PROMPTS[0], ended[0], 20)
    assert_greedy(llama, PROMPTS[2] * 3, ended[1], 50)
    engine.release()
    assert engine.held_bytes == 0


@torch.no_grad()
def test_under_new_weights_a_running_row_keeps_its_keys_and_a_new_one_gets_its_own(llama, engine):
    engine.submit(Request(0, PROMPTS[2], GREEDY, "a"))
    engine.step()
    known, cache = engine.rows[0].all_ids, DynamicCache()
    llama(
        input_ids=torch.tensor([known[:-1]], device=DEVICE), past_key_values=cache, use_cache=True
    )
    engine.pause()
    tiny.warm_up(llama, seed=3)
    engine.weights_changed()
    engine.submit(Request(1, PROMPTS[2], GREEDY, "b"))
    ended = finish(engine)

    assert_greedy(llama, PROMPTS[2], ended[1], 20)
    rest = torch.tensor([(PROMPTS[2] + ended[0].token_ids)[len(known) - 1 : -1]], device=DEVICE)
    expected = (
        llama(input_ids=rest, past_key_values=cache, use_cache=True)
        .logits[0]
        .log_softmax(1)
        .amax(1)
        .cpu()
    )
    torch.testing.assert_close(
        torch.tensor(ended[0].logprobs[-len(expected) :]), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("fused", [True, False])
def test_graphs_outlive_a_pause_only_with_the_fused_step(engine, fused):
    captured = []

    def capture(work):
        captured.append(work)
        work()
        return work

    engine = dataclasses.replace(engine, graphs=lambda: nullcontext(capture))
    engine.fused_dtype, counts = engine.fused_dtype if fused else None, []
    for temperature in (0.7, 0.7, 0.7, 1.1):
        rollout(
            engine, PROMPTS, dataclasses.replace(SAMPLED, max_tokens=4, temperature=temperature)
        )
        engine.weights_changed()
        counts.append(len(captured))
    assert 0 < counts[0] <= counts[1] <= counts[2] < counts[3]
    assert (counts[1] == counts[2]) == fused


@pytest.mark.parametrize(
    "graphs", [None, lambda: nullcontext(lambda work: work() or work)], ids=["eager", "padded"]
)
def test_earlier_rollouts_change_no_bit_of_a_later_one(engine, graphs):
    fresh, used = (dataclasses.replace(engine, graphs=engine.graphs or graphs) for _ in range(2))
    with fresh, used:
        rollout(
            used,
            [PROMPTS[2] * 2, *PROMPTS],
            dataclasses.replace(SAMPLED, n=6, temperature=0.2, max_tokens=20),
        )
        used.weights_changed()
        params = dataclasses.replace(SAMPLED, temperature=0.2)
        assert rollout(used, PROMPTS[1:], params) == rollout(fresh, PROMPTS[1:], params)


def test_an_error_in_a_prefill_leaves_no_page_that_was_never_written(llama, engine, monkeypatch):
    engine.submit(Request(0, PROMPTS[2], GREEDY, "a"))
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "prefill", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step()
    assert_greedy(llama, PROMPTS[2], finish(engine)[0], 20)


@pytest.mark.parametrize("trains", [True, False])
def test_nothing_piles_up_from_rollout_to_rollout(engine, trains):
    draw, params, rows, held = (
        random.Random(0),
        SamplingParams(n=2, max_tokens=2, seed=0),
        weakref.WeakSet(),
        [],
    )
    for _ in range(12):
        for request in engine.requests([tuple(draw.choices(range(40), k=30))], params):
            engine.submit(request)
        rows.update(engine.rows.values())
        finish(engine)
        if trains:
            engine.weights_changed()
        held.append((engine.held_bytes, engine._parts.scheduler.pool.size))
    gc.collect()
    assert held[-1] == held[4]
    assert len(rows) <= 2
