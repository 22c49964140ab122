"""What installing vLLM changes for other libraries, and what its environment must hold."""

import os
import shutil
import sys
from importlib import resources

import pytest
import transformers
from vllm import envs

import fastgrpo
from fastgrpo import FastModel
from fastgrpo.episodes.reward_models import RewardModel
from fastgrpo.patches.vllm import options
from tests import tiny
from tests.device import DEVICE
from tests.with_trl import runs
from tests.with_vllm import RELEASE


@pytest.fixture
def tekken(tmp_path):
    """A Mistral model with both kinds of tokenizer file, as its makers publish them."""
    folder = tiny.save(tmp_path / "mistral", "mistral")
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240911.json", f"{folder}/tekken.json"
    )
    return folder


def test_a_mistral_model_keeps_its_chat_template(tekken, tmp_path):
    _, tokenizer = FastModel.from_pretrained(tekken, 128, load_in_4bit=False)
    for loaded in (tokenizer, RewardModel(tekken, None, DEVICE, {}).tokenizer):
        assert (loaded.chat_template, loaded.get_vocab()) == (tiny.CHAT_TEMPLATE, tiny.VOCABULARY)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert "mistral_format" not in (tmp_path / "saved/tokenizer_config.json").read_text()


@pytest.mark.skipif(
    RELEASE < (0, 28), reason="the transformers of its day does not prefer mistral_common"
)
def test_patched_trl_gets_that_template_too(tekken, tmp_path):
    fastgrpo.patch()
    trainer = runs.make(tekken, tmp_path / "output", trainer={"processing_class": None})
    assert trainer.processing_class.chat_template == tiny.CHAT_TEMPLATE
    assert (
        type(transformers.AutoTokenizer.from_pretrained(tekken)).__name__ == "MistralCommonBackend"
    )


def test_flashinfers_sampler_is_off_unless_the_user_turns_it_on(monkeypatch):
    name = "VLLM_USE_FLASHINFER_SAMPLER"
    monkeypatch.delenv(name, raising=False)
    options.prepare_environment()
    assert envs.environment_variables[name]() is False
    monkeypatch.setenv(name, "1")
    options.prepare_environment()
    assert envs.environment_variables[name]() is True


def test_pinned_memory_is_allowed_under_wsl_where_vllm_has_that_switch(monkeypatch):
    name = "VLLM_WSL2_ENABLE_PIN_MEMORY"
    monkeypatch.delenv(name, raising=False)
    options.prepare_environment()
    if RELEASE < (0, 28):
        assert name not in os.environ  # vLLM warns of a variable that it does not know.
        return
    assert envs.environment_variables[name]() is True

    answer = sys.modules["vllm.utils.platform_utils"].is_pin_memory_available
    answer()  # as vLLM asks when it is imported, which TRL may have done first
    monkeypatch.delenv(name)
    options.prepare_environment()
    assert answer.cache_info().currsize == 0
