import importlib.util
import json
import subprocess
import sys

import pytest

import fastgrpo
from fastgrpo.cli import main
from fastgrpo.diagnosis.known_issues import Machine, problems

VERSIONS = {"torch": "2.13.0", "bitsandbytes": "0.50.2", "numpy": "2.4.0", "pyarrow": "27.0.0"}
NEW_TORCH = {
    "torch_cuda": "13.0",
    "torch_architectures": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
}
OLD_TORCH = {
    "torch_cuda": "12.4",
    "torch_architectures": ["sm_50", "sm_70", "sm_75", "sm_80", "sm_90a"],
}
WITH_VLLM = VERSIONS | {"vllm": "0.35.0"}


@pytest.mark.parametrize(
    ("versions", "facts", "fix", "stops"),
    [
        (VERSIONS, {"capability": 70} | NEW_TORCH, "pip install torch==2.10.0", True),
        (WITH_VLLM, {"capability": 70} | NEW_TORCH, "pip install vllm==0.19.1 torch==2.10.0", True),
        (VERSIONS, {"capability": 120} | OLD_TORCH, "pip install --upgrade torch", True),
        (
            WITH_VLLM,
            {"capability": 70, "vllm_architectures": [75, 80]} | OLD_TORCH,
            "pip install vllm==0.19.1",
            False,
        ),
        (
            WITH_VLLM,
            {"capability": 75, "vllm_has_4bit": False} | NEW_TORCH,
            "pip install vllm-bnb-plugin",
            False,
        ),
        (
            VERSIONS,
            {"gpu": None, "driver_gpu": "Tesla T4"},
            "pip install --force-reinstall torch",
            False,
        ),
        (VERSIONS | {"bitsandbytes": None}, {}, "pip install bitsandbytes", True),
    ],
)
def test_a_bad_mix_gets_its_pip_line(versions, facts, fix, stops):
    (problem,) = problems(Machine(versions, **{"gpu": "a GPU"} | facts))
    assert problem.fix.startswith(fix)
    assert problem.stops_training == stops


@pytest.mark.parametrize("capability", [75, 89, 120])
def test_a_good_mix_gets_none(capability):
    assert not list(
        problems(Machine(WITH_VLLM, "a GPU", capability, driver_gpu="a GPU", **NEW_TORCH))
    )


@pytest.mark.slow
def test_it_trains_offline_and_leaves_torch_out_of_the_caller():
    code = "import sys, fastgrpo; assert fastgrpo.doctor()['ok']; assert 'torch' not in sys.modules"
    text = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout
    assert "passed     packed attention on LlamaForCausalLM" in text
    assert "passed     fastgrpo's trainer: 2 steps" in text
    assert "passed     fastgrpo's trainer on unquantised weights: 2 steps" in text
    has_trl = importlib.util.find_spec("trl") is not None
    assert f"{'applied    ' if has_trl else 'not needed '}GRPOTrainer's scoring" in text
    assert ("passed     TRL's trainer: 2 steps" in text) == has_trl
    assert ("passed     TRL's trainer with use_vllm=True: 2 steps" in text) == has_trl
    assert ("passed     the rehearsal of TRL's calls" in text) == has_trl
    assert text.endswith("Training works here.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise ImportError('a \\x1b[2J broken library')", "broken library"),
        ("import os; os.abort()", "status -6"),
    ],
    ids=["raises", "aborts"],
)
def test_a_broken_library_fails_it(tmp_path, monkeypatch, capsys, source, detail):
    (tmp_path / "peft.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"]
    assert report["versions"]["fastgrpo"] == fastgrpo.__version__
    assert detail in report["training"][-1]["detail"]
    assert "\x1b" not in fastgrpo.diagnosis.report.as_text(report)
