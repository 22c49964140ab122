"""Hybrids, attention sinks, experts and offloaded embeddings on a GPU: they train, and decode inside CUDA graphs."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from fastgrpo import SamplingParams
from fastgrpo.kernels import embedding_triton, experts_triton
from fastgrpo.layers import experts, host_embedding
from fastgrpo.patches.dispatch import model_tensors
from tests import tiny
from tests.families import models, steps
from tests.training.runs import logs

pytestmark = pytest.mark.one_card
SLOW = [("qwen3_5_moe_text", 4), ("gpt_oss", 16)]  # in Triton's interpreter
SHORT = {"max_completion_length": 4, "per_device_train_batch_size": 4}


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("granite_hybrid", 16),
        *(pytest.param(*case, marks=pytest.mark.matrix_only) for case in SLOW),
    ],
    indirect=["bits"],
)
def test_a_step_samples_in_graphs_and_scores_what_it_sampled(
    tmp_path, name, bits, half, seen, monkeypatch
):
    # A simulated card would take the kernels' torch versions, and that for experts waits for the host.
    monkeypatch.setattr(experts, "expert_code", lambda *_: experts_triton)
    # With the usual scale, the one step in fp16 might be skipped.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**8))
    lora = {"finetune_experts": name == "gpt_oss"}
    model = tiny.load(
        models.save(tmp_path / "base", name), lora, dtype=None, load_in_4bit=bits == 4
    )
    gradient, _, trainer = steps.step(model, tmp_path / "run", **SHORT)
    assert seen.replays > 0
    assert gradient.norm() > 0
    assert logs(trainer)[0]["sampling/sampling_logp_difference/mean"] < 30 * torch.finfo(half).eps


def test_a_step_on_an_image(tmp_path, half, seen):
    pictures = pytest.importorskip("tests.families.pictures")  # It needs Pillow.
    model, _ = pictures.load(models.save(tmp_path / "base", "qwen3_vl"), dtype=None)
    rows = [{"prompt": pictures.QUESTION, "image": pictures.noise(0)}]
    gradient, _, trainer = steps.step(model, tmp_path / "run", rows, **SHORT)
    assert seen.replays > 0
    assert gradient.norm() > 0
    assert logs(trainer)[0]["sampling/sampling_logp_difference/mean"] < 30 * torch.finfo(half).eps


def test_offloaded_embeddings_leave_the_gpu_and_change_no_result(
    folder_of, tmp_path, seen, monkeypatch
):
    monkeypatch.setattr(host_embedding, "embedding_code", lambda *_: embedding_triton)

    def held(model):
        return sum(x.nbytes for x in model_tensors(model))

    plain, model = (
        tiny.load(folder_of(), dtype=None, offload_embedding=flag) for flag in (False, True)
    )
    table = model.get_input_embeddings().weight
    assert (table.device.type, model.device.type, held(plain) - held(model)) == (
        "cpu",
        "cuda",
        table.nbytes,
    )
    expected = steps.step(plain, tmp_path / "plain", **SHORT)[0]
    replays = seen.replays
    assert tiny.distance(steps.step(model, tmp_path / "run", **SHORT)[0], expected) < 1e-3
    assert seen.replays > replays

    model.save_pretrained_merged(tmp_path / "merged")
    assert torch.equal(
        load_file(tmp_path / "merged/model.safetensors")["model.embed_tokens.weight"], table
    )
    assert torch.equal(model.get_base_model().state_dict()["model.embed_tokens.weight"], table)
    greedy = SamplingParams(temperature=0, max_tokens=3)
    first, second = (
        each.fast_generate("one", greedy)[0].outputs[0].token_ids
        for each in (model, copy.deepcopy(model))
    )
    assert first == second


def test_embeddings_that_the_adapter_trains_stay_on_the_gpu(folder_of, caplog):
    model = tiny.load(folder_of(), {"modules_to_save": ["embed_tokens"]}, offload_embedding=True)
    assert {x.device.type for x in model.get_input_embeddings().parameters()} == {"cuda"}
    assert "no effect, since the adapter trains the embeddings" in caplog.text
