"""vLLM and the built-in engine mean the same by `SamplingParams`, and train alike."""

import collections

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.engine.contract import PROMISES
from tests.training.runs import logs, make_trainer, vowels
from tests.with_vllm.checks import PROMPTS, assert_shared, server


def completions(model, prompts=PROMPTS, **params):
    outputs = model.fast_generate(prompts, SamplingParams(**params))
    return [
        (c.token_ids, c.text, c.finish_reason, c.stop_reason)
        for output in outputs
        for c in output.outputs
    ]


def test_greedy_output_and_endings_are_the_builtin_engines(served, wide):
    builtin = tiny.load(wide())
    ids, text, _, _ = completions(builtin, temperature=0, max_tokens=12, ignore_eos=True)[0]
    endings = set()
    for params in [
        {"n": 2},
        {"repetition_penalty": 1.5},
        {"max_tokens": None, "ignore_eos": True},
        {"stop_token_ids": [ids[3]]},
        {"stop": text[2:4], "ignore_eos": True},
        {"stop": [text[2:4]], "ignore_eos": True, "include_stop_str_in_output": True},
        {"temperature": 2.0, "top_k": 1},
        {"temperature": 2.0, "top_p": 1e-3},
        {"temperature": 2.0, "min_p": 1.0},
    ]:
        expected = completions(builtin, **{"temperature": 0} | params)
        assert completions(served, **{"temperature": 0} | params) == expected, params
        endings |= {type(stop_reason) for *_, stop_reason in expected}
    assert endings == {int, str, type(None)}

    for model in (served, builtin):
        model.generation_config.eos_token_id = [tiny.EOS, ids[2]]
    assert completions(served, temperature=0) == completions(builtin, temperature=0)
    assert served.fast_generate([]) == []
    with pytest.raises(ValueError, match="leaves no room"):
        served.fast_generate("a" * 200)
    assert server(served).is_running


def test_the_temperature_is_applied_once(served):
    counts = collections.Counter(
        ids[0] for ids, *_ in completions(served, "a b", n=600, temperature=0.4, max_tokens=1)
    )
    seen = torch.tensor([counts[token] / 600 for token in range(len(tiny.VOCABULARY))])
    prompt = tiny.tokenizer().encode("a b")
    distances = [
        (tiny.plain_log_softmax(served, prompt, [0], t)[0].exp().cpu() - seen).abs().sum()
        for t in (0.4, 1, 0.16)
    ]
    assert distances[0] < 0.2 < min(distances[1:]) / 2


def test_seeds(served):
    def sample(prompts=PROMPTS, **params):
        return completions(served, prompts, n=4, ignore_eos=True, **params)

    first = sample(seed=1)
    assert len({tuple(ids) for ids, *_ in first}) == 8
    assert sample(PROMPTS[1:], seed=1) == first[4:]
    assert sample(seed=2) != first
    assert sample() != sample()


@pytest.mark.parametrize("in_4bit", [False, True])
def test_grpo_learns_and_logs_no_gap_under_top_p_and_min_p(wide, tmp_path, in_4bit):
    model = tiny.load(wide(), engine="vllm", load_in_4bit=in_4bit)
    sampling = {
        "temperature": 1.3,
        "top_p": 0.9,
        "min_p": 0.02,
        "max_completion_length": 6,
        "use_vllm": True,
    }
    learning = {
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "max_steps": 16,
        "per_device_train_batch_size": 16,
    }
    trainer = make_trainer(model, tmp_path, vowels, beta=0.01, **sampling, **learning)
    trainer.train()
    steps = logs(trainer)
    assert steps[-1]["reward"] > 1.5 * steps[0]["reward"] > 0
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 1e-3
    assert all(
        step["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
        for step in steps
    )
    assert_shared(model)


def test_the_engine_keeps_the_promises_of_the_others(served):
    for promise in PROMISES:  # in one test, since vLLM is slow to start
        promise(served, best_engine(Policy.of(served)))
        assert not server(served).llm.llm_engine.has_unfinished_requests()
