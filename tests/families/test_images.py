"""Training on images, against plain transformers with the model's own processor."""

import importlib
import json
import pickle
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import _LazyModule

from fastgrpo import FastModel, FastVisionModel, SamplingParams, evaluate, warm_start
from fastgrpo.kernels import selfcheck
from fastgrpo.layers import vision
from fastgrpo.layers.image_tokens import Images, ImageToken
from fastgrpo.policy import fast_paths
from tests import tiny
from tests.families import models, pictures, steps
from tests.families.pictures import QUESTION, WITHOUT_PLACEHOLDERS, noise
from tests.training.runs import RESUMABLE, logs, make_trainer, moved

# The same text and the same number of tokens, so that only the pixels tell the two prompts apart.
ALIKE = [{"prompt": QUESTION, "images": [noise(seed)]} for seed in (0, 1)]
UNLIKE = [{"prompt": QUESTION, "images": images} for images in ([noise(2, (24, 48)), noise(3)], [])]
# In older transformers, Gemma 4's processor needs torchvision, which does not import beside the tests' CPU torch.
NAMES = [
    pytest.param(name, marks=[pytest.mark.newest] if name == "gemma4" else [])
    for name in models.PROCESSORS
]


def assert_step_is_plain(name, folder, scratch, rows, lora=None, **options):
    model, processor = pictures.load(folder, lora, **options)
    model.save_lora(scratch / "before")
    calls = pictures.tower_calls(model)
    gradient, call, trainer = steps.step(model, scratch / "run", rows, **WITHOUT_PLACEHOLDERS)
    twin, inputs = (
        models.plain(name, folder, scratch / "before"),
        [pictures.processed(processor, x) for x in call["images"]],
    )
    expected = steps.plain_gradient(twin, inputs, call["completion_ids"], pictures.plain_logprobs)
    assert tiny.distance(gradient, expected) < 1e-4
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4
    return model, gradient, calls


@pytest.mark.parametrize(
    ("rows", "checkpointing"), [(ALIKE, False), (UNLIKE, True)], ids=["alike", "unlike"]
)
@pytest.mark.parametrize("name", NAMES)
def test_a_step_has_the_plain_gradient_and_runs_a_frozen_tower_once_a_prompt(
    family, tmp_path, name, rows, checkpointing
):
    *_, calls = assert_step_is_plain(
        name, family(name), tmp_path, rows, use_gradient_checkpointing=checkpointing
    )
    assert len(calls) == sum(bool(row["images"]) for row in rows)


@pytest.mark.parametrize("name", NAMES)
def test_a_trained_tower_gets_the_plain_gradient_from_one_pass_for_each_group(
    family, tmp_path, name
):
    lora = {"finetune_vision_layers": True, "finetune_language_layers": False}
    model, gradient, calls = assert_step_is_plain(name, family(name), tmp_path, ALIKE, lora)
    assert gradient.norm() > 0
    assert not any(
        "language_model" in key for key, weight in model.named_parameters() if weight.requires_grad
    )
    assert sum(calls) == 2


def test_a_processor_that_cannot_be_imported_without_torchvision_says_so(family, monkeypatch):
    folder = family("gemma3")
    # transformers imports a processor's module when the class is first asked for, and then replaces the error.
    lazy = _LazyModule("tests.families", __file__, {"needs_torchvision": ["Processor"]})
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(lazy, "_get_module", lambda _: importlib.import_module("torchvision"))
    monkeypatch.setattr(
        transformers.AutoProcessor, "from_pretrained", lambda *_, **__: lazy.Processor
    )
    with pytest.raises(ImportError, match="Run `pip install torchvision`"):
        pictures.load(folder)


def test_padded_rows_hold_images_too(family, tmp_path, monkeypatch):
    monkeypatch.setattr(fast_paths, "packs", lambda _: False)
    assert_step_is_plain("qwen3_vl", family("qwen3_vl"), tmp_path, UNLIKE)


def test_the_reference_and_later_epochs_reuse_a_frozen_towers_output(family, tmp_path):
    model, _ = pictures.load(family("gemma3"))
    calls = pictures.tower_calls(model)
    make_trainer(
        model, tmp_path, steps.scattered, ALIKE, beta=0.1, num_iterations=2, max_steps=4
    ).train()
    assert len(calls) == 2


def test_without_room_for_the_towers_output_the_result_is_the_same(family, tmp_path, monkeypatch):
    monkeypatch.setattr(vision, "CACHE_BYTES", 0)
    *_, calls = assert_step_is_plain("qwen3_5", family("qwen3_5"), tmp_path, ALIKE)
    assert len(calls) > 2


