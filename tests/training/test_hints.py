"""A prompt that always fails is sampled from the start of its solution."""

import json
import logging
from statistics import fmean

import pytest
import torch

from fastgrpo import evaluate
from fastgrpo.cli import main
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.policy.engines import AutoEngine
from tests import tiny
from tests.episodes import stage
from tests.episodes.conftest import folder, model, says  # noqa: F401
from tests.episodes.stage import END, Countdown
from tests.training.runs import CHOSEN, RESUMABLE, Spy, logs, make_trainer, moved

HINTS = {"hint_column": "solution", "max_completion_length": 14}
SOLUTION = "1 2 3 4 5 6"
ROWS = [{"prompt": f"question {number}:", "solution": SOLUTION} for number in range(40)]


def solved(completions, solution, **_):
    return [float(text == right) for text, right in zip(completions, solution, strict=True)]


@pytest.fixture
def pupil(monkeypatch):
    """It can finish a solution of which `missing` characters are left, in half of its attempts."""
    state = {"missing": 4}

    def advance(engine, rows):
        for row in rows:
            begun = engine.tokenizer.decode(row.all_ids).partition(":")[2]
            left = SOLUTION.removeprefix(begun)
            can = len(left) <= state["missing"] and (row.request.id % 2 or len(left) < 2)
            ids = engine.tokenizer.encode(left if can else "x", add_special_tokens=False)
            row.extend((token, 0.0) for token in [*ids, tiny.EOS])

    monkeypatch.setattr(AutoEngine, "advance", advance)
    return state


def test_the_hint_finds_its_length_on_new_prompts_and_shrinks_to_none(llama, tmp_path, pupil):
    def improving(trainer_state, **arguments):
        pupil["missing"] = 2 + trainer_state.global_step // 2 * 2
        return solved(**arguments)

    spy = Spy(improving)
    settings = HINTS | {"max_steps": 13, "detect_collapse": False}
    trainer = make_trainer(llama, tmp_path, spy, ROWS, **settings)
    trainer.train()
    found = logs(trainer)
    assert trainer.state.epoch < 1
    assert [each["reward"] for each in found[:10]] == [0] * 10, "Only unhinted attempts count."
    assert all(each["hints/reward"] >= 0.5 for each in found[:10])
    assert (found[-1]["reward"], found[-1]["hints/length"]) == (0.5, 0)
    assert "hints/reward" not in found[-1]

    texts = [call["completions"] for call in spy.calls]
    assert texts[0] == ["x"] * 8
    assert texts[1] == ["1 2 3 4 5x", SOLUTION] * 4, "The reward sees the hint too."
    assert "begins with the hint" in (tmp_path / "report.html").read_text()


def test_a_hint_that_is_too_easy_gets_shorter(llama, tmp_path, monkeypatch):
    def has_half(completions, **_):
        return [float(text.startswith("1 2 3")) for text in completions]

    trainer = make_trainer(llama, tmp_path, has_half, ROWS, **HINTS, max_steps=3)
    trainer.train()
    lengths = [each["hints/length"] for each in logs(trainer)]
    assert lengths[0] == 4  # Half of the first hint, of 9 tokens.
    assert trainer._saver.state.hints.share < 0.5


def test_the_gradient_teaches_the_hint_and_reinforces_the_rest(folder_of, tmp_path):
    def after_a_hint(completions, completion_ids, **_):
        pairs = zip(completions, completion_ids, strict=True)
        return [text.startswith("1 2 3") * (0.5 + sum(ids) % 2) for text, ids in pairs]

    spy = Spy(after_a_hint)
    settings = HINTS | {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 8}
    trainer = make_trainer(tiny.load(folder_of()), tmp_path, spy, ROWS, **settings)
    found = moved(trainer)

    hinted = spy.calls[-1]
    length = int(logs(trainer)[0]["hints/length"])
    rewards = torch.tensor(after_a_hint(**hinted))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    plain = tiny.load(folder_of())
    prompt = tiny.tokenizer().encode(hinted["prompts"][0])
    tokens = sum(map(len, hinted["completion_ids"]))
    for ids, advantage in zip(hinted["completion_ids"], advantages, strict=True):
        logprobs = tiny.plain_logprobs(plain, prompt, ids)
        ((logprobs[:length].sum() + advantage * logprobs[length:].sum()) / tokens).backward()
    assert tiny.distance(found, 0.05 * tiny.gradient(plain)) < 1e-4
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_model_that_is_never_right_learns_and_is_evaluated_without_hints(folder_of, tmp_path):
    def begins_right(completions, **_):
        return [float(text.startswith("abc")) for text in completions]

    rows = [{"prompt": f"question {number}:", "solution": "abc"} for number in range(200)]
    settings = {"max_steps": 30, "max_completion_length": 4, "optim": "adamw_torch"}
    scores = {}
    for column in (None, "solution"):
        own = tiny.load(folder_of(initializer_range=0.2))
        trainer = make_trainer(
            own,
            tmp_path / str(column),
            begins_right,
            rows[20:],
            {"eval_dataset": rows[:20]},
            **settings | {"hint_column": column, "learning_rate": 1e-2},
        )
        assert trainer.evaluate()["eval_reward"] == 0
        trainer.train()
        scores[column] = trainer.evaluate()["eval_reward"]
    assert scores[None] < 0.05 < 0.5 < scores["solution"]
    assert evaluate(own, begins_right, rows[:20], everyday=False).base["reward"].value == 0


