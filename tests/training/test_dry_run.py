"""What a dry run advises, and that a long wait shows its progress."""

import re
import sys
import time
import types

import pytest
import torch

from fastgrpo import evaluate
from fastgrpo.util import waiting
from tests import tiny
from tests.training.runs import ROWS, UNSEEN, checksum, fixed_rollouts, make_trainer, moved, vowels

FIXED = {"rollout_func": fixed_rollouts}


@pytest.fixture
def advice(llama, tmp_path, capsys):
    def run(*arguments, **settings):
        make_trainer(llama, tmp_path, *arguments, **settings).dry_run()
        return " ".join(capsys.readouterr().out.partition("\nFrom ")[2].split())

    return run


def zero(completions, **_):
    return [0.0] * len(completions)


def by_row(answer, **_):
    return answer


def test_it_counts_the_groups_that_teach_and_names_rewards_that_never_vary(advice):
    text = advice([checksum, zero, by_row], trainer=FIXED)
    assert text.startswith("12 groups of 4 completions: - 67% of the groups would teach")
    assert "'zero' never varies: it is always 0" in text
    assert "'by_row' never varies within a group" in text
    assert "'checksum'" not in text


@pytest.mark.parametrize(
    ("value", "cure"),
    [(0.0, "give partial credit, use easier prompts"), (1.0, "use harder prompts")],
)
def test_it_tells_a_hard_task_from_an_easy_one(advice, value, cure):
    assert cure in advice(lambda completions, **_: [value] * len(completions))


def test_it_counts_the_completions_that_are_cut_off(advice):
    text = advice(vowels, max_completion_length=3, generation_kwargs={"ignore_eos": True})
    assert "48 of 48 completions hit the length limit" in text
    assert "raise max_completion_length" in text


def test_the_estimate_is_a_steps_time_times_the_steps(advice, monkeypatch):
    """The clock moves only when the reward function moves it."""
    clock = [0.0]

    def slow(completions, **_):
        clock[0] += 1.5 * len(completions)
        return vowels(completions)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    text = advice(slow, max_steps=50)
    assert "about 12.0 s: 0.0 to sample, 12.0 for the rewards" in text
    assert "50 steps would take about 10 minutes" in text
    assert "in_background" in text


def test_it_changes_neither_the_model_nor_the_run_that_follows(folder_of, tmp_path):
    first, second = (
        make_trainer(tiny.load(folder_of()), tmp_path, vowels, beta=0.1) for _ in range(2)
    )
    first.dry_run()
    assert all(weight.grad is None for weight in first.model.parameters())
    assert torch.equal(moved(first), moved(second))


def test_evaluations_show_their_progress_in_a_log(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "SECONDS_BEFORE_A_BAR", 0)
    monkeypatch.setitem(
        sys.modules, "ipykernel", types.ModuleType("ipykernel")
    )  # A script may have imported it.
    make_trainer(llama, tmp_path, vowels, disable_tqdm=False).evaluate(UNSEEN)
    evaluate(llama, vowels, ROWS, max_completion_length=30)
    log = capsys.readouterr().err
    for title in ("Evaluating", "Base model", "Trained model"):
        counts = set(re.findall(rf"{title}:[^\r]*?(\d+)/48", log))
        assert counts > {"0", "48"}
