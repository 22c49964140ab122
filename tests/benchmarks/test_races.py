"""`python -m benchmarks --parts`, on tiny models."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastgrpo
from benchmarks import learning, races, tasks, training
from benchmarks.cli import main
from fastgrpo.bench import sweep, trial
from fastgrpo.bench.trial import Trial, TrialError
from fastgrpo.trl_bridge.patching import PATCHES
from tests.cli.test_bench import in_this_process
from tests.episodes import stage
from tests.families import models

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def one_process(monkeypatch):
    fastgrpo.unpatch()
    monkeypatch.setattr(trial, "in_own_process", in_this_process)
    monkeypatch.setattr(races, "in_own_process", in_this_process)


def bench(model, folder, flags, *more, status=0):
    assert main(["--model", model, "--output", str(folder), *flags.split(), *more]) == status
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def easy_task(monkeypatch):
    """The tiny model can learn to answer with a digit. On the clock, a step takes a second and an evaluation 1,000."""
    seen = SimpleNamespace(now=0.0, prompts=[], patched=[])

    def is_digit(completions, prompts, answer, **_):
        seen.now += 1 if (is_training := answer[0] != "held out") else 1000
        if is_training:
            seen.prompts.append(sorted(prompt[-1]["content"] for prompt in prompts))
            seen.patched.append(bool(PATCHES.verdicts))
        return [float(messages[-1]["content"].isdigit()) for messages in completions]

    rows = [
        {"prompt": f"q{number}", "answer": "held out" * (number >= 100)} for number in range(140)
    ]
    monkeypatch.setitem(
        tasks.TASKS, "digit", tasks.Task(lambda: (rows[:100], rows[100:]), is_digit, 1)
    )
    monkeypatch.setattr(training, "now", lambda: seen.now)
    return seen


@pytest.mark.newest
def test_learning_is_timed_to_the_first_step_that_passes(
    folder_of, tmp_path, easy_task, one_process, capsys
):
    flags = "--parts learning --task digit --seeds 1 --steps 16 --target 0.6 --peers trl --micro-batches 32"
    # The calls of the reward are counted below, and a test for a collapse would add some.
    rows = '--settings {"learning_rate":0.01,"detect_collapse":false}'
    rows += ' --settings {"learning_rate":0,"max_steps":2,"detect_collapse":false}'
    ours, stuck, theirs = bench(
        folder_of(), tmp_path, f'{flags} {rows} --trl-settings {{"learning_rate":0.01}}'
    )["learning"]
    for run in (ours, theirs):
        scores = dict(run["scores"])
        assert run["reached"]
        assert scores[run["steps"] - 1] < 0.6 <= scores[run["steps"]] == run["score"]
        assert run["seconds"] == run["steps"] <= len(run["curve"]) < 16
        assert run["num_tokens"] == run["curve"][run["steps"] - 1]["num_tokens"] > 0
    assert (stuck["reached"], stuck["steps"]) == (False, 2)
    assert stuck["score"] < 0.6
    assert "| failed | failed | 1 of 1 |" in capsys.readouterr().out

    first_of_trl = len(ours["curve"]) + 2
    assert easy_task.prompts[:2] == easy_task.prompts[first_of_trl:][:2]
    assert not any(easy_task.patched[first_of_trl:])


@pytest.mark.newest
@pytest.mark.parametrize("contender", ["fastgrpo", "trl"])
def test_evaluations_leave_training_as_it_was(folder_of, easy_task, monkeypatch, contender):
    def run(near):
        monkeypatch.setattr(learning, "_NEAR", near)
        return learning.run_once(
            contender, {"learning_rate": 1e-3}, task="digit", model=folder_of(), steps=6, target=1
        )

    often, last = run(1), run(0)
    assert [step for step, _ in often["scores"]] == [4, 6]
    assert last["scores"] == often["scores"][1:]
    assert [step["grad_norm"] for step in often["curve"]] == pytest.approx(
        [step["grad_norm"] for step in last["curve"]]
    )


def test_a_step_that_ends_too_late_does_not_count(folder_of, easy_task):
    run = learning.run_once(
        settings={"learning_rate": 0}, task="digit", model=folder_of(), max_seconds=2.5
    )
    assert (run["reached"], run["steps"], len(run["curve"])) == (False, 2, 3)


def test_the_search_finds_the_first_pass_wherever_training_stopped():
    for stopped in range(1, 20):
        for first in range(1, stopped + 1):
            assert learning.first_pass(first.__le__, stopped) == first


def test_the_word_task_has_no_loophole():
    rows, held_out = tasks.TASKS["last-word"].rows()
    lists = [
        row["prompt"].removeprefix("List: ").partition(".")[0].split(", ")
        for row in rows + held_out
    ]
    assert len(set(map(frozenset, lists))) == 1200
    assert [words[-1] for words in lists] == [row["answer"] for row in rows + held_out]
    texts = ['The last word is "Tiger".', "apple, tiger", "tiger or river", "apple", "tigers", ""]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert tasks.names_only_the_answer(completions, ["tiger"] * 6) == [1, 0, 0, 0, 0, 0]


def test_failed_runs_are_kept_and_count_as_slowest(folder_of, tmp_path, monkeypatch):
    seconds = {"fastgrpo": {1: [10, "crash", 20]}, "trl": {1: [5, None, None], 2: [90, 60, 30]}}
    saved = []

    def call(_, arguments, *__, **___):
        saved.append(
            (tmp_path / "results.json").exists()
            and (tmp_path / "results.json").read_text().count('"task"')
        )
        outcome = seconds[arguments["contender"]][arguments["settings"]["learning_rate"]][
            arguments["seed"]
        ]
        if outcome == "crash":
            raise TrialError("ran out of memory")
        return {"reached": bool(outcome), "seconds": outcome or 1, "steps": 7}

    def update(_, setting, *__, **___):
        return Trial(setting, [abs(setting.micro_batch - 16) + 1], 0, None)

    monkeypatch.setattr(races, "in_own_process", call)
    monkeypatch.setattr(sweep, "run_trial", update)
    monkeypatch.setattr(sweep, "missing_package", lambda _: None)
    flags = '--parts learning --task largest --peers trl --settings {"learning_rate":1}'
    flags += ' --trl-settings {"learning_rate":1} --trl-settings {"learning_rate":2}'
    bench(folder_of(), tmp_path, flags, status=1)
    text = (tmp_path / "results.md").read_text()
    assert saved == list(range(9))
    assert "| 10.0 (7), failed, 20.0 (7) | 20.0 | 1 of 3 | 3.00 |" in text
    assert '16, "learning_rate": 1}` | 5.0 (7), failed, failed | failed | 2 of 3 |  |' in text
    assert "on largest, seed 1, ran out of memory" in text


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "data.json").write_text(
        json.dumps([{"question": f"q{number}"} for number in range(20)])
    )
    return str(tmp_path / "data.json")


@pytest.mark.newest
def test_sampling_ahead_counts_the_tokens_that_were_trained_on(
    folder_of, tmp_path, questions, one_process
):
    flags = "--parts ahead --steps 8 --completion-tokens 30 --judge-seconds 0.05 --peers trl --micro-batches 4"
    ours, theirs = bench(folder_of(), tmp_path, flags, "--data", questions)["ahead"]
    for run, sampled_at_once in ((ours, 8), (theirs, 64)):
        logs = [step for step in run["curve"] if "reward" in step]
        assert (
            run["trained_tokens"]
            == sum(step["completions/mean_length"] * sampled_at_once for step in logs)
            < 64 * 30
        )
        assert {step["frac_reward_zero_std"] for step in logs} == {0}
        assert 0 < run["waiting_seconds"] < run["seconds"]
    assert f"| {ours['trained_tokens']:,} | " in (tmp_path / "results.md").read_text()
    assert max(step["staleness"] for step in ours["curve"]) > 0


@pytest.mark.newest
def test_the_agents_part_runs_both_libraries_with_both_kinds_of_tool(
    tmp_path, one_process, monkeypatch
):
    for name, value in {"_WARM_STEPS": 1, "MAX_TOKENS": 8}.items():
        monkeypatch.setattr(f"benchmarks.agents.{name}", value)
    flags = "--parts agents --steps 1 --tool-seconds 0.01 --peers trl --micro-batches 16"
    runs = bench(stage.save(tmp_path / "model"), tmp_path, flags)["agents"]
    found = [
        (run["arguments"]["kind"], run["arguments"]["contender"], run["episodes"]) for run in runs
    ]
    assert found == [
        (kind, name, 32) for kind in ("plain", "async") for name in ("fastgrpo", "trl")
    ]
    assert (
        f"| {runs[1]['seconds'] / runs[0]['seconds']:.2f} |"
        in (tmp_path / "results.md").read_text()
    )


@pytest.mark.newest
def test_the_images_part_runs_both_libraries(tmp_path, one_process):
    flags = (
        "--parts images --steps 1 --completion-tokens 2 --peers trl "
        '--trl-settings {"per_device_train_batch_size":8}'
    )
    ours, theirs = bench(models.save(tmp_path / "model", "gemma3"), tmp_path, flags)["images"]
    assert f"| {theirs['seconds'] / ours['seconds']:.2f} |" in (tmp_path / "results.md").read_text()


def test_completions_that_are_left_over_fail_the_run(folder_of, tmp_path, questions):
    flags = '--parts ahead --steps 1 --completion-tokens 4 --settings {"generation_batch_size":16} --peers'
    (failure,) = bench(folder_of(), tmp_path, flags, "--data", questions, status=1)["failures"]
    assert "16 completions were sampled, and 1 steps of 8 take 8" in failure


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--parts ahead", "needs real prompts"),
        ("--parts learning --model SmolLM2-135M", "has random weights"),
        ("--parts learning --target 85", "pass 0.85"),
        ("--settings recipe=fast", "must be a JSON object"),
        ("--parts learning --config missing.yaml", "cannot be read"),
        ("--steps 1", "--count --parts is required"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.newest
def test_a_race_takes_a_published_task_from_a_settings_file(tmp_path):
    flags = "--parts learning --seeds=1 --steps=1 --settings {} --peers"
    model = stage.save(tmp_path / "model")
    (run,) = bench(model, tmp_path, flags, "--config", str(EXAMPLES / "gcd.yaml"))["learning"]
    assert (run["arguments"]["task"], run["steps"], run["reached"]) == (
        "reasoning-gym:gcd:max_value=60,size=1000",
        1,
        False,
    )
    assert run["arguments"]["gym"]["max_completion_length"] == 8
    assert run["arguments"]["gym"]["system_prompt"].startswith("You are a calculator.")
