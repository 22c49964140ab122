"""Training, evaluating and dry runs with an agent."""

import threading
from statistics import fmean

import pytest
import torch

from fastgrpo import evaluate
from fastgrpo.policy.packing import pack
from fastgrpo.policy.scoring import Scorer
from fastgrpo.rewards import answer_match
from fastgrpo.runs.folder import RunFolder
from tests import tiny
from tests.agents.playing import assistant, countdown, say, user
from tests.episodes.stage import END, ROWS, Countdown, by_turn, trainer_for
from tests.training.runs import RESUMABLE, Spy, logs, moved

SHORT = {"max_turn_length": 5, "vllm_importance_sampling_correction": True}


def fresh(folder):
    return tiny.load(folder, max_seq_length=2048)


def one_call(row, endpoint):
    say(endpoint, row["prompt"])


@pytest.mark.parametrize("settings", [{}, {"turn_discount": 0.5, "beta": 0.1, "loss_type": "grpo"}])
def test_the_gradient_is_that_of_the_same_game_as_an_environment(folder, tmp_path, settings):
    moves = []
    for name, player in {"environment": Countdown, "agent": countdown}.items():
        trainer = trainer_for(
            fresh(folder), tmp_path / name, None, agent={name: player}, **SHORT, **settings
        )
        moves.append(moved(trainer))
        assert logs(trainer)[0]["episodes/turns"] == 3
    assert moves[0].norm() > 1e-3
    assert tiny.distance(moves[1], moves[0]) < 1e-5


def test_each_episode_weighs_the_same_and_a_common_prefix_is_run_once(
    folder, tmp_path, monkeypatch
):
    """The expected gradient is from plain transformers, one call at a time."""
    system = {"role": "system", "content": "A long system prompt. " * 10}

    def agent(row, endpoint):
        texts = [say(endpoint, [system, user("First.")])]
        texts += [say(endpoint, [system, user(f"More {n}.")]) for n in range(len(texts[0]) % 3)]
        return len(texts[-1])

    run = []
    score = Scorer.score
    monkeypatch.setattr(
        Scorer, "score", lambda own, batch, **x: run.append(batch) or score(own, batch, **x)
    )
    settings = {"loss_type": "grpo", "max_turn_length": 5, "detect_collapse": False}
    trainer = trainer_for(fresh(folder), tmp_path, None, agent={"agent": agent}, **settings)
    found = moved(trainer)

    plain = fresh(folder)
    counts = set()
    for group in trainer._monitor._groups:
        advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4)
        for each, advantage in zip(group.trajectories, advantages.tolist(), strict=True):
            calls = [
                tiny.plain_logprobs(plain, x.prompt_ids, x.completion_ids) for x in each.sequences
            ]
            (advantage * torch.cat(calls).mean() / 8).backward()
            counts.add(len(calls))
    assert len(counts) > 1
    assert tiny.distance(found, 0.05 * tiny.gradient(plain)) < 1e-4

    (micro_batch,) = run
    tokens = pack(micro_batch.sequences, torch.device("cpu")).inputs.input_ids.numel()
    lengths = [len(each.prompt_ids) for each in micro_batch.sequences]
    assert tokens < min(lengths) + 30 * len(lengths) < sum(lengths) / 2


def test_reward_functions_judge_the_last_reply_and_add_to_the_agents_own(model, says, tmp_path):
    says(by_turn("It may be 1.", "It is 2."))

    def agent(row, endpoint):
        first = say(endpoint, row["prompt"])
        say(endpoint, [*row["prompt"], assistant(first), user("Sure?")])
        return 0.5 if row["answer"] == 3 else None

    spy = Spy(answer_match)
    result = evaluate(model, spy, ROWS, agent=agent, num_generations=1, everyday=False)
    assert [each["reward"] for each in result.completions["adapter"]] == [0, 0, 1, 0.5]
    assert spy.calls[0]["completions"][0] == [
        assistant("It may be 1."),
        user("Sure?"),
        assistant("It is 2."),
    ]
    assert "rewards/agent" not in str(evaluate(model, spy, ROWS, agent=one_call, everyday=False))


def test_the_report_and_the_dry_run_show_each_call_as_text(model, says, tmp_path, capsys):
    says(lambda *_: f"<b>bold\x1b[0m{END}")
    trainer = trainer_for(model, tmp_path, None, agent={"agent": countdown})
    trainer.dry_run(1, sampled=2)
    shown = capsys.readouterr().out
    assert "call 2: 'After call 1: " in shown
    assert "\x1b" not in shown
    trainer.train()
    assert "| Task " in capsys.readouterr().out
    report = (tmp_path / "report.html").read_text()
    assert "<small>call 3</small><pre>After call 2: " in report
    assert "credit 1.1" in report
    assert "<b>bold" not in report