@pytest.mark.parametrize("more", [{"num_iterations": 2}, CHOSEN])
def test_a_resumed_run_has_the_same_hints(folder_of, tmp_path, more):
    def lucky(completions, completion_ids, **_):
        pairs = zip(completions, completion_ids, strict=True)
        return [float(text.startswith("1 2") and sum(ids) % 8 > 0) for text, ids in pairs]

    whole, resumed = (
        make_trainer(
            tiny.load(folder_of()), tmp_path / name, lucky, ROWS, **HINTS | RESUMABLE | more
        )
        for name in "ab"
    )
    whole.train()
    resumed.train(tmp_path / "a" / "checkpoint-3")
    assert torch.equal(tiny.trainable(resumed.model), tiny.trainable(whole.model))
    assert resumed._saver.state.hints.share == whole._saver.state.hints.share != 0.75


def test_it_works_with_sampling_ahead_and_replaced_groups(llama, tmp_path, pupil):
    rows = [row | {"solution": None} if number % 2 else row for number, row in enumerate(ROWS)]
    settings = HINTS | {"max_steps": 4, "max_staleness": 2, "flat_group_retries": 3}
    trainer = make_trainer(llama, tmp_path, solved, rows, **settings, skip_flat_prompts=True)
    trainer.train()
    assert fmean(each["hints/groups"] for each in logs(trainer)) > 0.7
    assert sum(each["groups/replaced"] for each in logs(trainer)) > 0


def test_a_hint_may_stand_in_a_thought_that_the_template_opened(model, says, tmp_path):  # noqa: F811
    says(lambda context, _: ("" if "</think>" in context else "</think>") + f"7{END}")
    solution = "<think>" + "Three and four. " * 6 + "</think>7"
    rows = [{"prompt": [{"role": "user", "content": "Sum?"}], "solution": solution}]
    spy = Spy(lambda replies, **_: [float("Three" in own[0].thought) for own in replies])
    settings = {"hint_column": "solution", "chat_template_kwargs": {"think": True}}
    stage.trainer_for(model, tmp_path, spy, rows, agent={}, **settings).train()
    (reply,) = spy.calls[1]["replies"][0]
    assert reply.thought.startswith("Three and four. Three")
    assert reply.answer == "7"


def test_what_cannot_work_is_refused_or_said(llama, model, tmp_path, caplog):  # noqa: F811
    with pytest.raises(ValueError, match=r"'working' is not in the data.*'solution'"):
        make_trainer(llama, tmp_path, solved, ROWS, hint_column="working")
    with pytest.raises(ValueError, match="hint_column is for single answers"):
        stage.trainer_for(model, tmp_path, agent={"environment": Countdown}, **HINTS)

    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        make_trainer(
            llama, tmp_path / "a", solved, ROWS, **HINTS | {"max_completion_length": 5}
        ).train()
        assert "longer than a completion may be" in caplog.text
        never = HINTS | {"hint_pass_reward": 2, "max_steps": 10}
        make_trainer(llama, tmp_path / "b", solved, ROWS, **never).train()
        assert "Even after a whole solution, no attempt gets hint_pass_reward=2" in caplog.text


WORKING = "She has 3 apples and buys 4 more, so she has 3 + 4 = 7 apples.\n#### 7"


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ({"answer": WORKING}, "--hint-column answer,"),
        ({"answer": 7, "solution": "3 + 4 = 7"}, "--hint-column solution,"),
        ({"answer": 7, "how to; do": WORKING}, "--hint-column 'how to; do',"),
        ({"answer": 7, "source": "A long text about the book " * 3}, "add --warm-start-data"),
        ({"topic": "sums"}, "so use a teacher: add --teacher MODEL"),
    ],
)
def test_the_dry_run_picks_the_way(llama, tmp_path, capsys, columns, advice):
    rows = [{"prompt": f"question {number}:", **columns} for number in range(4)]
    make_trainer(llama, tmp_path, lambda prompts, **_: [0] * len(prompts), rows).dry_run()
    assert advice in " ".join(capsys.readouterr().out.split())


def test_the_flag_that_it_names_works(folder_of, tmp_path, capsys, pupil):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row | {"answer": SOLUTION}) + "\n" for row in ROWS[:4]))
    command = (
        f"train --model {folder_of()} --data {data} --no-chat --output-dir {tmp_path} --dry-run"
    )
    assert main(command.split()) == 0
    assert "--hint-column solution" in " ".join(capsys.readouterr().out.split())
    assert main([*command.split(), "--hint-column", "solution"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Hint: '1 2 3 4 5'" in shown
    assert "4 of the prompts always failed, and have a hint. That is enough." in shown
