"""Real weights, from the Hub by name."""

import pytest
import torch

from fastgrpo import FastModel, SamplingParams
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.policy import fast_paths, scoring
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from tests import tiny

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_greedy_text_and_scores_are_those_of_transformers(name):
    model = tiny.load(name).eval()
    policy = Policy.of(model)
    assert isinstance(best_engine(policy), BuiltinEngine)
    assert fast_paths.fuses_head(policy)
    for output in model.fast_generate(
        ["The capital of France is", "1, 2, 3, 4, 5, 6,"], SamplingParams(temperature=0)
    ):
        prompt, ids = tuple(output.prompt_token_ids), tuple(output.outputs[0].token_ids)
        expected = model.generate(
            input_ids=torch.tensor([prompt], device=model.device),
            max_new_tokens=16,
            do_sample=False,
        )
        assert list(prompt + ids) == expected[0].tolist()
        batch = tiny.batch(policy, [TokenSequence(prompt, ids, (True,) * len(ids))])
        scored, _ = scoring.predict(policy, batch.inputs, 1.0).logprobs(batch.targets)
        torch.testing.assert_close(
            scored, tiny.plain_logprobs(model, prompt, ids), rtol=0, atol=5e-4
        )


@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True}, {"load_in_8bit": True}, {"dtype": "bfloat16"}, {"dtype": "float16"}],
    ids=str,
)
def test_low_precision_passes_its_self_checks(options):
    model, tokenizer = FastModel.from_pretrained(SMOL, **{"load_in_4bit": False} | options)
    assert isinstance(best_engine(Policy.of(model)), BuiltinEngine)
    (output,) = model.fast_generate(
        "1, 2, 3, 4, 5, 6,", SamplingParams(temperature=0, max_tokens=6)
    )
    assert output.outputs[0].text == " 7, 8,"
    expected = model.generate(
        **tokenizer(output.prompt, return_tensors="pt").to(model.device), max_new_tokens=6
    )
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected[0].tolist()