def test_a_run_resumes_between_two_steps_on_the_same_images(family, tmp_path):
    def train(folder, **arguments):
        model, _ = pictures.load(family("qwen3_vl"))
        settings = RESUMABLE | {"max_steps": 2, "num_iterations": 2}
        return moved(
            make_trainer(model, tmp_path / folder, steps.scattered, ALIKE, **settings), **arguments
        )

    whole = train("whole")
    torch.testing.assert_close(
        train("resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1")), whole
    )


def test_a_run_opens_with_its_processor_and_its_report_shows_the_pictures(family, tmp_path):
    model, processor = pictures.load(family("qwen3_5"))
    processor.image_processor.size = {"shortest_edge": 64, "longest_edge": 256}
    steps.step(model, tmp_path, ALIKE, trainer={"processing_class": processor})
    opened, again = FastVisionModel.from_pretrained(tmp_path)
    assert again.image_processor.size["longest_edge"] == 256
    assert torch.equal(tiny.trainable(opened), tiny.trainable(model))
    (uri,) = json.loads((tmp_path / "samples.jsonl").read_text())["images"]
    assert f'<img src="{uri}"' in (tmp_path / "report.html").read_text()


def test_an_export_has_the_processor_even_after_training_on_text(family, tmp_path):
    tiny.load(family("qwen3_5")).save_pretrained_merged(tmp_path)
    assert type(FastVisionModel.from_pretrained(tmp_path)[1]).__name__ == "Qwen3VLProcessor"
    assert any(key.startswith("model.visual") for key in load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_fast_generate_takes_images_as_vllm_does(family, name):
    model, processor = pictures.load(family(name))
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompts = [{"prompt": text, "multi_modal_data": {"image": noise(seed)}} for seed in (0, 1, 0)]
    suppressed = WITHOUT_PLACEHOLDERS["generation_kwargs"]
    outputs = model.fast_generate(
        prompts, SamplingParams(temperature=0, max_tokens=12, **suppressed)
    )
    for output, seed in zip(outputs, (0, 1, 0), strict=True):
        inputs = pictures.processed(processor, [noise(seed)]).to(model.device)
        expected = model.generate(**inputs, temperature=0, max_new_tokens=12, **suppressed)[
            0
        ].tolist()
        assert [*map(int, output.prompt_token_ids), *output.outputs[0].token_ids] == expected


def test_a_warm_start_and_an_evaluation_see_the_images(family):
    model, _ = FastModel.from_pretrained(
        family("gemma3"), load_in_4bit=False
    )  # It finds the processor by itself.
    model, rows = (
        FastModel.get_peft_model(model),
        [row | {"answer": word} for row, word in zip(ALIKE, "ab", strict=True)],
    )
    warm_start(model, rows, max_steps=40, batch_size=2, learning_rate=1e-2)

    def is_right(completions, answer, **_):
        return [
            float(chat[0]["content"] == word)
            for chat, word in zip(completions, answer, strict=True)
        ]

    result = evaluate(model, is_right, rows, temperature=0.1, max_completion_length=4)
    assert (result.base["reward"].value, result.adapter["reward"].value) == (0.0, 1.0)


class Guessing:
    def reset(self, **_):
        return " You have two tries."

    def step(self, text):
        self.is_over, was_over = True, hasattr(self, "is_over")
        return "Try again.", float(sum(map(ord, text)) % 5), was_over


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_game_about_an_image_has_several_turns(family, tmp_path, name):
    model, processor = pictures.load(family(name))
    settings = {
        "max_turn_length": 5,
        "max_completion_length": 80,
        "trainer": {"environment": Guessing},
    }
    _, call, trainer = steps.step(model, tmp_path, ALIKE, **settings)
    assert [len(chat) for chat in call["completions"]] == [3] * 8
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4
    expected = pictures.processed(processor, [noise(0)], "What is this? You have two tries.")[
        "input_ids"
    ][0].tolist()
    assert list(map(int, trainer._monitor.batch.samples[0].prompt_ids)) == expected


def test_a_model_that_reads_images_in_another_way_is_refused(family, tmp_path, monkeypatch):
    monkeypatch.setattr(vision.vision, "two_way_layers", lambda *_: frozenset())
    monkeypatch.setattr(selfcheck, "_results", type(selfcheck._results)())
    with pytest.raises(ValueError, match="reads images in a way that fastgrpo does not know"):
        steps.step(pictures.load(family("gemma3"))[0], tmp_path, ALIKE)


def test_a_placeholder_equals_only_its_own_kind():
    one, same, other = (ImageToken(7, Images(digest, (), ""), 0) for digest in "aab")
    assert one == same == pickle.loads(pickle.dumps(one))
    assert len({one, same, other, 7}) == 3
    assert sorted([(8,), (other,), (one,), (7,)]) == [(7,), (one,), (other,), (8,)]
    assert (torch.tensor([one]).item(), json.dumps([one])) == (7, "[7]")
