"""transformers 5.27 turns the Hub's kernels on as it loads a model. A CPU has none to fetch, but records the choice."""

import pytest
import transformers

import fastgrpo
from fastgrpo import FastModel
from tests import tiny
from tests.training.runs import make_trainer
from tests.with_trl import runs

pytestmark = pytest.mark.newest


@pytest.fixture
def judge(tmp_path):
    transformers.LlamaForSequenceClassification(tiny.config(num_labels=1)).save_pretrained(
        tmp_path / "judge"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "judge")
    return str(tmp_path / "judge")


@pytest.fixture
def choices(monkeypatch):
    """For each model that is loaded, whether it was to get the kernels. None is fetched, so a GPU needs no network."""
    made = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__, **___: made.append(use)
    )
    return made


def test_a_fast_model_has_none_unless_they_are_asked_for(folder_of, llama, tmp_path, choices):
    llama.save_pretrained(tmp_path)
    FastModel.from_pretrained(folder_of(), 128)
    FastModel.from_pretrained(tmp_path, 128)
    FastModel.from_pretrained(folder_of(), 128, use_kernels=True)
    assert choices == [False, False, True]


def test_our_trainer_loads_its_model_and_reward_model_without_them(
    folder_of, judge, tmp_path, choices
):
    make_trainer(folder_of(), tmp_path, judge)
    assert choices == [False, False]


@pytest.mark.parametrize("asked", [{}, {"use_kernels": True}], ids=["by default", "asked for"])
def test_patched_trl_loads_its_model_reward_model_and_reference_without_them(
    folder_of, judge, tmp_path, choices, asked
):
    fastgrpo.patch()
    runs.make(
        folder_of(),
        tmp_path,
        trainer={"reward_funcs": judge},
        beta=0.1,
        model_init_kwargs=dict(asked),
    )
    assert choices == [bool(asked)] * 3

    transformers.AutoModelForCausalLM.from_pretrained(folder_of())
    assert choices[3:] == [True], "The user's own loading keeps transformers' default."
