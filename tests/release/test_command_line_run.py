"""Today's commands take the runs that the release's `fastgrpo train` wrote, with the same results.

The runs sample with the built-in engine, so these tests also need a seed to give the completions
that it gave in the release.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.release import LATEST_RELEASE
from tests.release.command_line_run import (
    BEST,
    LAST,
    SHORT_RUN_FLAGS,
    STOPPED,
    chat,
    evaluation,
    exported_logits,
    resume,
    run_command,
    unpack,
)

# transformers 5 wrote the stored tokenizer, and transformers 4 cannot read it.
pytestmark = pytest.mark.newest

OUTCOMES = json.loads((LATEST_RELEASE / "outcomes.json").read_text())
FINISHED = LATEST_RELEASE / "finished"
WARM_START = "fastgrpo_warm_start.safetensors"
TOLERANCE = 1e-3
KEEP_CHECKPOINTS = ("--save-total-limit", 20)  # A run that goes another way may go on for longer.
# A metric with one of these in its name measures the machine, so no two runs agree on it.
COSTS = ("time", "per_second", "memory")


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """The adapters name their base model by a relative path, so the tests work inside the copy."""
    monkeypatch.chdir(unpack(LATEST_RELEASE, tmp_path / "release"))


@pytest.fixture(scope="module")
def resumed_copy(tmp_path_factory):
    folder = unpack(LATEST_RELEASE, tmp_path_factory.mktemp("resumed") / "release")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        resume("stopped")
    return folder


@pytest.fixture
def resumed(resumed_copy, monkeypatch):
    """The stopped run, after today's code has finished it."""
    monkeypatch.chdir(resumed_copy)
    return Path("stopped")


@pytest.fixture(params=["by the release", "today"])
def finished(request):
    if request.param == "today":
        return request.getfixturevalue("resumed")
    request.getfixturevalue("in_a_copy")
    return Path("finished")


def weights(folder, file="adapter_model.safetensors"):
    tensors = load_file(Path(folder, file))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def error_over_change(folder):
    """How far the run's last step is from the release's, as a share of the way since the stop."""
    start = weights(LATEST_RELEASE / f"stopped/checkpoint-{STOPPED}")
    change = weights(Path(folder, f"checkpoint-{LAST}")) - start
    expected_change = weights(FINISHED / f"checkpoint-{LAST}") - start
    return tiny.distance(change, expected_change)


def logs(folder, metric):
    """Each step's first entry that has this metric."""
    entries = {}
    for line in Path(folder, "metrics.jsonl").read_text().splitlines():
        entry = json.loads(line)
        if metric in entry:
            entries.setdefault(entry["step"], entry)
    return entries


def assert_same_figures(actual, expected, place=""):
    """Compares nested dicts of numbers. `actual` may have more keys."""
    for name, figure in expected.items():
        where = f"{place} {name}"
        assert name in actual, where
        if isinstance(figure, dict):
            assert_same_figures(actual[name], figure, where)
        elif not any(cost in str(name) for cost in COSTS):
            assert actual[name] == pytest.approx(figure, rel=TOLERANCE, abs=1e-5), where


def test_the_run_takes_the_same_steps_as_in_the_release(resumed):
    assert error_over_change(resumed) < TOLERANCE
    steps = logs(resumed, "loss")
    assert list(steps) == list(range(1, LAST + 1))
    assert_same_figures(steps, logs(FINISHED, "loss"))
    assert any(entry["staleness"] for step, entry in steps.items() if step > STOPPED)
    assert all(entry["grad_norm"] for entry in steps.values())


def test_the_comparison_notices_a_run_that_does_not_sample_ahead(in_a_copy):
    resume("stopped", "--max-staleness", 0, *KEEP_CHECKPOINTS)
    assert error_over_change("stopped") > 10 * TOLERANCE


@pytest.mark.parametrize("lost", ["optimizer.pt", "fastgrpo_state.json"])
def test_the_comparison_notices_a_file_that_is_not_read(in_a_copy, lost):
    checkpoint = Path(f"stopped/checkpoint-{STOPPED}")
    manifest = checkpoint / "fastgrpo_checkpoint.json"
    listing = json.loads(manifest.read_text())
    del listing["crc32"][lost]
    manifest.write_text(json.dumps(listing))
    (checkpoint / lost).unlink()
    resume("stopped", *KEEP_CHECKPOINTS)
    assert error_over_change("stopped") > 10 * TOLERANCE


