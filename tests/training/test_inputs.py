"""The models and the data that the trainer takes as TRL does, and those that would train wrongly without a word."""

import pytest
import torch

from fastgrpo import evaluate
from tests import tiny
from tests.training.runs import ROWS, Spy, make_trainer, moved, vowels

CHAT = [{"role": "user", "content": "say"}, {"role": "assistant", "content": "well"}]


def test_a_model_object_brings_its_own_tokenizer(folder_of, tmp_path):
    assert moved(make_trainer(tiny.plain(folder_of()), tmp_path, vowels)).any()
    assert evaluate(tiny.plain(folder_of()), vowels, ROWS, max_completion_length=4).prompts == len(
        ROWS
    )


def test_a_data_frame_is_read_by_position_and_its_chats_as_chats(llama, tmp_path):
    rows = [{"prompt": str(CHAT[:1]), "answer": 1.0}, {"prompt": "b", "answer": None}]
    frame, spy = pytest.importorskip("pandas").DataFrame(rows, index=[6, 3]), Spy()
    make_trainer(llama, tmp_path, spy, frame, max_steps=1, shuffle_dataset=False).train()
    assert (spy.calls[0]["prompts"][::4], spy.calls[0]["answer"][::4]) == (
        [CHAT[:1], "b"],
        [1.0, None],
    )


@pytest.mark.parametrize("keywords", [{}, {"continue_final_message": True}])
def test_the_final_message_is_continued(llama, tmp_path, keywords):
    greedy = {
        "top_k": 1,
        "max_steps": 1,
        "learning_rate": 0.0,
        "generation_kwargs": {"stop_token_ids": [tiny.END]},
    }
    continued, as_text = Spy(), Spy()
    template = {"chat_template_kwargs": keywords}
    make_trainer(llama, tmp_path, continued, [{"prompt": CHAT}] * 2, **greedy, **template).train()
    make_trainer(
        llama, tmp_path, as_text, [{"prompt": "<s>u:say<end>a:well"}] * 2, **greedy
    ).train()
    assert continued.calls[0]["completion_ids"] == as_text.calls[0]["completion_ids"]


def test_held_out_prompts_that_are_trained_on_are_counted(llama, tmp_path, caplog):
    data = pytest.importorskip("datasets").Dataset.from_list(ROWS)
    parts = data.train_test_split(3, seed=0)
    make_trainer(llama, tmp_path, rows=parts["train"], trainer={"eval_dataset": parts["test"]})
    assert "held-out" not in caplog.text
    make_trainer(
        llama, tmp_path, rows=data.select(range(5)), trainer={"eval_dataset": {"a": ROWS[3:]}}
    )
    assert "2 of the 9 held-out prompts are also trained on" in caplog.text


def test_another_kind_of_quantisation_is_refused(llama, tmp_path):
    llama.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
    }
    with pytest.raises(ValueError, match="quantised by compressed-tensors"):
        make_trainer(llama, tmp_path)


@pytest.mark.parametrize(
    "cut", [lambda x: (16 * x).round() / 16, torch.Tensor.detach], ids=["rounded", "detached"]
)
def test_a_layer_that_cuts_the_gradient_is_named(llama, tmp_path, cut):
    layer = llama.get_base_model().model.layers[0].mlp.down_proj.base_layer
    layer.register_forward_pre_hook(lambda _, inputs: cut(inputs[0]))
    with pytest.raises(
        ValueError, match=r"No gradient passes through model\.layers\.0\.mlp\.down_proj"
    ):
        make_trainer(llama, tmp_path)
