import asyncio
import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
import transformers

from fastgrpo.training.rewards.functions import RewardCall, RewardError, Rewards
from fastgrpo.training.types import Prompt, Trajectory
from tests import tiny
from tests.training.runs import ROWS, logs, make_trainer, vowels

TRAJECTORIES = [
    Trajectory((1,), (5,), (True,), Prompt("q", (1,), {"answer": "7"}), text, False) for text in ("a\x1b", "b")
]


def score(*functions, trajectories=TRAJECTORIES):
    rewards = Rewards(functions, None)
    calls = [RewardCall(rewards, name, trajectories, {}) for name in rewards.names]
    return torch.stack([call.rewards for call in calls], 1)


@pytest.mark.parametrize(
    "result", [[1, 0.0], (True, False), np.array([1, 0]), torch.tensor([1.0, 0.0]), list(torch.eye(2)[0])]
)
def test_numbers_in_any_container(result):
    assert score(lambda **_: result).tolist() == [[1.0], [0.0]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "1 value for 2"),
        (1.0, "1.0 for 2"),
        ("10", "'10' for 2"),
        (["1", 0], "'1' as a"),
        ([math.inf, 0], "inf as a"),
    ],
)
def test_what_is_not_a_reward_is_named(result, message):
    def judge(**_):
        return result

    with pytest.raises(RewardError, match=f"'judge' returned {message}"):
        score(judge)


def test_an_exception_is_named_with_a_completion():
    async def fails(**_):
        raise KeyError("x")

    def parses(completions, **_):
        return [int(text, 16) for text in completions]

    def needs_both(completions, **_):
        return [1 / (2 - len(completions))]

    with pytest.raises(RewardError, match=r"'fails' raised KeyError.*'a\\x1b'"):
        score(fails)
    attempts = [dataclasses.replace(TRAJECTORIES[0], text=text) for text in "abcdezf"]
    with pytest.raises(RewardError, match=r"'parses' raised ValueError.*the completion 'z', for the prompt 'q'"):
        score(parses, trajectories=attempts)
    with pytest.raises(RewardError, match="No one completion makes it fail again"):
        score(needs_both)
    with pytest.raises(RewardError, match=r"must accept \*\*kwargs.*\['answer'\]"):
        score(lambda completions: [0, 0])


def test_async_functions_run_side_by_side_even_inside_a_running_loop():
    event = asyncio.Event()

    async def waits(**_):
        await asyncio.wait_for(event.wait(), timeout=30)
        return [1, 2]

    class Signals:
        async def __call__(self, **_):
            event.set()
            return [3, None]

    async def as_in_a_notebook():
        return score(waits, Signals())

    expected = torch.tensor([[1, 3], [2, math.nan]], dtype=torch.float64)
    torch.testing.assert_close(asyncio.run(as_in_a_notebook()), expected, equal_nan=True)


def test_names_are_readable_and_distinct():
    class Judge:
        def __call__(self):
            pass

    assert Rewards([vowels, functools.partial(vowels), Judge()], None).names == ["vowels", "vowels_2", "Judge"]


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_scores_the_prompt_with_the_completion(llama, tmp_path, chat):
    judge, tokenizer = transformers.LlamaForSequenceClassification(tiny.config(num_labels=1)).eval(), tiny.tokenizer()
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")

    def one_by_one(prompts, completions, **_):
        wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = [tokenizer.apply_chat_template(whole, tokenize=False) if chat else whole for whole in wholes]
        return [judge(torch.tensor([tokenizer.encode(text)], device=judge.device)).logits.item() for text in texts]

    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS] if chat else ROWS
    rewards, tokenizers = (
        [str(tmp_path / "judge"), judge, one_by_one],
        {"reward_processing_classes": [None, tokenizer, None]},
    )
    trainer = make_trainer(llama, tmp_path, rewards, rows, tokenizers, per_device_train_batch_size=12)
    trainer.train()
    for entry in logs(trainer):
        for name in ("judge", "LlamaForSequenceClassification"):
            for statistic in ("mean", "std"):
                assert entry[f"rewards/{name}/{statistic}"] == pytest.approx(
                    entry[f"rewards/one_by_one/{statistic}"], abs=1e-4
                )
