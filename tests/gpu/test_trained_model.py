"""Loading a model on a card, evaluating it there, and exporting it from there."""

import statistics

import pytest
import torch

import fastgrpo
from tests import tiny
from tests.gpu.reference import in_16_and_4_bits, plain_twin, tolerance
from tests.training.runs import ROWS, Spy, vowels


def test_loading_asks_the_hub_for_no_kernels(folder_of):
    """On a GPU, transformers 5.27 fetches kernels unless it is told not to, and raises if the Hub is out of reach."""
    model, _ = fastgrpo.FastModel.from_pretrained(folder_of(), load_in_4bit=False)
    assert model.device.type == "cuda"
    assert not getattr(model, "use_kernels", False)


@in_16_and_4_bits
def test_evaluation_decodes_with_and_without_the_adapter(load, half, seen, tmp_path):
    model, reward = load(), Spy()
    twin, encode = plain_twin(model, tmp_path), tiny.tokenizer().encode
    greedy = {"num_generations": 2, "max_completion_length": 6, "generation_kwargs": {"top_k": 1}}
    result = fastgrpo.evaluate(model, reward, ROWS[:4], **greedy)

    @torch.no_grad()
    def check(estimates, call):
        assert estimates["reward"].value == pytest.approx(statistics.fmean(vowels(**call)))
        for prompt, ids in zip(call["prompts"], call["completion_ids"], strict=True):
            logprobs = tiny.plain_log_softmax(twin, encode(prompt), ids)
            chosen = logprobs[range(len(ids)), ids]
            torch.testing.assert_close(chosen, logprobs.amax(1), rtol=tolerance(half), atol=0)

    of_base, of_adapter = reward.calls
    check(result.adapter, of_adapter)
    with twin.disable_adapter():
        check(result.base, of_base)
    assert of_base["completion_ids"] != of_adapter["completion_ids"]
    assert seen.replays


@in_16_and_4_bits
def test_a_merged_export_gives_the_same_logits_on_a_cpu(load, half, tmp_path):
    model, ids = load(), torch.tensor([[5, 9, 12, 7, 30, 8, 21, 11]])
    twin = plain_twin(model, tmp_path / "adapter")
    model.save_pretrained_merged(tmp_path / "merged")
    merged = tiny.plain(tmp_path / "merged").float()
    expected = twin(ids).logits
    assert tiny.distance(merged(ids).logits, expected) < tolerance(half)
    with twin.disable_adapter():
        assert tiny.distance(twin(ids).logits, expected) > 2 * tolerance(half)


def test_a_model_loads_in_the_cards_precision_or_the_precision_that_was_forced(folder_of, half):
    assert tiny.load(folder_of(), dtype=None).dtype == half
