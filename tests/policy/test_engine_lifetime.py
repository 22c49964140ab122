"""One `AutoEngine` for a whole run: what it keeps while it is paused, and what it gives way to."""

import copy
import gc
import pickle
from dataclasses import dataclass, replace

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine.base import Engine
from fastgrpo.engine.types import Request
from fastgrpo.policy import engines, memory, scoring
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE
from tests.engine.contract import GREEDY, PROMISES, PROMPTS, assert_greedy, finish

GROUP = [TokenSequence((5,) * 10, (row,) * 40, (True,) * 40) for row in range(8)]
CACHE_BYTES = 2**30


@pytest.fixture
def paused(llama):
    """In the middle of one request, on a model that trains."""
    with AutoEngine(Policy.of(llama.train())) as engine:
        engine.submit(Request(0, PROMPTS[2], GREEDY, "a"))
        assert engine.step() == []
        engine.pause()
        yield engine


@dataclass(eq=False)
class LargeCache(Engine):
    """Stands for an engine whose cache fills much of the device."""

    def advance(self, rows):
        pass

    @property
    def held_bytes(self):
        return CACHE_BYTES


@pytest.fixture
def holder(llama, monkeypatch):
    monkeypatch.setattr(
        engines, "best_engine", lambda policy: LargeCache(policy.model, policy.tokenizer, 99)
    )
    with AutoEngine(Policy.of(llama)) as engine:
        engine.submit(Request(0, PROMPTS[0], GREEDY, "a"))
        engine.step()
        engine.pause()
        yield engine


def test_it_keeps_the_promises_of_the_engine_inside_it(llama):
    for promise in PROMISES:
        promise(llama.eval(), AutoEngine(Policy.of(llama)))


def test_a_pause_gives_the_model_back_and_keeps_the_engine(folder_of):
    policy = Policy.of(tiny.load(folder_of(), dtype=torch.float16).train())

    def state():
        return {module.training for module in policy.model.modules()}, torch.is_autocast_enabled(
            policy.device.type
        )

    with AutoEngine(policy) as engine:
        engine.submit(Request(0, PROMPTS[0], SamplingParams(max_tokens=99, ignore_eos=True), "a"))
        inners = set()
        for give_back in (engine.pause, engine.weights_changed, engine.release):
            engine.step()
            inners.add(engine._inner)
            assert state() == ({False}, True)
            give_back()
            assert state() == ({True}, False)
    assert len(inners) == 1


def test_another_engine_takes_its_place_and_it_goes_on_afterwards(llama, paused):
    llama.fast_generate("a")
    assert paused._inner is None
    assert llama.training
    assert_greedy(llama, PROMPTS[2], finish(paused)[0], 20)


def test_each_token_has_the_version_that_the_policy_had(llama, paused):
    before = len(paused.rows[0].token_ids)
    Policy.of(llama).version = 3
    paused.weights_changed()
    completion = finish(paused)[0]
    assert completion.versions == (0,) * before + (3,) * (20 - before)


def test_a_copy_of_the_model_leaves_the_engine_alone(llama, paused):
    inner = paused._inner
    assert b"AutoEngine" not in pickle.dumps(llama)
    copy.deepcopy(llama).fast_generate("a")
    assert paused._inner is inner is not None


def test_it_notices_that_another_engine_has_become_the_best(llama, paused, monkeypatch):
    monkeypatch.setattr(engines.fast_paths, "builtin_engine", lambda _: None)
    assert_greedy(llama, PROMPTS[2], finish(paused)[0], 20)
    assert type(paused._inner).__name__ == "PaddedEngine"


def test_rows_keep_their_tokens_when_sampling_runs_out_of_memory(llama, paused, monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError

    before = tuple(paused.rows[0].token_ids)
    monkeypatch.setattr(paused._inner, "advance", run_out)
    paused.step()
    assert tuple(paused.rows[0].token_ids) == before != ()
    assert_greedy(llama, PROMPTS[2], finish(paused)[0], 20)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="tests/gpu has the rule for a GPU")
@pytest.mark.parametrize(("room", "stays"), [(2**28, True), (2**20, False), (2**10, False)])
def test_on_a_cpu_the_cache_stays_only_if_the_update_is_the_same_beside_it(
    llama, holder, monkeypatch, room, stays
):
    monkeypatch.setattr(memory, "usable_bytes", lambda _: room + CACHE_BYTES - holder.held_bytes)
    scorer = scoring.Scorer(Policy.of(llama))
    assert scorer.micro_batches(GROUP) == [scoring.MicroBatch(GROUP, can_shrink=True)]
    assert bool(holder.held_bytes) == stays


@pytest.mark.parametrize(
    ("checkpointing", "is_idle", "stays"),
    [(True, True, False), (True, False, True), (None, True, True)],
)
def test_with_checkpointing_on_a_cpu_an_idle_engine_is_freed(
    llama, holder, checkpointing, is_idle, stays
):
    if is_idle:
        holder.cancel(0)
    scoring.Scorer(Policy.of(llama), checkpointing).micro_batches(GROUP)
    assert bool(holder.held_bytes) == stays


def test_the_cache_gives_way_to_the_optimizer_even_if_nothing_is_scored(llama, holder, monkeypatch):
    monkeypatch.setattr(memory, "usable_bytes", lambda _: 2 * tiny.trainable(llama).nbytes)
    assert scoring.Scorer(Policy.of(llama)).micro_batches([]) == []
    assert not holder.held_bytes


def test_after_running_out_of_memory_the_cache_goes_before_micro_batches_shrink(llama, holder):
    scorer, tried = scoring.Scorer(Policy.of(llama)), []
    for _ in range(2):
        holder.step()
        holder.pause()
        for attempt in scorer.attempts(GROUP):
            with attempt:
                tried.append((len(attempt.micro_batches), holder.held_bytes))
                scorer.score(attempt.micro_batches[0], 1.0)
                if holder.held_bytes:
                    raise torch.OutOfMemoryError
    assert tried == [(1, CACHE_BYTES), (1, 0), (1, 0)]


def test_a_trainers_copy_of_the_policy_makes_room_in_the_same_engine(llama, holder):
    own = replace(Policy.of(llama))
    assert own.memory.make_room()
    assert not holder.held_bytes
    assert holder.rows
    assert not own.memory.make_room()
    assert not Policy.of(llama).memory.make_room()


def test_caps_end_with_the_copy_that_learned_them(llama):
    policy = Policy.of(llama)
    policy.memory.halve_rows(16)
    policy.memory.halve_tokens(1000)
    own = replace(policy)
    assert own.memory.max_rows == 8
    assert len(scoring.Scorer(own).micro_batches(GROUP * 4)) == 1
    own.memory.halve_rows(16)
    own.memory.halve_tokens(100)
    assert len(scoring.Scorer(own).micro_batches(GROUP)) == len(GROUP)
    assert (policy.memory.max_rows, policy.memory.max_tokens) == (8, 500)


def test_the_policy_does_not_keep_a_forgotten_engine_alive(llama):
    engine = AutoEngine(Policy.of(llama))
    engine.new_seed()
    engine.pause()
    assert Policy.of(llama).memory.engine is engine
    del engine
    gc.collect()
    assert Policy.of(llama).memory.engine is None
