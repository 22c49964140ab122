"""A run has one history. Its entries say what they are about, and its views agree."""

import functools
import json

import pytest

import fastgrpo
from fastgrpo.runs.card import card
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.run import Run
from tests import tiny
from tests.training.runs import RESUMABLE, ROWS, SETTINGS, make_trainer, vowels

HELD_OUT = [{"prompt": "held out", "answer": 0}, {"prompt": "another one", "answer": 1}]


def trainer_for(model, folder, reward=vowels, **settings):
    return make_trainer(model, folder, reward, trainer={"eval_dataset": HELD_OUT}, **settings)


def test_entries_say_which_weights_data_and_rewards_they_are_about(llama, tmp_path):
    trainer = trainer_for(llama, tmp_path)
    trainer.evaluate()
    fastgrpo.warm_start(llama, ROWS, max_steps=1)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    trainer.evaluate(HELD_OUT[:1])
    base, warm, first, _, _, after, other = (x["about"] for x in Run.read(tmp_path).history)
    assert (base["weights"], base["warm_start"]) == (0, False)
    assert warm == base | {"warm_start": True}
    assert after == warm | {"weights": 2}
    assert len({first["data"], after["data"], other["data"]}) == 3
    assert first["rewards"] == after["rewards"]


def test_scores_on_different_prompts_are_not_compared(llama, tmp_path):
    trainer = trainer_for(llama, tmp_path)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    gains = Run.read(tmp_path).gains
    assert (gains.before, gains.after) == (before, after)
    assert f"went from {before:.3f} to {after:.3f}" in (tmp_path / "README.md").read_text()
    other = trainer.evaluate(HELD_OUT[:1])["eval_reward"]
    gains = Run.read(tmp_path).gains
    assert (gains.before, gains.after) == (None, other)
    assert "held-out reward went from" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("evaluates_again", [False, True])
def test_a_run_that_resumes_in_another_folder_keeps_its_whole_history(
    folder_of, tmp_path, evaluates_again
):
    first = trainer_for(tiny.load(folder_of()), tmp_path / "a", **RESUMABLE)
    first.evaluate()
    first.train()
    second = trainer_for(tiny.load(folder_of()), tmp_path / "b", **RESUMABLE)
    if evaluates_again:
        second.evaluate()
    second.train(tmp_path / "a/checkpoint-2")
    unbroken, resumed = (list(Run.read(tmp_path / name).history) for name in "ab")
    assert resumed[:3] == unbroken[:3]
    assert "eval_reward" in resumed[0]
    assert [entry["about"] for entry in resumed] == [entry["about"] for entry in unbroken]


def test_the_history_says_why_a_run_stopped(llama, tmp_path):
    def failing(completions, trainer_state, **_):
        return vowels(completions) if trainer_state.global_step < 3 else {}["a secret"]

    with pytest.raises(RuntimeError):
        make_trainer(llama, tmp_path, failing, max_steps=9, logging_steps=2).train()
    history = Run.read(tmp_path).history
    assert history.last_step == 3
    assert "KeyError" in history.ending(9)
    assert "a secret" not in (tmp_path / "metrics.jsonl").read_text()
    assert "step 3 of 9" in (tmp_path / "report.html").read_text()


def test_the_trainer_and_evaluate_give_the_same_reward(llama, tmp_path):
    def patchy(completions, answer, **_):
        """The second prompt has one reward only, and still counts as much as the first."""
        pairs = zip(vowels(completions), answer, strict=True)
        return [None if row and place % 4 else x for place, (x, row) in enumerate(pairs)]

    trainer = trainer_for(llama, tmp_path, patchy, seed=0, per_device_eval_batch_size=8)
    logged = trainer.evaluate()["eval_reward"]
    result = fastgrpo.evaluate(llama, patchy, HELD_OUT, max_completion_length=12)
    assert logged == result.adapter["reward"].value == trainer.held_out_rewards.mean().item()


@pytest.mark.parametrize("has_settings", [True, False])
def test_without_a_rate_a_resumed_run_keeps_its_own(folder_of, tmp_path, has_settings):
    def rate_after_resuming(steps, **changes):
        settings = SETTINGS | RESUMABLE | {"max_steps": steps, "learning_rate": None} | changes
        args = fastgrpo.GRPOConfig(output_dir=str(tmp_path), **settings)
        trainer = fastgrpo.GRPOTrainer(tiny.load(folder_of()), vowels, args, ROWS)
        trainer.train(True)
        return trainer.optimizer.param_groups[0]["lr"]

    assert rate_after_resuming(1, learning_rate=2e-6) == 2e-6
    if not has_settings:  # as in format 1
        path = tmp_path / "checkpoint-1/fastgrpo_checkpoint.json"
        manifest = json.loads(path.read_text())
        del manifest["crc32"]["fastgrpo_settings.json"]
        path.write_text(json.dumps(manifest))
        path.with_name("fastgrpo_settings.json").unlink()
    assert rate_after_resuming(2) == 2e-6
    assert rate_after_resuming(3, recipe="trl") == 1e-6
    assert rate_after_resuming(4, learning_rate=1e-4) == 1e-4


def test_a_reward_that_fills_a_cache_is_still_the_same_reward(llama, tmp_path):
    def caching(completions, cache, **_):
        cache[len(cache)] = None
        return [0.5] * len(completions)

    reward = functools.partial(caching, cache={})
    settings = {"early_stopping_patience": 2, "eval_steps": 1, "max_steps": 9}
    trainer = trainer_for(llama, tmp_path, reward, **settings)
    assert trainer.train().global_step == 3
    trainer.evaluate()
    assert sum("stop_reason" in entry for entry in Run.read(tmp_path).history) == 1


@pytest.mark.parametrize(
    "odd",
    [{"about": None}, {"about": {"weights": []}}, {"kept_step": "x"}, {"stop_reason": 3}],
    ids=str,
)
def test_an_edited_history_still_gives_a_card(tmp_path, odd):
    entries = [{"step": 0, "eval_reward": 0.25}, {"step": 1, "eval_reward": 0.5} | odd, [1], {}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, entries)))
    run = Run(history=RunFolder(tmp_path).history(), step=1)
    assert "went from 0.250 to 0.500" in card(run, "base", "adapter")
    assert run.history.ending(1) == ""
