import gc
import weakref

import pytest

from fastgrpo import SamplingParams
from fastgrpo.model.engines import AutoEngine, best_engine, generate
from fastgrpo.model.runtime import Runtime
from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.scheduler import Layout, Scheduler
from fastgrpo.rollout.types import Request
from tests import tiny
from tests.rollout.contract import PROMISES, PROMPTS, finish


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize(("name", "kind"), [("llama", "BuiltinEngine"), ("lfm2", "PaddedEngine")])
def test_the_engine_keeps_its_promises(folder_of, name, kind, promise):
    model = tiny.load(folder_of(name)).eval()
    engine = best_engine(Runtime.of(model))
    assert type(engine).__name__ == kind
    promise(model, engine)


def test_a_release_frees_the_cache_and_changes_no_sample(llama):
    runtime = Runtime.of(llama.train())
    params = SamplingParams(n=2, max_tokens=30, repetition_penalty=1.3, ignore_eos=True, seed=0)
    expected = [completion.token_ids for group in generate(runtime, PROMPTS, params) for completion in group]
    with AutoEngine(runtime) as engine:
        for request in engine.requests(PROMPTS, params):
            engine.submit(request)
        assert engine.step() == []
        cache = weakref.ref(engine._inner._active[1].cache)
        engine.release()
        gc.collect()
        assert cache() is None
        assert runtime.model.training
        assert [completion.token_ids for _, completion in sorted(finish(engine).items())] == expected


def test_the_scheduler_shares_a_prompt_and_reuses_places_without_a_model():
    prompts = [(1, 2)] * 3 + [(3,), (4,)]
    rows = [Row(Request(0, prompt, SamplingParams(), ""), 5, None, set()) for prompt in prompts]
    scheduler = Scheduler(Layout(prompts=1, prompt_length=2, slots=2, slot_length=5), rows)
    assert scheduler.admit() == ([(rows[0], 0, 2), (rows[1], 0, 7)], True)
    assert scheduler.admit() is None  # No slot is free.
    assert scheduler.update(rows[1:])
    assert scheduler.admit() == ([(rows[2], 0, 2)], False)
    assert scheduler.update(rows[2:])
    assert scheduler.admit() is None  # A slot is free, but a running row still reads the one cached prompt.
    assert scheduler.update(rows[3:])
    assert scheduler.admit() == ([(rows[3], 0, 2)], True)
