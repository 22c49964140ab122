"""A run's folder loses no training, and every command and view tells the same story of it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from fastgrpo import FastModel
from fastgrpo.runs import drive
from tests import tiny
from tests.cli.runs import INTERRUPTED, card, command, report, script, seen, weights

PATIENT = "--early-stopping-patience 9 --eval-steps 2"


def exported(source="out"):
    shutil.rmtree("exported", ignore_errors=True)
    assert command(f"export {source} --to lora --output-dir exported") == 0
    return weights("exported")


def test_every_command_takes_the_last_step_of_an_interrupted_run(start, capsys):
    assert start("--max-steps 2") == 0
    script(stop=[5, False])
    assert command("train out --max-steps 50") == INTERRUPTED
    script()
    capsys.readouterr()
    assert exported() == weights("out/checkpoint-5")
    assert "trained for 5 steps" in card("exported")
    for line in ("eval out", "chat out --prompt a", "train --model out --dry-run"):
        assert command(line) == 0
    assert capsys.readouterr().err.count("out: the weights of step 5") == 4
    assert command("compare out out/checkpoint-2") == 0
    assert re.search(r"The result is step +5 +2", capsys.readouterr().out)


def test_a_run_that_was_killed_stands_for_its_newest_whole_checkpoint(start):
    script(stop=[5, False])
    assert start("--max-steps 9 --save-steps 2") == INTERRUPTED
    shutil.rmtree("out/checkpoint-5")
    Path("out/checkpoint-4/optimizer.pt").write_text("half")
    assert exported() == weights("out/checkpoint-2")
    assert "trained for 2 steps" in card("exported")


def test_a_killed_run_never_passes_an_earlier_runs_weights_off_as_its_own(start, capsys):
    assert start("--max-steps 3 --save-strategy no") == 0
    first = weights("out")
    script(stop=[2, False])
    assert start("--max-steps 9 --seed 1") == INTERRUPTED
    shutil.rmtree("out/checkpoint-2")
    assert command("export out") == 1
    assert "has saved no weights" in capsys.readouterr().err
    assert exported("out/earlier-1") == first
    assert "trained for 3 steps" in card("exported")


def test_an_adapter_that_was_saved_over_the_result_has_none_of_its_story(start, llama):
    assert start("--max-steps 2") == 0
    llama.save_lora("out")
    own = weights("out")
    assert exported() == own
    assert "It was trained for" not in card("exported")
    assert command("train out --max-steps 3") == 0
    assert weights("out/earlier-1") == own


def test_a_new_run_refuses_to_replace_a_saved_adapter(start, llama, capsys):
    llama.save_lora("out")
    own = weights("out")
    assert start("--max-steps 1") == start("--max-steps 1 --resume-from-checkpoint") == 1
    assert "holds an adapter or a model" in capsys.readouterr().err
    assert weights("out") == own
    assert start("--max-steps 1 --overwrite-output-dir") == 0


def test_a_finished_run_without_a_checkpoint_is_not_started_again(start, capsys):
    assert start("--max-steps 1 --save-strategy no") == 0
    assert command("train out --max-steps 2") == 1
    assert "--model out and another --output-dir" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["--data hard.csv", "--max-completion-length 5"])
def test_new_scores_are_not_compared_with_the_old_tasks_best(start, change):
    script(scores={2: 0.9, 4: 0.8})
    assert start(f"--max-steps 4 {PATIENT}") == 0
    best = weights("out")
    script(scores={6: 0.1, 8: 0.2})
    assert command(f"train out --max-steps 8 {change}") == 0
    assert weights("out") == weights("out/checkpoint-8")
    assert weights("out/earlier-1") == best


@pytest.mark.parametrize("score", [0.9, 0.1])
def test_the_last_weights_are_scored_before_they_are_dropped(start, score):
    script(scores={2: 0.5, 3: score})
    assert start(f"--max-steps 3 {PATIENT} --save-total-limit 1") == 0
    assert weights("out") == weights(f"out/checkpoint-{3 if score > 0.5 else 2}")
    assert Path("out/checkpoint-3").exists()


@pytest.mark.parametrize("steps", [4, 6])
def test_an_evaluation_that_was_interrupted_is_made_up_for(start, steps):
    scores = {2: 0.5, 4: 0.9, 6: 0.1}
    script(scores=scores, stop=[4, True])
    assert start(f"--max-steps {steps} {PATIENT}") == INTERRUPTED
    script(scores=scores)
    assert command("train out") == 0
    assert weights("out") == weights("out/checkpoint-4")


@pytest.mark.parametrize("more", ["", "--max-steps 6", "--max-steps 6 --output-dir fork"])
def test_the_best_is_still_the_best_in_another_folder(start, more):
    script(scores={2: 0.9, 4: 0.1, 6: 0.2})
    assert start(f"--max-steps 4 {PATIENT}") == 0
    best = weights("out")
    Path("out").rename("moved")
    assert command(f"train moved --trust-job {more}") == 0
    if "fork" in more:
        shutil.rmtree("moved")
        assert command("train fork") == 0
    assert weights("fork" if "fork" in more else "moved") == best


@pytest.mark.parametrize("strategy", ["steps", "no"])
def test_a_run_with_nothing_to_learn_leaves_a_checkpoint(start, monkeypatch, capsys, strategy):
    monkeypatch.setattr("fastgrpo.training.monitoring._MOST_FLAT_GROUPS", 1)
    Path("flat.py").write_text("def flat(prompts, **_):\n    return [0] * len(prompts)")
    Path("job.yaml").write_text("flat_group_retries: 1")
    flags = f"--config job.yaml --max-steps 9 --save-strategy {strategy} --reward-weights 0 1"
    assert start(f"{flags} --reward flat.py:flat --scale-rewards none") == 0
    assert "stopped early" in capsys.readouterr().out
    assert command("train out --flat-group-retries 0") == 0
    assert "checkpoint-5" in capsys.readouterr().out


def test_a_shared_folder_is_on_drive(tmp_path):
    shared = tmp_path / "drive/.shortcut-targets-by-id/1a2b/team"
    shared.mkdir(parents=True)
    (tmp_path / "drive/MyDrive").mkdir()
    (tmp_path / "drive/MyDrive/team").symlink_to(shared)
    assert drive.holds(tmp_path / "drive/MyDrive/team/run")
    assert not drive.holds(tmp_path / "run")


def test_another_output_dir_branches_the_run(start):
    assert start("--max-steps 4 --output-dir whole") == start("--max-steps 2") == 0
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert command("train out --output-dir fork --max-steps 4") == 0
    assert weights("fork") == weights("whole")
    assert "trained for 4 steps" in card("fork")
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before


def test_a_dry_run_samples_the_weights_that_would_be_trained(start):
    assert start("--max-steps 8") == 0
    samples = {}
    for name, line in {
        "resumed": "train out --dry-run",
        "loaded": "train --model out --dry-run",
        "untrained": "train --config out/fastgrpo_job.yaml --dry-run",
    }.items():
        seen()
        assert command(line) == 0
        samples[name] = seen()
    assert samples["resumed"] == samples["loaded"] != samples["untrained"]


@pytest.mark.parametrize("model", ["out", "out/checkpoint-1", "exported"])
def test_a_run_from_a_trained_model_asks_it_in_the_same_way(start, model):
    assert start("--max-steps 1 --system-prompt brief --prompt-template {kind}:{prompt}") == 0
    exported()
    seen()
    flags = "--data hard.csv --reward task.py:vowels --max-steps 1 --output-dir more"
    assert command(f"train --model {model} {flags}") == 0
    for _, (system, user), text in seen():
        assert system["content"] == "brief"
        assert re.fullmatch(r"[ab]:h\d+", user["content"])
        assert len(text) <= 6


@pytest.mark.parametrize(
    ("flags", "gone"),
    [("--eval-data hard.csv", "eval_share"), ("--num-train-epochs 1", "max_steps")],
)
def test_a_flag_takes_the_place_of_what_contradicts_it(start, flags, gone):
    assert start("--max-steps 1") == 0
    before = yaml.safe_load(Path("out/fastgrpo_job.yaml").read_text())
    assert command(f"train out --max-steps 2 {flags}".replace("--max-steps 2 --num", "--num")) == 0
    after = yaml.safe_load(Path("out/fastgrpo_job.yaml").read_text())
    assert before.keys() - after.keys() == {gone}


def test_eval_samples_as_the_run_did(start):
    assert start("--max-steps 1 --top-k 1") == 0
    seen()
    assert command("eval out --no-everyday") == 0
    completions = seen()
    assert (
        len({(prompt[0]["content"], text) for _, prompt, text in completions})
        <= len(completions) / 4
    )


def test_a_change_to_any_row_is_noticed(start, capsys):
    rows = [f"q{number},{number}" for number in range(1000)]
    Path("rows.csv").write_text("\n".join(["prompt,answer", *rows]))
    assert start("--max-steps 1 --eval-share 0.005") == 0
    rows[501] = "q501,0"
    Path("rows.csv").write_text("\n".join(["prompt,answer", *rows]))
    assert command("train out") == 1
    assert "the training data is different" in capsys.readouterr().err


def figures(text, pattern):
    return [float(number) for number in re.search(pattern, text, re.DOTALL).groups()]


@pytest.mark.parametrize("resumes", [False, True])
def test_every_view_gives_the_same_gains(start, capsys, resumes):
    Path("warm.csv").write_text("prompt,answer\n" + "".join(f"w{n},aeb\n" for n in range(8)))
    warm = "--warm-start-data warm.csv --warm-start-steps 6 --warm-start-learning-rate 0.02"
    assert start(f"--max-steps 3 {warm}") == 0
    first = capsys.readouterr().out
    console = first
    if resumes:
        assert command("train out --max-steps 6") == 0
        console = capsys.readouterr().out
    stages = r"before: (\S+).*after the warm start: (\S+).*after: (\S+)"
    before, warmed, after = figures(console, stages)
    assert [before, warmed] == figures(first, stages)[:2]
    assert len({before, warmed, after}) == 3
    gains = figures(console, r"Change: (\S+)\s.*by the warm start: (\S+).*by GRPO: (\S+)")
    assert gains == pytest.approx([after - before, warmed - before, after - warmed], abs=2e-3)

    assert command("export out") == 0
    for view in (report(), card(), card("out/merged")):
        assert f"went from {before:.3f} to {after:.3f}." in view
        assert f"took it to {warmed:.3f} ({gains[1]:+.3f})" in view
        assert f"from there to {after:.3f} ({gains[2]:+.3f})" in view
    logged = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert [logged["eval_gain"], logged["eval_gain_by_grpo"]] == pytest.approx(gains[::2], abs=1e-3)
    if resumes:
        (own,) = figures(console, r"since step 3: (\S+)")
        assert own == pytest.approx(after - figures(first, stages)[2], abs=2e-3)
        assert re.search(rf"resumed at step 3, .* \({re.escape(f'{own:+.3f}')}\)", report())


def test_a_second_stage_is_not_credited_with_the_first_ones_warm_start(start):
    assert start("--max-steps 1 --warm-start-data hard.csv --warm-start-steps 1") == 0
    assert command("train --model out --output-dir more") == 0
    assert command("train more --max-steps 2") == 0
    assert "The held-out reward went from" in card("more")
    assert "warm start" not in card("more") + report("more")


@pytest.mark.parametrize("how", ["source", "number", "helper", "weight"])
def test_a_bigger_reward_is_no_progress(start, how):
    def write(name, *, edited):
        source, number, helper = (
            10 * (edited and how == x) for x in ("source", "number", "helper")
        )
        Path(name).write_text(
            f"BONUS = {number}\ndef bonus():\n    return {helper}\n"
            f"def flat(prompts, **_):\n    return [1 + BONUS + bonus() + {source}] * len(prompts)\n"
        )

    write("first.py", edited=False)
    write("second.py", edited=True)
    Path("job.yaml").write_text("{data: rows.csv, max_completion_length: 2, output_dir: out}")
    model = start.model
    assert (
        command(f"train --config job.yaml --model {model} --reward first.py:flat --max-steps 8")
        == 0
    )
    weight = 11 if how == "weight" else 1
    more = f"--reward second.py:flat --max-steps 16 --reward-weights {weight}"
    assert command(f"train out {more}") == 0
    for view in (report(), card()):
        assert "counts only from step 9. The reward went from 11 to 11" in view


def test_no_secret_of_a_judge_is_kept(start, monkeypatch, capsys):
    address = "http://me:hunter2@127.0.0.1:1/v1?api-version=3&key=hunter3"
    Path("mine.py").write_text(
        "def mine(prompts, base_url, headers, **_):\n"
        f"    assert base_url == {address!r}\n"
        "    return [0] * len(prompts)"
    )
    reward = {"name": "mine.py:mine", "base_url": address, "headers": {"Accept": "a"}}
    Path("job.yaml").write_text(yaml.safe_dump({"reward": [reward], "data": "rows.csv"}))
    flags = f"--config job.yaml --model {start.model} --max-completion-length 2 --max-steps 1"
    assert command(f"train {flags} --output-dir out") == 0
    assert command("eval out") == 1
    assert "Set OPENAI_BASE_URL" in capsys.readouterr().err
    monkeypatch.setenv("OPENAI_BASE_URL", address)
    assert command("eval out") == command("train out --max-steps 2") == 0

    reward["headers"] = {"Authorization": "hunter4"}
    Path("job.yaml").write_text(yaml.safe_dump({"reward": [reward], "data": "rows.csv"}))
    assert command(f"train {flags} --output-dir out/other") == 0
    assert command("eval out/other") == 1
    assert "Give --reward again" in capsys.readouterr().err
    kept = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"hunter" not in kept
    assert b"api-version=3" in kept


def test_an_unfinished_run_opens_in_python_too(start):
    assert start("--max-steps 1") == 0
    script(stop=[3, False])
    assert command("train out --max-steps 9") == INTERRUPTED
    opened, last = (FastModel.from_pretrained(x)[0] for x in ("out", "out/checkpoint-3"))
    assert tiny.trainable(opened).equal(tiny.trainable(last))
    assert opened.load_lora("out").lora_path.endswith("checkpoint-3")


def test_another_programs_folder_is_not_taken_for_a_run(start, llama):
    """It has a final model, a checkpoint and a log too."""
    type(llama).save_pretrained(llama, "theirs/checkpoint-5")
    state = {"global_step": 5, "log_history": [{"step": 5, "loss": 1.0}]}
    Path("theirs/checkpoint-5/trainer_state.json").write_text(json.dumps(state))
    type(llama).save_pretrained(tiny.warm_up(llama, seed=9), "theirs")
    Path("theirs/metrics.jsonl").write_text('{"step": 5, "loss": 1.0}')
    for folder in ("theirs", "theirs/checkpoint-5"):
        assert exported(folder) == weights(folder)
        assert "GRPO" not in card("exported")
