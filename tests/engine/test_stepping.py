import gc
import weakref

import pytest

from fastgrpo import SamplingParams
from fastgrpo.policy.engines import AutoEngine, best_engine, generate
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import PROMISES, PROMPTS, finish


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize(("name", "kind"), [("llama", "BuiltinEngine"), ("bloom", "PaddedEngine")])
def test_the_engine_keeps_its_promises(folder_of, name, kind, promise):
    model = tiny.load(folder_of(name)).eval()
    engine = best_engine(Policy.of(model))
    assert type(engine).__name__ == kind
    promise(model, engine)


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
