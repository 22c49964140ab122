"""A run that collapses goes back, or with the user's rate says so and keeps its good weights."""

import math
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from fastgrpo import FastModel
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.policy.policy import Policy
from fastgrpo.runs import result
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training import clock, collapse, step_size
from fastgrpo.util.ranks import Ranks
from tests import tiny
from tests.training.runs import (
    CHOSEN,
    ROWS,
    Accident,
    Spy,
    forget,
    logs,
    make_trainer,
    numbered,
    vowels,
)

WIDE = {"per_device_train_batch_size": 32, "max_completion_length": 6}
OWN_RATE = {"optim": "adamw_torch", "learning_rate": 3e-3}
SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def ruin(weight):
    weight.fill_(math.nan)


def run(model, folder, accident, reward=vowels, resume=None, **settings):
    trainer = make_trainer(model, folder, reward, ROWS, {"callbacks": [accident]}, **settings)
    trainer.train(resume)
    return trainer


def rewards(trainer):
    return [entry["reward"] for entry in logs(trainer)]


def said(folder, kind):
    return RunFolder(folder).history().sentences(kind)


def weights_in(folder):
    return tiny.trainable(FastModel.from_pretrained(folder, load_in_4bit=False)[0])


@pytest.fixture
def only_rewards(monkeypatch):
    """A random model has no everyday skill to lose, and training on vowels changes it much."""
    monkeypatch.setattr(collapse, "_EVERYDAY_RISE", math.inf)


@pytest.mark.parametrize("settings", [{}, {"max_staleness": 2}])
def test_a_fall_in_the_reward_is_undone(llama, tmp_path, only_rewards, settings):
    accident = Accident(22, forget)
    trainer = run(llama, tmp_path, accident, **CHOSEN | WIDE | settings, max_steps=30)
    (sentence,) = said(tmp_path, "recovery")
    assert "On the same 16 prompts, the reward fell from" in sentence
    found = rewards(trainer)
    assert min(found[22:26]) < fmean(found[18:22]) / 2
    assert fmean(found[-3:]) > 0.85 * fmean(found[18:22])
    assert logs(trainer)[-1]["learning_rate"] <= step_size.ADAPTER_CEILING / 3
    assert "The run recovered from a collapse" in (tmp_path / "report.html").read_text()
    assert not RunFolder(tmp_path).history().collapse


class Slipping:
    """A run in which each prompt is always right or always wrong, and the weights say how often."""

    def __init__(self, model):
        self.weight = next(weight for weight in model.parameters() if weight.requires_grad)
        self.watch = collapse.CollapseWatch(Policy.of(model), Ranks(0, 1), self.trial)

    def trial(self, places):
        share = self.weight.flatten()[0].item()
        return [float(place * 0.618 % 1 < share) for place in places]

    def first_collapse(self, shares):
        for step, share in enumerate(shares):
            self.weight.data.flatten()[0] = share
            rewards = self.trial(range(4 * step, 4 * step + 4))
            self.watch.sampled([self.group(reward) for reward in rewards], step)
            assert not self.watch.vitals.is_suspicious
            if self.watch.examine(step + 1, is_stored=False, is_last=step + 1 == len(shares)):
                return step + 1
        return None

    @staticmethod
    def group(reward):
        trajectory = SimpleNamespace(scored=5, mean_logprob=-1.0)
        return ScoredGroup([trajectory] * 2, torch.tensor([reward] * 2), {}, [])


@pytest.mark.parametrize("later_steps", [4, 20])
def test_a_moderate_fall_is_found_when_it_lasts_or_the_run_ends(llama, only_rewards, later_steps):
    slipping = Slipping(llama)
    assert 14 < slipping.first_collapse([0.9] * 14 + [0.68] * later_steps) <= 26
    slipping.watch.go_back()
    assert slipping.weight.flatten()[0].item() == pytest.approx(0.9)


def test_a_steady_reward_is_no_collapse(llama, only_rewards):
    assert Slipping(llama).first_collapse([0.68] * 60) is None


@pytest.mark.parametrize("steps", [6, 8])  # The last step may be the one that goes wrong.
def test_weights_that_are_not_finite_are_replaced_at_once(llama, tmp_path, steps):
    accident = Accident(6, ruin)
    run(llama, tmp_path, accident, **CHOSEN | WIDE, max_steps=steps)
    (sentence,) = said(tmp_path, "recovery")
    assert "collapsed by step 6. The model's logits were no longer finite" in sentence
    assert "weights of step 4" in sentence
    after = accident.weights.get(6, weights_in(tmp_path))
    assert torch.equal(after, accident.weights[4])