def test_it_samples_ahead_and_is_evaluated_in_the_middle(model, tmp_path):
    unseen = [{"prompt": [user(f"Other {number}.")]} for number in range(2)]
    settings = SHORT | {"max_steps": 4, "max_staleness": 2, "eval_strategy": "steps"}
    players = {"agent": countdown, "eval_dataset": unseen}
    trainer = trainer_for(model, tmp_path, None, agent=players, eval_steps=2, **settings)
    trainer.train()
    assert [entry["episodes/errors"] for entry in logs(trainer)] == [0] * 4
    assert max(entry["staleness/max"] for entry in logs(trainer)) > 0
    assert sum("eval_reward" in entry for entry in trainer.state.log_history) >= 2
    assert "fastgrpo-server" not in [thread.name for thread in threading.enumerate()]


def test_a_run_resumes_within_a_batch(folder, tmp_path):
    settings = RESUMABLE | SHORT | {"num_iterations": 2, "max_steps": 3, "turn_discount": 1.0}
    whole, resumed = (
        trainer_for(fresh(folder), tmp_path / name, None, agent={"agent": countdown}, **settings)
        for name in "ab"
    )
    whole.train()
    resumed.train(tmp_path / "a" / "checkpoint-1")
    torch.testing.assert_close(tiny.trainable(resumed.model), tiny.trainable(whole.model))
    assert RunFolder(tmp_path / "a").job()["turn_discount"] == 1


def test_rows_need_no_prompt_and_those_that_were_trained_on_are_not_held_out(model, tmp_path):
    seen = []

    def agent(row, endpoint):
        seen.append(row)
        return len(say(endpoint, [user(row.get("question", str(endpoint.seed)))]))

    rows = [{"question": f"Is it {number}?"} for number in range(3)]
    trainer_for(model, tmp_path / "a", None, rows[:2], agent={"agent": agent}, **SHORT).train()
    assert all(row in rows for row in seen)
    result = evaluate(model, None, rows, agent=agent, everyday=False)
    assert (result.left_out, result.held_out) == (2, True)

    players = {"agent": agent, "eval_dataset": [{}] * 2}
    trainer = trainer_for(model, tmp_path / "b", None, None, agent=players, **SHORT)
    trainer.train()
    assert trainer.evaluate()["eval_reward"] > 0


@pytest.mark.parametrize("discount", [None, 0.0, 0.5, 1.0])
def test_each_turn_is_judged_by_the_rewards_from_there_on(model, says, tmp_path, discount):
    says(lambda *_: f"x{END}")
    plays = [([1, 0, 2], 0), ([0, 3], 1), ([0], 0), ([2, 1, 0], 4)]  # credits, and what is returned
    waiting = list(plays)

    def agent(row, endpoint):
        credits, returned = waiting.pop(0)
        for turn, credit in enumerate(credits):
            say(endpoint, [user(f"Turn {turn}.")])
            endpoint.credit(credit)
        return returned

    settings = {"turn_discount": discount, "scale_rewards": "none", "max_concurrent_episodes": 1}
    trainer = trainer_for(
        model, tmp_path, None, agent={"agent": agent}, per_device_train_batch_size=4, **settings
    )
    trainer.train()

    def value(play, turn):
        credits, returned = play
        if discount is None:
            return returned + sum(credits)
        return returned + sum(x * discount**delay for delay, x in enumerate(credits[turn:]))

    expected = [
        value(play, turn) - fmean(value(other, turn) for other in plays)
        for play in plays
        for turn in range(len(play[0]))
    ]
    samples = trainer._monitor.batch.samples
    assert [each.advantages for each in samples] == [pytest.approx((x, x)) for x in expected]
    assert logs(trainer)[0]["reward"] == 14 / 4


def test_a_games_turns_have_their_own_advantages_in_one_sequence(model, says, tmp_path):
    says(lambda context, member: "x" * (1 + member * ("2 left" in context[-40:])) + END)
    settings = {"turn_discount": 0.0, "scale_rewards": "none"}
    trainer = trainer_for(model, tmp_path, None, agent={"environment": Countdown}, **settings)
    trainer.train()
    shortest = trainer._monitor.batch.samples[0]
    assert shortest.advantages == pytest.approx([0, 0, -0.15, -0.15, 0, 0])


def test_a_discount_needs_rewards_for_turns(model, tmp_path):
    with pytest.raises(ValueError, match="only environment= and agent= give"):
        trainer_for(model, tmp_path, agent={}, turn_discount=0.9)
