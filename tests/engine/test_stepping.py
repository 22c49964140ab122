import gc
import weakref

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine.runner import Runner
from fastgrpo.engine.types import Request
from fastgrpo.policy.engines import AutoEngine, best_engine, generate
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import GREEDY, HOT, PROMISES, PROMPTS, alone, finish


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize(("name", "kind"), [("llama", "BuiltinEngine"), ("bloom", "PaddedEngine")])
def test_the_engine_keeps_its_promises(folder_of, name, kind, promise):
    model = tiny.load(folder_of(name)).eval()
    engine = best_engine(Policy.of(model))
    assert type(engine).__name__ == kind
    promise(model, engine)


def test_a_request_joins_its_kind_once_nothing_older_waits(llama):
    with best_engine(Policy.of(llama.eval())) as engine:
        engine.submit(Request(0, PROMPTS[0], GREEDY, "a"))
        engine.step()
        engine.submit(Request(1, PROMPTS[0], HOT, "b"))
        engine.submit(Request(2, PROMPTS[0], GREEDY, "c"))
        engine.step()
        assert [bool(row.token_ids) for row in engine.rows.values()] == [True, False, False]
        engine.cancel(1)
        engine.step()
        assert [bool(row.token_ids) for row in engine.rows.values()] == [True, True]


def test_waiting_requests_outlast_running_out_of_memory(llama, monkeypatch):
    policy = Policy.of(llama.eval())
    requests = [
        Request(number, PROMPTS[number % 3], params, f"seed {number}")
        for number, params in enumerate([HOT, GREEDY] * 4)
    ]
    expected = [alone(AutoEngine(policy), request).token_ids for request in requests]

    def run_out(*_):
        raise torch.OutOfMemoryError

    with AutoEngine(policy) as engine:
        for request in requests:
            engine.submit(request)
        engine.step()
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "decoder", run_out)
            engine.step()
        assert policy.memory.max_rows == 2  # half of the four that ran
        ended = finish(engine)
    assert [ended[request.id].token_ids for request in requests] == expected


def test_a_release_frees_the_cache_and_changes_no_sample(llama):
    policy = Policy.of(llama.train())
    params = SamplingParams(n=2, max_tokens=30, repetition_penalty=1.3, ignore_eos=True, seed=0)
    expected = [
        completion.token_ids for group in generate(policy, PROMPTS, params) for completion in group
    ]
    with AutoEngine(policy) as engine:
        for request in engine.requests(PROMPTS, params):
            engine.submit(request)
        assert engine.step() == []
        cache = weakref.ref(engine._inner._parts.runner.cache)
        engine.release()
        gc.collect()
        assert cache() is None
        assert policy.model.training
        assert [
            completion.token_ids for _, completion in sorted(finish(engine).items())
        ] == expected
