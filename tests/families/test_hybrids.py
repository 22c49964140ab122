"""The built-in engine on models with a recurrent state or attention sinks, and the check of other packages' scans."""

import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine.runner import Runner
from fastgrpo.kernels import selfcheck
from fastgrpo.kernels.scans import check_scan
from fastgrpo.patches import recurrence
from fastgrpo.policy.engines import best_engine, generate
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import PROMISES, PROMPTS
from tests.episodes.test_games import assert_sampled_by, play
from tests.families import models

pytestmark = pytest.mark.newest
NAMES = [*models.HYBRIDS, "gpt_oss"]


@pytest.mark.parametrize("promise", PROMISES[:4])
@pytest.mark.parametrize("name", NAMES)
def test_the_engine_keeps_its_promises(family, name, promise):
    model = tiny.load(family(name)).eval()
    promise(model, best_engine(Policy.of(model)))


@pytest.mark.parametrize("name", NAMES)
def test_a_rows_output_does_not_depend_on_its_neighbours(family, name):
    policy = Policy.of(tiny.load(family(name)).eval())
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    prompts = [
        *PROMPTS,
        PROMPTS[2][:9],
        PROMPTS[0],
    ]  # One begins as another does, and one comes twice.
    for prompt, (together,) in zip(prompts, generate(policy, prompts, params), strict=True):
        ((alone,),) = generate(policy, [prompt], params)
        assert together.token_ids == alone.token_ids
        assert together.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granite_hybrid"])
def test_later_turns_go_on_from_the_state_or_rebuild_it(family, monkeypatch, name):
    model, steps = tiny.load(family(name), max_seq_length=512), itertools.count()
    expected = play(model, 1)
    assert_sampled_by(model, expected)
    released = play(model, 1, after_step=lambda engine: next(steps) % 7 or engine.release())
    monkeypatch.setattr(Runner, "most_pages", lambda *_: 600)  # for one or two of the episodes
    for run in (released, play(model, 1)):
        assert [each.completion_ids for each in run] == [each.completion_ids for each in expected]


def running_sum(inputs, state, _):
    sums = inputs[0].cumsum(1) + (0 if state is None else state[:, None])
    return sums, sums[:, -1]


def detached(inputs, state, needs_end):
    return running_sum(inputs, state.detach() + 0 * state, needs_end)


@pytest.mark.parametrize(
    "broken", [detached, lambda inputs, state, _: running_sum(inputs, 0 * state, True)]
)
def test_a_kernel_that_drops_the_state_or_its_gradient_fails_its_check(broken):
    like = [torch.randn(2, 5, 3)]
    check_scan(running_sum, running_sum, like)
    with pytest.raises(ValueError, match="a result or a gradient is off"):
        check_scan(broken, running_sum, like)


@pytest.mark.parametrize("works", [True, False])
def test_an_installed_kernel_runs_only_if_it_passes(monkeypatch, caplog, works):
    calls = []

    def kernel(*arguments):
        calls.append(arguments)
        return (running_sum if works else detached)(*arguments)

    kernel.__wrapped__ = running_sum  # as transformers wraps its own version
    monkeypatch.delenv("FASTGRPO_STRICT")
    monkeypatch.setattr(selfcheck, "_results", weakref.WeakKeyDictionary())
    monkeypatch.setattr(recurrence, "_is_installed", lambda _: True)
    monkeypatch.setattr(
        recurrence, "check_scan", lambda fast, plain, _: check_scan(fast, plain, [x])
    )
    x = torch.randn(2, 5, 3)
    like = SimpleNamespace(device=torch.device("cuda"), shape=x.shape, dtype=x.dtype)
    scan = recurrence._fastest(
        lambda function, *rest: function(*rest), kernel, ("fla", "fla"), [like]
    )
    calls.clear()
    assert torch.equal(scan([x], x[:, 0], True)[0], x.cumsum(1) + x[:, :1])
    assert bool(calls) == works == ("the kernel from fla" not in caplog.text)
