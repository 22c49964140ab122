import io
import json
import time
from contextlib import redirect_stdout

import pytest
import torch
from torch.utils import flop_counter

import fastgrpo
from fastgrpo.bench import decoding, kernel_trials, sweep, trial, work
from fastgrpo.bench.tables import markdown
from fastgrpo.bench.trial import Trial, TrialError
from fastgrpo.cli import main
from fastgrpo.kernels import layers
from fastgrpo.kernels.cards import Rates
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE

pytestmark = pytest.mark.slow


def in_this_process(function, arguments, *_, **__):
    """Saves each trial the seconds that a new process spends on imports. Other tests start real ones."""
    try:
        with redirect_stdout(io.StringIO()):
            return function(**json.loads(json.dumps(arguments)))
    finally:
        fastgrpo.unpatch()


@pytest.fixture
def one_process(monkeypatch):
    fastgrpo.unpatch()
    monkeypatch.setattr(trial, "in_own_process", in_this_process)


def bench(model, folder, flags, *more, status=0):
    assert (
        main(["bench", "--model", model, "--output", str(folder), *flags.split(), *more]) == status
    )
    return json.loads((folder / "results.json").read_text())


@pytest.mark.newest
def test_every_contender_does_the_same_work(folder_of, tmp_path, capsys, one_process):
    flags = "--peers transformers trl --micro-batches 4 --steps 1 --prompt-tokens 20 --completion-tokens 12"
    results = bench(folder_of(), tmp_path, flags)
    assert results["failures"] == []
    assert [(step["rows"], step["context"]) for step in results["decode"]] == [(8, 26)]
    assert len({row["kernel"] for row in results["kernels"]}) == 8
    ran = {
        part: [t["contender"] for t in results["trials"] if t["part"] == part]
        for part in ("update", "rollout", "step")
    }
    assert ran == {
        "update": ["fastgrpo", "transformers", "trl", "patched trl"],
        "rollout": ["fastgrpo", "transformers"],
        "step": ["fastgrpo", "transformers", "trl", "fastgrpo"],
    }
    distances = [
        trial["gradient_difference"] for trial in results["trials"] if trial["part"] == "update"
    ]
    assert all(0 < distance < 1e-3 for distance in distances[1:3])
    assert distances[3] < 1e-3
    assert (
        "Against trl at its fastest"
        in capsys.readouterr().out
        == (tmp_path / "results.md").read_text()
    )


@pytest.mark.newest
def test_several_groups_in_4_bits_are_the_same_work_too(folder_of, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = "--parts update --peers transformers --micro-batches 16 --steps 1 --prompt-tokens 20 --completion-tokens 12"
    flags += " --rows 16 --bits 4"
    ours, theirs = bench(folder_of(), tmp_path, flags)["trials"]
    assert (ours["rows"], ours["bits"], theirs["rows"], theirs["bits"]) == (16, 4, 16, 4)
    assert 0 < theirs["gradient_difference"] < 1e-3


def test_it_goes_on_past_a_part_that_fails(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_trials, "measure", lambda *_: 1 / 0)
    flags = "--parts kernels decode --rows 8 16 --steps 1 --prompt-tokens 20 --completion-tokens 12"
    results = bench(folder_of(), tmp_path, flags, status=1)
    assert results["failures"] == [
        "fastgrpo's kernels failed with ZeroDivisionError: division by zero"
    ]
    assert [step["rows"] for step in results["decode"]] == [8, 16]


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    monkeypatch.setattr(layers, "glu", lambda gate, up, gelu: gate * up)
    with pytest.raises(kernel_trials.ParityError, match="SwiGLU differs"):
        kernel_trials.measure(tiny.config(), DEVICE, torch.float32)


def test_a_peer_steps_at_its_fastest_setting_and_time_runs_out(monkeypatch):
    def trial(_, setting, *__, **___):
        if setting.contender == "trl" and setting.micro_batch == 8:
            raise TrialError("ran out of memory")
        return Trial(setting, [{4: 2.0, 2: 3.0}.get(setting.micro_batch, 1.0)], 0, None)

    monkeypatch.setattr(sweep, "run_trial", trial)
    contest = sweep.Sweep(None, 1, None)
    contest.run(["update", "step"], ["trl"], [8, 4, 2, 1])
    theirs = [
        (t.setting.part, t.setting.micro_batch)
        for t in contest.trials
        if t.setting.contender == "trl"
    ]
    assert theirs == [("update", 4), ("update", 2), ("step", 4)]
    assert contest.failures == ["trl's update of 8 rows (micro-batch 8) ran out of memory"]

    monkeypatch.undo()
    late = sweep.Sweep(work.Work("", "", [], [], 1), 1, time.monotonic())
    late.run(["rollout"], [], [1])
    assert late.trials == []
    assert late.failures == []
    assert late.out_of_time == [
        "fastgrpo's rollout of 8 rows (defaults) was not run, because time ran out. Raise --minutes."
    ]


def test_the_default_work_needs_no_download(tmp_path):
    task = work.prepare(tmp_path, "SmolLM2-135M", None)
    assert task.model.startswith(str(tmp_path))
    assert (len(task.prompt_ids), *map(len, task.completion_ids)) == (150, *range(60, 201, 20))


def test_real_rollouts_come_from_the_file(folder_of, tmp_path):
    rows = [
        {"question": "q" * 20 * size, "answer": "a" * (40 + 10 * size)} for size in range(1, 11)
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    task = work.prepare(tmp_path, folder_of(), str(tmp_path / "data.json"))
    assert (len(task.prompt_ids), *map(len, task.completion_ids)) == (146, *range(61, 132, 10))
    (tmp_path / "data.json").write_text(json.dumps(rows[:4]))
    with pytest.raises(ValueError, match="has 3 answers of 60 to 200 tokens"):
        work.prepare(tmp_path, folder_of(), str(tmp_path / "data.json"))


def test_the_decode_table_compares_with_the_matrix_products():
    step = {
        "bits": 16,
        "rows": 8,
        "context": 9,
        "graphs": False,
        "seconds": 0.006,
        "roofline_seconds": 0.002,
    }
    record = {"model": "", "device": "", "versions": {}, "rates": {"bytes": 1, "flops": 1}}
    assert markdown(record | {"decode": [step]}).endswith("| 6 | 2 | 3.00 |\n")
    assert markdown(record | {"decode": [step | {"products_seconds": 0.004}]}).endswith(
        "| 3.00 | 4 | 1.50 |\n"
    )


def test_the_products_that_are_timed_alone_are_those_with_weights(llama, monkeypatch):
    timed = []
    monkeypatch.setattr(decoding, "median_seconds", lambda work, _: timed.append(work) or 1.0)
    record = decoding.measure(Policy.of(llama), Rates(1, 1, 1), 8, 100, 2, 1)
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False) as counter:
        timed[1]()
    base = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 128) + 46 * 64
    assert record["products_seconds"] == 1.0
    assert (
        record["graphs"] or 2 * 8 * base <= counter.get_total_flops() < 2 * 8 * base * 1.15
    )  # with the adapter
