"""`fastgrpo train`, `doctor` and `bench` on a card."""

import importlib.util
import json

import pytest
import safetensors.torch
import torch

from fastgrpo.cli import main
from fastgrpo.kernels.selfcheck import recorded
from tests import simulated_gpu

pytestmark = pytest.mark.slow

REWARD = (
    "def varied(completion_ids, **_):\n    return [sum(ids) % 7 / 3 for ids in completion_ids]\n"
)


@pytest.mark.one_card
def test_train_runs_on_the_triton_kernels(
    folder_of, bits, as_on_a_gpu, seen, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text("".join(f'{{"question": "q{i}"}}\n' for i in range(4)))
    (tmp_path / "mine.py").write_text(REWARD)
    model = folder_of(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    flags = "--data data.jsonl --reward mine.py:varied --output-dir out --lora-rank 4 --max-steps 2 --beta 0.04"
    flags += (
        " --num-generations 4 --per-device-train-batch-size 4 --max-completion-length 4 --offload"
    )
    launched_before = simulated_gpu.counts.launches.copy()
    with recorded() as verdicts:
        assert main(["train", "--model", model, *flags.split()]) == 0

    assert "on cuda:0" in capsys.readouterr().out
    proved = " ".join(verdict.name for verdict in verdicts if verdict.status == "passed")
    for path in (
        "Triton head",
        "Triton layer",
        "Triton decode attention",
        "Triton decode epilogues",
        "Triton sampler",
        "CUDA graphs",
    ):
        assert path in proved
    assert seen.replays
    assert seen.offloaded_layers
    if simulated_gpu.is_active():
        assert (simulated_gpu.counts.launches - launched_before).total() > seen.replays
    adapter = safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(
        weight.isfinite().all() and weight.any() for weight in adapter.values()
    )  # B started from zero.


def test_doctor_trains_on_the_card(half, capsys):
    pytest.importorskip("datasets")
    pytest.importorskip("bitsandbytes")
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["problems"]) == (0, []), report["training"]
    assert report["gpu"]["name"] == torch.cuda.get_device_name()
    trials = {trial["name"]: trial["detail"] for trial in report["training"]}
    expected = f"2 steps in {str(half).removeprefix('torch.')}, on 4-bit weights"
    assert trials["fastgrpo's trainer"] == expected
    assert trials.get("TRL's trainer") == (expected if importlib.util.find_spec("trl") else None)
    checks = {check["name"]: check["status"] for check in report["checks"]}
    assert checks["CUDA graphs on LlamaForCausalLM"] == "passed"
    assert "failed" not in checks.values()


def test_bench_proves_and_measures_the_kernels(folder_of, half, tmp_path):
    status = main(
        ["bench", "--model", folder_of(), "--output", str(tmp_path), "--parts", "kernels"]
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert (status, results["device"]) == (0, torch.cuda.get_device_name())
    ours = [row for row in results["kernels"] if row["contender"] == "fastgrpo"]
    assert {"log-prob", "LoRA MLP", "decode attention"} <= {row["kernel"] for row in ours}
    assert all(row["seconds"] > 0 and row["peak_bytes"] > 0 for row in ours)
    assert 0 < max(row["difference"] for row in ours) < 16 * torch.finfo(half).eps


@pytest.mark.one_card
def test_bench_times_the_same_update_as_transformers(folder_of, half, tmp_path):
    flags = "--parts update --peers transformers --micro-batches 8 --steps 1 --prompt-tokens 8 --completion-tokens 6"
    status = main(["bench", "--model", folder_of(), "--output", str(tmp_path), *flags.split()])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (status, results["failures"]) == (0, [])
    ours, theirs = results["trials"]
    assert (ours["contender"], theirs["contender"]) == ("fastgrpo", "transformers")
    assert 0 < theirs["gradient_difference"] < 8 * torch.finfo(half).eps