def test_the_run_stops_early_and_keeps_its_best_checkpoint_from_before_the_stop(resumed):
    assert_same_figures(logs(resumed, "eval_reward"), logs(FINISHED, "eval_reward"))
    assert logs(resumed, "kept_step")[LAST]["kept_step"] == BEST
    assert torch.equal(weights(resumed), weights(FINISHED))


def test_the_run_keeps_its_history(resumed):
    stopped = LATEST_RELEASE / "stopped"
    steps = logs(resumed, "loss")
    for step, entry in logs(stopped, "loss").items():
        assert steps[step].items() >= entry.items()
    samples = (resumed / "samples.jsonl").read_text()
    assert samples.startswith((stopped / "samples.jsonl").read_text())


def test_the_run_keeps_the_weights_of_its_warm_start(resumed):
    expected = weights(LATEST_RELEASE / f"stopped/checkpoint-{STOPPED}", WARM_START)
    assert torch.equal(weights(resumed, WARM_START), expected)


def test_the_adapter_keeps_the_rank_as_its_alpha(resumed):
    """The job has `lora_rank` and no `lora_alpha`, which in the release meant the rank."""
    config = json.loads((resumed / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 4


def test_a_moved_job_runs_no_code_unasked(in_a_copy):
    run_command("train", "stopped", "--use-cpu", expected_status=1)
    assert list(logs("stopped", "loss")) == list(range(1, STOPPED + 1))


def test_a_job_that_the_release_wrote_on_resuming_resumes_again(in_a_copy):
    """It has `save_steps: 50.0` and `report_to: [none]`, where the first had 50 and `none`."""
    resume("finished", "--max-steps", LAST + 1)
    assert list(logs("finished", "loss")) == list(range(1, LAST + 2))


def test_eval_gives_the_same_figures(finished):
    assert_same_figures(evaluation(finished), OUTCOMES["evaluation"])


def test_eval_gives_the_same_figures_for_a_checkpoint(in_a_copy):
    figures = evaluation(f"stopped/checkpoint-{STOPPED}")
    assert_same_figures(figures, OUTCOMES["evaluation of the checkpoint"])


def test_export_gives_a_model_with_the_same_logits(finished):
    assert tiny.distance(exported_logits(finished), torch.tensor(OUTCOMES["logits"])) < 1e-4


def test_the_logits_tell_the_best_checkpoint_from_the_last(in_a_copy):
    logits = exported_logits(f"finished/checkpoint-{LAST}", merged="last")
    assert tiny.distance(logits, torch.tensor(OUTCOMES["logits"])) > 1e-2


def test_chat_gives_the_same_answers(finished):
    assert chat(finished) == OUTCOMES["chat"]


def test_compare_takes_the_runs(resumed):
    printed = run_command("compare", resumed, "finished", "engine-auto")
    rows = [line.split() for line in printed.splitlines()]
    assert ["Steps", str(LAST), str(LAST), "1"] in rows
    assert ["lora_rank"] not in [row[:1] for row in rows]
    assert ["max_staleness", "2", "2"] in [row[:3] for row in rows]

    best = f"{logs(FINISHED, 'eval_reward')[BEST]['eval_reward']:.3g}"
    assert ["Held-out", "reward", "after", best, best] in [row[:5] for row in rows]
    assert "<svg" in Path("comparison.html").read_text()


@pytest.mark.parametrize("name", SHORT_RUN_FLAGS)
def test_a_job_with_a_setting_that_has_changed_still_opens(in_a_copy, name):
    before = weights(name)
    assert evaluation(name)["prompts"] == 4

    resume(name, "--max-steps", 2)
    steps = logs(name, "loss")
    assert list(steps) == [1, 2]
    assert steps[2]["learning_rate"] == pytest.approx(1e-5 / 2)  # The schedule is linear.
    assert not torch.equal(weights(name), before)
