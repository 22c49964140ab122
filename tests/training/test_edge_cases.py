"""Inputs on which other trainers are reported to go wrong, each held to the textbook's gradient."""

import functools
import math

import pytest
import torch
from tokenizers import processors

from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.training.runs import SETTINGS, Spy, logs, make_trainer, moved, vowels

ONE_STEP = {
    "max_steps": 1,
    "scale_rewards": "none",
    "per_device_train_batch_size": 16,
    "num_generations": 16,
}


def textbook_move(model, prompt_ids, completions, rewards):
    """Of one SGD step on one group, by the model's own forward pass."""
    mean = torch.tensor([math.nan if reward is None else reward for reward in rewards]).nanmean()
    for ids, reward in zip(completions, rewards, strict=True):
        if reward is not None and not math.isnan(reward):
            (tiny.plain_logprobs(model, prompt_ids, ids).sum() * (reward - mean)).backward()
    return SETTINGS["learning_rate"] * tiny.gradient(model) / sum(map(len, completions))


def check(make_model, folder, prompt_ids, prompt="question", reward=vowels, **settings):
    spy = Spy(reward)
    trainer = make_trainer(make_model(), folder, spy, [{"prompt": prompt}], **ONE_STEP | settings)
    move, (call,) = moved(trainer), spy.calls
    assert (
        tiny.distance(
            move, textbook_move(make_model(), prompt_ids, call["completion_ids"], reward(**call))
        )
        < 1e-3
    )
    return trainer, call["completion_ids"]


def test_a_completion_without_a_reward_is_left_out(folder_of, tmp_path):
    def some(completions, **_):
        return [None, math.nan, *(5 + reward for reward in vowels(completions[2:]))]

    check(
        lambda: tiny.load(folder_of()), tmp_path, tiny.tokenizer().encode("question"), reward=some
    )


def test_pad_is_eos_and_there_is_a_second_eos(folder_of, tmp_path):
    def make_model():
        model = tiny.load(folder_of())
        Policy.of(model).tokenizer.pad_token = "</s>"
        model.get_base_model().generation_config.eos_token_id = [tiny.EOS, tiny.END]
        return model

    settings = {"max_completion_length": 100, "mask_truncated_completions": True}
    trainer, completions = check(
        make_model, tmp_path, tiny.tokenizer().encode("question"), **settings
    )
    assert {ids[-1] for ids in completions} == {tiny.EOS, tiny.END}
    assert logs(trainer)[0]["completions/clipped_ratio"] == 0
    assert logs(trainer)[0]["completions/mean_length"] == sum(map(len, completions)) / 16


@pytest.mark.parametrize(
    "prompt", [[{"role": "user", "content": "hi"}], "<s>u:hi<end>a:"], ids=["chat", "text"]
)
def test_a_template_that_writes_bos_gets_no_second_one(folder_of, tmp_path, prompt):
    def make_model():
        model = tiny.load(folder_of())
        adds_bos = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tiny.BOS)]
        )
        Policy.of(model).tokenizer.backend_tokenizer.post_processor = adds_bos
        assert Policy.of(model).tokenizer.encode("a")[0] == tiny.BOS
        return model

    trainer, _ = check(make_model, tmp_path, tiny.tokenizer().encode("<s>u:hi<end>a:"), prompt)
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize(
    "targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens", "v_proj"]], ids="+".join
)
@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["untied", "tied"])
def test_lora_on_the_head_or_the_embeddings(folder_of, tmp_path, name, targets):
    make_model = functools.partial(tiny.load, folder_of(name), {"target_modules": targets})
    trainer, _ = check(make_model, tmp_path / "out", tiny.tokenizer().encode("question"))
    trainer.model.save_pretrained_merged(tmp_path / "merged")
    merged = tiny.plain(tmp_path / "merged").float().to(trainer.model.device)
    ids = torch.tensor([[5, 9, 20, 7]], device=merged.device)
    assert tiny.distance(merged(ids).logits, trainer.model(ids).logits) < 5e-3


def test_rewards_without_names_train_under_distinct_ones(llama, tmp_path):
    def vowels_2(**arguments):
        return vowels(**arguments)

    trainer = make_trainer(llama, tmp_path, [vowels, functools.partial(vowels), vowels_2, Spy()])
    assert moved(trainer).any()
    names = [
        name.split("/")[1]
        for name in logs(trainer)[0]
        if name.startswith("rewards/") and name.endswith("mean")
    ]
    assert names == ["vowels", "vowels_3", "vowels_2", "Spy"]


def test_a_prompt_too_long_for_the_model_is_skipped_or_named(folder_of, tmp_path, caplog):
    model, spy, rows = (
        tiny.load(folder_of(), max_seq_length=20),
        Spy(),
        [{"prompt": "a" * 20}, {"prompt": "b" * 19}],
    )
    make_trainer(model, tmp_path, spy, rows).train()
    assert {prompt for call in spy.calls for prompt in call["prompts"]} == {"b" * 19}
    assert "too long for max_seq_length=20 (1 skipped so far)" in caplog.text
    with pytest.raises(ValueError, match="No prompt fits max_seq_length=20"):
        make_trainer(model, tmp_path, spy, rows[:1]).train()
