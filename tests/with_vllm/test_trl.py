"""TRL's trainer on the shared vLLM, and vLLM's own `SamplingParams`."""

import subprocess
import sys
from importlib import metadata

import pytest
import vllm

import fastgrpo
from fastgrpo.diagnosis import trials
from fastgrpo.diagnosis.known_issues import Machine
from fastgrpo.engine.params import as_sampling_params
from tests import bpe, notebook_scripts, tiny
from tests.training.runs import logs, moved
from tests.with_trl.runs import fields, make, plain_model
from tests.with_trl.spy import watch
from tests.with_vllm import RELEASE


@pytest.mark.parametrize("how", ["loaded", "plain"])
def test_use_vllm_gets_the_shared_engine(wide, tmp_path, monkeypatch, how):
    work, started = watch(monkeypatch), []
    start = vllm.LLM.__init__
    monkeypatch.setattr(
        vllm.LLM, "__init__", lambda *args, **kwargs: started.append(1) or start(*args, **kwargs)
    )
    fastgrpo.patch()
    if how == "loaded":
        model, mode = tiny.load(wide(), fast_inference=True), {}
    else:
        tiny.load(wide()).save_pretrained(tmp_path / "start")
        model = plain_model(wide(), tmp_path / "start")
        mode = {"vllm_mode": "colocate"} if "vllm_mode" in fields() else {}
    trainer = make(model, tmp_path, use_vllm=True, beta=0.1, **mode)
    assert moved(trainer).any()
    assert (len(started), len(work.rollouts), work.engines) == (1, 2, {"VllmEngine"})
    if "vllm_importance_sampling_mode" in fields():
        assert all(entry["sampling/sampling_logp_difference/max"] < 1e-3 for entry in logs(trainer))


@pytest.mark.parametrize(("name", "trainer"), [("current", "trl"), ("early_2025", "fastgrpo")])
def test_a_notebook_with_vllms_sampling_params(tmp_path, monkeypatch, name, trainer):
    sizes = {
        "hidden_size": 128,
        "head_dim": 32,
        "initializer_range": 0.1,
        "use_sliding_window": False,
    }
    sizes["sliding_window"] = None  # transformers 4.49 applies it even when it is turned off.
    model, work = bpe.save(tmp_path / "model", "qwen2", "qwen", **sizes), watch(monkeypatch)
    names = notebook_scripts.run(
        name, model, monkeypatch, tmp_path, trainer=trainer, sampling_params="vllm"
    )
    assert isinstance(names["sampling_params"], vllm.SamplingParams)
    assert work.engines == {"VllmEngine"}


def test_vllms_sampling_params_mean_the_same_or_are_refused():
    settings = {
        "n": 2,
        "temperature": 0.5,
        "top_k": 7,
        "min_p": 0.1,
        "stop": ["ab"],
        "seed": 3,
        "max_tokens": None,
    }
    assert as_sampling_params(vllm.SamplingParams(**settings)) == fastgrpo.SamplingParams(
        **settings
    )
    assert as_sampling_params(vllm.SamplingParams(temperature=0, logprobs=0)).temperature == 0
    with pytest.raises(ValueError, match="presence_penalty"):
        as_sampling_params(vllm.SamplingParams(presence_penalty=0.5))


@pytest.mark.skipif(
    (metadata.version("trl"), RELEASE) != ("0.22.2", (0, 13, 0)),
    reason="this TRL can import this vLLM",
)
def test_trl_cannot_import_this_vllm_without_the_shim():
    code = "import tests.with_vllm.cpu_platform; {}from trl import GRPOTrainer"
    plain, patched = (
        subprocess.run([sys.executable, "-c", code.format(first)], capture_output=True, text=True)
        for first in ("", "import fastgrpo; fastgrpo.patch(); ")
    )
    assert "GuidedDecodingParams" in plain.stderr
    assert patched.returncode == 0, patched.stderr


@pytest.mark.parametrize("name", ["fastgrpo's trainer with vLLM", "TRL's trainer with vLLM"])
def test_doctors_trials_sample_from_vllm(name, tmp_path, monkeypatch):
    started, start = [], vllm.LLM.__init__
    monkeypatch.setattr(
        vllm.LLM, "__init__", lambda *args, **kwargs: started.append(1) or start(*args, **kwargs)
    )
    machine = Machine(
        {library: metadata.version(library) for library in ("bitsandbytes", "trl", "vllm")}
    )
    (trial,) = (trial for title, trial, _ in trials.planned(machine) if title == name)
    trials.save_model(str(tmp_path))
    assert trial(str(tmp_path)) == "2 steps in float32, on 4-bit weights"
    assert len(started) == 1