def test_harm_that_the_reward_does_not_show_is_found_on_everyday_text(folder_of, tmp_path):
    model = tiny.load(folder_of(initializer_range=0.5))
    trainer = make_trainer(model, tmp_path, **CHOSEN)
    text = trainer.processing_class.encode(" the tree stops making the green pigment in them.")
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(25):  # It now knows some English, which it can lose.
        (-tiny.plain_logprobs(model, text[:1], text[1:]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    accident = Accident(2, forget)
    run(model, tmp_path, accident, lambda answer, **_: [1.0] * len(answer), **CHOSEN, max_steps=4)
    (sentence,) = said(tmp_path, "recovery")
    assert "The loss on everyday text rose from" in sentence
    assert torch.equal(weights_in(tmp_path), accident.weights[0])


def test_harder_prompts_are_no_collapse(llama, tmp_path):
    def easy_and_then_hard(completions, answer, **_):
        return [
            float(n < 32) + own / 10 for n, own in zip(answer, vowels(completions), strict=True)
        ]

    spy = Spy(easy_and_then_hard)
    settings = CHOSEN | WIDE | {"max_steps": 9, "shuffle_dataset": False}
    trainer = make_trainer(llama, tmp_path, spy, numbered(200), **settings)
    trainer.train()
    assert rewards(trainer)[3] > 1 > 0.1 > rewards(trainer)[4]
    tests = [call["answer"] for call in spy.calls if len(call["answer"]) == 64]
    assert len(tests) == 2, "The fall is tested once, with both sets of weights."
    assert tests[0] == tests[1]
    assert not said(tmp_path, "recovery")
    trained = [n for call in spy.calls if len(call["answer"]) == 32 for n in call["answer"][::4]]
    assert trained == list(range(72))


def test_with_the_users_rate_it_is_told_and_the_good_weights_are_kept(
    folder_of, tmp_path, only_rewards, caplog, capsys
):
    settings = OWN_RATE | WIDE | {"max_steps": 16}
    accident = Accident(13, forget)
    watched = run(
        tiny.load(folder_of()), tmp_path, accident, **settings | SAVING | {"save_steps": 4}
    )
    (sentence,) = said(tmp_path, "collapse")
    good = result.stamped_step(tmp_path / "last-good")
    assert 8 < good < 13
    assert f"The last good weights, of step {good}, are in last-good." in sentence
    assert sentence in caplog.text
    assert sentence in capsys.readouterr().out
    assert "<h1>The run collapsed.</h1>" in (tmp_path / "report.html").read_text()
    assert torch.equal(weights_in(tmp_path / "last-good"), accident.weights[good])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [
        "checkpoint-12",
        "checkpoint-16",
    ]

    settings |= {"detect_collapse": False, "overwrite_output_dir": True}
    unwatched = run(tiny.load(folder_of()), tmp_path, Accident(13, forget), **settings)
    assert torch.equal(tiny.trainable(watched.model), tiny.trainable(unwatched.model))
    assert not (tmp_path / "last-good").exists()


def test_ruined_weights_are_neither_saved_nor_recommended(llama, tmp_path):
    accident = Accident(6, ruin)
    with pytest.raises(
        FloatingPointError, match=r"collapsed by step 6.*of step 4, are in last-good"
    ):
        run(llama, tmp_path, accident, **OWN_RATE | WIDE | SAVING | {"save_steps": 2}, max_steps=8)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
    assert RunFolder(tmp_path).history().stop_reason.endswith("resume from checkpoint-4.")
    assert torch.equal(weights_in(tmp_path), accident.weights[4])


def test_weights_that_only_the_engine_finds_ruined_are_not_saved(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(collapse.CollapseWatch, "has_huge_weights", lambda _: False)
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        run(llama, tmp_path, Accident(6, ruin), **OWN_RATE | WIDE, max_steps=8)
    assert not list(tmp_path.glob("checkpoint-*"))
    assert weights_in(tmp_path / "last-good").isfinite().all()


def test_a_resumed_run_still_has_its_good_weights(folder_of, tmp_path):
    settings = CHOSEN | WIDE | {"max_steps": 8, "save_strategy": "steps", "save_steps": 5}
    unbroken = run(tiny.load(folder_of()), tmp_path / "a", Accident(6, ruin), **settings)
    start = tmp_path / "a" / "checkpoint-5"
    resumed = run(
        tiny.load(folder_of()), tmp_path / "b", Accident(6, ruin), resume=start, **settings
    )
    assert said(tmp_path / "b", "recovery") == said(tmp_path / "a", "recovery") != []
    assert torch.equal(tiny.trainable(resumed.model), tiny.trainable(unbroken.model))


@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        ({"save_strategy": "steps"}, [3, 6, 7]),
        ({"save_strategy": "steps", "save_steps": 2}, [2, 4, 6, 7]),
        ({"save_strategy": "steps", "save_minutes": None}, [7]),
        ({}, []),
    ],
)
def test_checkpoints_are_also_saved_by_the_clock(llama, tmp_path, monkeypatch, settings, saved):
    """A step takes six minutes."""
    trainer = make_trainer(llama, tmp_path, max_steps=7, **settings)
    monkeypatch.setattr(clock, "monotonic", lambda: 360 * trainer.state.global_step)
    trainer.train()
    assert RunFolder(tmp_path).checkpoints.all() == [tmp_path / f"checkpoint-{n}" for n in saved]
