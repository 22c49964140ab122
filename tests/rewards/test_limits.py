"""`with_limits`, and the notes that rewards leave."""

import asyncio
import json
import signal
import time
from functools import partial

import pytest
import torch

from fastgrpo.episodes.reward_calls import RewardError
from fastgrpo.rewards import WithFailures, in_background, with_limits
from tests import tiny
from tests.training.runs import RESUMABLE, logs, make_trainer, moved, vowels


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("fastgrpo.rewards.wrappers._FIRST_PAUSE", 0)


def flaky(kind, outcomes):
    """A reward that hangs, raises or works, as the next letter of `outcomes` says."""
    outcomes = iter(outcomes)

    def begin(completions, log_extra):
        log_extra("attempt", [outcome := next(outcomes)] * len(completions))
        count = len(completions)
        completions.clear()
        if outcome == "r":
            raise ConnectionError("down")
        return 3600 * (outcome == "h"), [1.0] * count

    def judge(completions, log_extra, **_):
        seconds, rewards = begin(completions, log_extra)
        return time.sleep(seconds) or rewards

    async def awaited(completions, log_extra, **_):
        return await asyncio.sleep(*begin(completions, log_extra))

    awaited.__name__ = "judge"
    return {"plain": judge, "async": awaited, "background": in_background(judge)}[kind]


@pytest.mark.parametrize("kind", ["plain", "async", "background"])
def test_retries_then_none_then_a_stop(llama, tmp_path, caplog, kind):
    reward = with_limits(
        flaky(kind, "hw" + "rh" + "rw" + "rr" * 2), timeout=0.5, retries=1, max_failures=2
    )
    trainer = make_trainer(llama, tmp_path, reward, max_steps=9, per_device_train_batch_size=4)
    with pytest.raises(
        RewardError, match=r"'judge' failed 2 times in a row.*ConnectionError: down"
    ):
        trainer.train()
    assert [log.get("rewards/judge/mean") for log in logs(trainer)] == [1, None, 1, None]
    assert "are left out. TimeLimitError: It gave no result within 0.5 seconds" in caplog.text
    assert (tmp_path / "checkpoint-4").exists()
    notes = [json.loads(line) for line in (tmp_path / "notes.jsonl").read_text().splitlines()]
    assert [(each["step"], each["notes"]["attempt"]) for each in notes] == [(1, "w")] * 4 + [
        (3, "w")
    ] * 4


def test_an_unwrapped_reward_that_loses_its_connection_says_what_to_do(llama, tmp_path):
    with pytest.raises(RewardError, match="with_limits"):
        make_trainer(llama, tmp_path, flaky("plain", "r")).train()


def test_notes_of_any_type_are_saved_and_cut_back_on_resuming(folder_of, tmp_path):
    def noting(completions, log_extra, **_):
        log_extra(
            "odd",
            [{"nan": float("nan"), (1,): torch.ones(1), "text": "<b>", "type": int}]
            * len(completions),
        )
        return vowels(completions)

    def steps(reward=noting, resume=None, **settings):
        make_trainer(tiny.load(folder_of()), tmp_path, reward, **RESUMABLE | settings).train(resume)
        return [json.loads(line) for line in (tmp_path / "notes.jsonl").read_text().splitlines()]

    notes = steps(max_steps=2)
    assert notes[0]["notes"] == {
        "odd": {"nan": None, "(1,)": [1.0], "text": "<b>", "type": "<class 'int'>"}
    }
    assert "&lt;b&gt;" in (tmp_path / "report.html").read_text()
    again = steps(resume=tmp_path / "checkpoint-1", max_steps=3, overwrite_output_dir=True)
    assert [each["step"] for each in again] == [1] * 8 + [2] * 8 + [3] * 8
    with pytest.raises(FileNotFoundError):
        steps(vowels, max_steps=1, overwrite_output_dir=True)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize(("kind", "teaches"), [(WithFailures, False), (list, True)])
def test_a_failure_teaches_nothing_where_a_reward_that_does_not_apply_counts_as_0(
    llama, tmp_path, aggregation, kind, teaches
):
    def judge(completions, **_):
        return kind([1.0, 1.0, None, 1.0])

    def form(completions, **_):
        return [1.0, 1.0, 0.5, 1.0]

    settings = {"per_device_train_batch_size": 4, "multi_objective_aggregation": aggregation}
    trainer = make_trainer(llama, tmp_path, [judge, form], max_steps=1, **settings)
    assert bool(moved(trainer).any()) == teaches
    assert logs(trainer)[0]["rewards/form/mean"] == 0.875


@pytest.mark.parametrize(
    "result",
    [
        {"right": [1, 0, 0, None], "form": [0.5, 0.5, 0, 0]},
        [
            {"right": 1, "form": 0.5},
            {"right": 0, "form": 0.5},
            {"right": 0, "form": 0},
            {"form": 0},
        ],
    ],
)
def test_named_parts_are_summed_and_each_is_logged(llama, tmp_path, result):
    def score(**_):
        return result

    settings = {"per_device_train_batch_size": 4, "reward_weights": [2.0]}
    trainer = make_trainer(llama, tmp_path, score, max_steps=1, **settings)
    trainer.train()
    names = ["reward", "rewards/score/mean", "rewards/score/right/mean", "rewards/score/form/mean"]
    assert [logs(trainer)[0][name] for name in names] == pytest.approx([1, 0.5, 1 / 3, 0.25])


def sleeps(**_):
    time.sleep(3600)


async def awaits(**_):
    await asyncio.sleep(3600)


def calculates(**_):
    eval("9**9**9")


@pytest.mark.parametrize("reward", [sleeps, awaits, in_background(sleeps), calculates])
def test_a_reward_that_hangs_is_named_and_stops_the_run(
    llama, tmp_path, monkeypatch, caplog, reward
):
    monkeypatch.setattr("fastgrpo.episodes.reward_calls._SLOW", 0.05)
    with pytest.raises(
        RewardError, match=r"gave no result within 0\.5 seconds\. Raise reward_timeout"
    ):
        make_trainer(llama, tmp_path, reward, reward_timeout=0.5).train()
    assert reward is calculates or "training waits for it" in caplog.text  # It holds Python's lock.


def test_with_limits_stops_a_calculation():
    assert with_limits(calculates, timeout=0.2, retries=0)(completions=["a"]) == [None]


@pytest.mark.parametrize("installed", ["before the run", "in the first call"])
def test_a_reward_keeps_its_own_alarm(llama, tmp_path, request, installed):
    def ring(*_):
        raise LookupError

    def waits(completions, trainer_state, **_):
        if installed == "in the first call" and trainer_state.global_step == 0:
            signal.signal(signal.SIGALRM, ring)
        with pytest.raises(LookupError):
            signal.setitimer(signal.ITIMER_REAL, 0.01) and time.sleep(30)
        return [1.0] * len(completions)

    request.addfinalizer(partial(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM)))
    if installed == "before the run":
        signal.signal(signal.SIGALRM, ring)
    trainer = make_trainer(llama, tmp_path, waits, max_steps=2)
    trainer.train()
    assert [log["reward"] for log in logs(trainer)] == [1, 1]
