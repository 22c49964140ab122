"""What a card keeps from one step to the next: its engine, and which product won each race."""

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import tuning
from fastgrpo.layers.activations import Keep
from fastgrpo.policy import memory
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.util import user_cache
from tests import tiny
from tests.gpu.test_decoding import PARAMS, FourBitProducts, assert_logprobs_are_the_models
from tests.gpu.test_trainers import varied, with_a_low_loss_scale
from tests.policy.test_engine_lifetime import CACHE_BYTES, holder  # noqa: F401
from tests.training.runs import logs

pytestmark = pytest.mark.one_card
GROUP = [TokenSequence((5,) * 100, (row,) * 600, (True,) * 600) for row in range(8)]


@pytest.mark.parametrize(
    ("checkpointing", "fitting", "stays"),
    [
        (None, (2500, Keep.ALL), True),
        (None, (300, Keep.BLOCK_INPUTS), False),
        ("offload", (1200, Keep.INPUT_ON_HOST), True),
        ("offload", (300, Keep.INPUT_ON_HOST), False),
    ],
)
def test_the_engine_stays_unless_the_update_would_recompute(
    llama,
    holder,  # noqa: F811
    monkeypatch,
    checkpointing,
    fitting,
    stays,
):
    scorer = Scorer(Policy.of(llama), checkpointing)
    room = scorer.footprint.update(*fitting) + memory.optimizer_bytes(llama)
    monkeypatch.setattr(
        memory,
        "usable_bytes",
        lambda device: room + CACHE_BYTES - holder.held_bytes * (device.type == "cuda"),
    )
    batches = scorer.micro_batches(GROUP)
    assert bool(holder.held_bytes) == stays
    assert (len(batches) > 1) == stays
    assert {batch.keep.recomputes for batch in batches} == {bool(checkpointing)}


def test_patched_trl_captures_its_graphs_once(folder_of, half, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from tests.with_trl.runs import make

    captures, begin = [], torch.cuda.CUDAGraph.capture_begin
    model = tiny.load(folder_of(), dtype=None)
    settings = {"use_vllm": True, "max_steps": 3, "max_completion_length": 6, "learning_rate": 0.5}
    settings |= {
        "vllm_sampling_params": SamplingParams(ignore_eos=True),
        "trainer": {"reward_funcs": varied},
    }
    trainer = with_a_low_loss_scale(make(model, tmp_path, [{"prompt": "one"}] * 8, **settings))

    def counted(*args, **options):
        captures.append(trainer.state.global_step)
        begin(*args, **options)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", counted)
    trainer.train()
    assert set(captures) == {0}
    # The engine that was kept samples from each step's weights.
    assert all(
        entry["sampling/sampling_logp_difference/mean"] < 30 * torch.finfo(half).eps
        for entry in logs(trainer)
    )
    assert not Policy.of(model).memory.held_bytes


def test_a_dense_copy_that_wins_its_race_is_used(load, half, winner):
    model, winner.name = load().eval(), "dense"
    assert_logprobs_are_the_models(model, half)
    with FourBitProducts() as watcher:
        model.fast_generate("one two", PARAMS)
    assert not watcher.shapes


def test_each_shape_is_timed_once_on_a_card(load, half, winner, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, winner.name = load().eval(), None
    timings, seconds = [], tuning._seconds
    monkeypatch.setattr(
        tuning, "_seconds", lambda *args: timings.append(seconds(*args)) or timings[-1]
    )
    assert_logprobs_are_the_models(model, half)
    races = len(list(tmp_path.glob("fastgrpo/timings/*/*")))
    assert len(timings) == 3 * races > 0
    assert min(timings) > 0

    user_cache._in_memory.clear()  # as in a new process
    load().fast_generate("one two", PARAMS)
    assert len(timings) == 3 * races


@pytest.mark.parametrize(
    ("fused", "dense", "expected"), [(30, 20, True), (20, 30, False), (20.2, 20, False)]
)
def test_the_faster_product_wins_and_a_tie_needs_no_copy(
    bits, winner, monkeypatch, fused, dense, expected
):
    winner.name = None
    monkeypatch.setattr(tuning, "_seconds", lambda _, __, product: 100 + (product() or 0))
    shape = f"a test of {fused} against {dense}"
    assert (
        tuning.dense_wins(torch.device("cuda", 0), shape, lambda: (lambda: fused, lambda: dense))
        == expected
    )
