"""The release's adapters and checkpoints of Qwen3.5, Gemma 3 and Qwen3-MoE give what they gave in the release."""

import json
import shutil
from pathlib import Path

import pytest

from fastgrpo import FastModel
from tests.release import FIRST_RELEASE, families

pytestmark = pytest.mark.newest


@pytest.fixture(params=families.CASES)
def name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE / "families", tmp_path / "release"))
    families.save_base(request.param)
    return request.param


def expected(name, step):
    return pytest.approx(json.loads(Path(f"{name}.json").read_text())[step - 1], abs=2e-4)


def test_the_adapter_opens(name):
    model, _ = FastModel.from_pretrained(f"{name}-checkpoint", dtype="float32")
    assert FastModel.get_peft_model(model, r=4) is model
    assert (
        families.logprobs(model)
        == expected(name, 1)
        != json.loads(Path(f"{name}.json").read_text())[1]
    )


def resumed(name, model=None, **settings):
    shutil.move(f"{name}-checkpoint", Path(f"{name}-run/checkpoint-1"))
    trainer = families.trainer_for(name, model, **settings)
    trainer.train(resume_from_checkpoint=True)
    return families.logprobs(trainer.model)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"], indirect=True)
def test_the_same_program_resumes_the_run(name):
    assert resumed(name) == expected(name, 2)


@pytest.mark.parametrize("name", ["qwen3_moe"], indirect=True)
@pytest.mark.parametrize("opened", [False, True])
def test_a_mixture_resumes_and_is_told_if_its_experts_are_quantised_now(name, opened, caplog):
    """The release had no balancing loss."""
    model = FastModel.from_pretrained(f"{name}-checkpoint", dtype="float32")[0] if opened else None
    is_exact = resumed(name, model, router_aux_loss_coef=0.0) == expected(name, 2)
    assert is_exact == opened == ("was trained on unquantised experts" not in caplog.text)
