import asyncio
import dataclasses
import functools
import math
import os
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
import transformers

from fastgrpo.episodes.reward_calls import RewardCall, RewardError, Rewards
from fastgrpo.episodes.types import Prompt, SampledSequence, Trajectory
from tests import tiny
from tests.training.runs import ROWS, Spy, logs, make_trainer, vowels

TRAJECTORIES = [
    Trajectory(
        Prompt("q", (1,), {"answer": "7"}),
        [{"role": "assistant", "content": text}],
        replies=[],
        sequences=[SampledSequence((1,), (5,), (True,), None, (0,))],
        truncated=False,
    )
    for text in ("a\x1b", "b")
]


def score(*functions, trajectories=TRAJECTORIES):
    rewards = Rewards(functions, None)
    calls = [RewardCall(rewards, name, trajectories, {}) for name in rewards.names]
    return torch.stack([call.rewards for call in calls], 1)


@pytest.mark.parametrize(
    "result",
    [
        *(
            [1, 0.0],
            (True, False),
            np.array([1, 0]),
            torch.tensor([1.0, 0.0]),
            list(torch.eye(2)[0]),
        ),
        *([[1], [0]], torch.tensor([[1.0], [0.0]], requires_grad=True), [np.ones(1), np.zeros(1)]),
    ],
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
        ([10**400, 0], "10+ as a"),
        ([1j, 0], "1j as a"),
        (list(torch.eye(2)), r"tensor\(\[1., 0.\]\) as a"),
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
    attempts = [
        dataclasses.replace(TRAJECTORIES[0], messages=[{"role": "assistant", "content": text}])
        for text in "abcdezf"
    ]
    with pytest.raises(
        RewardError, match=r"'parses' raised ValueError.*the completion 'z', for the prompt 'q'"
    ):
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


def test_a_function_may_change_what_it_is_given(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    lock, seen = threading.Lock(), []
    rows = [
        {
            "prompt": "q",
            "tests": [1, 2, 3, 4, 5],
            "more": {"inner": ([7], np.ones(1), {1})},
            "lock": lock,
        }
    ]

    def spends(tests, more, **arguments):
        assert arguments["lock"] == [lock] * len(tests)
        for own, (items, array, members) in zip(
            tests, (each["inner"] for each in more), strict=True
        ):
            seen.append((own.pop(), items.pop(), array.item(), members.pop()))
            array += 1
        torch.set_grad_enabled(False)
        os.chdir(tmp_path / "elsewhere")
        return vowels(**arguments)

    make_trainer(llama, "out", [spends, spends], rows).train()
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    assert seen == [(5, 7, 1, 1)] * 32


def test_a_result_is_kept_as_it_was_returned():
    buffer = torch.zeros(2)

    def counts(**_):
        return buffer.add_(1)

    assert score(counts, counts).tolist() == [[1, 2], [1, 2]]


def test_what_a_function_logs_replaces_nothing(llama, tmp_path, capsys):
    def logging(value):
        def reward(completions, log_metric, log_extra, **_):
            for name in ("reward", "loss", "shared", f"only_{value}"):
                log_metric(name, value)
            log_extra("why", [value] * len(completions))
            return [0] * len(completions)

        return reward

    spy = Spy()
    trainer = make_trainer(
        llama, tmp_path, [spy, logging(50), logging(70)], max_steps=1, log_completions=True
    )
    trainer.train()
    (entry,) = logs(trainer)
    assert entry["reward"] == pytest.approx(np.mean(vowels(**spy.calls[0])))
    assert abs(entry["loss"]) < 1
    names = (
        "reward/reward",
        "reward_2/loss",
        "reward/shared",
        "reward_2/shared",
        "only_50",
        "only_70",
    )
    assert [entry[name] for name in names] == [50, 70, 50, 70, 50, 70]
    assert "reward/why 50, reward_2/why 70" in capsys.readouterr().out


def test_a_function_that_exits_is_named_and_async_ones_still_run():
    def exits(**_):
        sys.exit(3)

    async def exits_later(**_):
        sys.exit(3)

    async def cancels(**_):
        raise asyncio.CancelledError

    for function in (exits, exits_later, cancels):
        with pytest.raises(RewardError, match=f"'{function.__name__}' raised .* ended by"):
            score(function)


def test_a_token_is_in_no_part_of_the_traceback():
    token = "hf_" + "s3cret" * 6

    def leaks(**_):
        raise KeyError("refused") from OSError(13, "denied", token)

    with pytest.raises(RewardError) as raised:
        score(leaks)
    shown = "".join(traceback.format_exception(raised.value))
    assert token not in shown
    assert "denied: 'hf_...'" in shown
    assert "in leaks" in shown


def test_names_are_readable_and_distinct():
    class Judge:
        def __call__(self):
            pass

    assert Rewards([vowels, functools.partial(vowels), Judge()], None).names == [
        "vowels",
        "vowels_2",
        "Judge",
    ]


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_scores_the_prompt_with_the_completion(llama, tmp_path, chat):
    judge, tokenizer = (
        transformers.LlamaForSequenceClassification(tiny.config(num_labels=1)).eval(),
        tiny.tokenizer(),
    )
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")

    def one_by_one(prompts, completions, **_):
        wholes = [
            prompt + completion for prompt, completion in zip(prompts, completions, strict=True)
        ]
        texts = [
            tokenizer.apply_chat_template(whole, tokenize=False) if chat else whole
            for whole in wholes
        ]
        return [
            judge(torch.tensor([tokenizer.encode(text)], device=judge.device)).logits.item()
            for text in texts
        ]

    rows = (
        [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS] if chat else ROWS
    )
    rewards, tokenizers = (
        [str(tmp_path / "judge"), judge, one_by_one],
        {"reward_processing_classes": [None, tokenizer, None]},
    )
    trainer = make_trainer(
        llama, tmp_path, rewards, rows, tokenizers, per_device_train_batch_size=12
    )
    trainer.train()
    for entry in logs(trainer):
        for name in ("judge", "LlamaForSequenceClassification"):
            for statistic in ("mean", "std"):
                assert entry[f"rewards/{name}/{statistic}"] == pytest.approx(
                    entry[f"rewards/one_by_one/{statistic}"], abs=1e-4
                )
