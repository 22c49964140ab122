"""Every family trains on its fast paths with the gradient of plain transformers, and saves what fits its checkpoint."""

import warnings

import pytest
import torch
from safetensors.torch import load_file

from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.policy import fast_paths
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.families import models, steps
from tests.training.runs import logs


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", models.FAMILIES)
def test_a_step_has_the_gradient_of_plain_transformers(family, tmp_path, name, checkpointing):
    model = tiny.load(family(name), use_gradient_checkpointing=checkpointing)
    model.save_lora(tmp_path / "before")
    gradient, call, trainer = steps.step(model, tmp_path / "run", router_aux_loss_coef=0.0)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        twin = models.plain(name, family(name), tmp_path / "before")
    expected = steps.plain_gradient(
        twin, steps.prompt_ids(trainer.processing_class, call), call["completion_ids"]
    )
    assert tiny.distance(gradient, expected) < 1e-4
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4
    policy, is_fast = Policy.of(model), name not in models.PADDED
    assert fast_paths.packs(policy) == isinstance(best_engine(policy), BuiltinEngine) == is_fast


@pytest.mark.parametrize("name", models.FAMILIES)
def test_a_merged_export_has_all_of_the_checkpoints_tensors_and_the_adapters_effect(
    family, tmp_path, name
):
    model = tiny.load(family(name)).eval()
    model.save_pretrained_merged(tmp_path, dtype="float32")
    saved, original = (
        load_file(f"{folder}/model.safetensors") for folder in (tmp_path, family(name))
    )
    assert {key: x.shape for key, x in saved.items()} == {
        key: x.shape for key, x in original.items()
    }
    ids = tuple(range(40, 60))
    ours, merged, base = (
        tiny.plain_logprobs(each, ids, ids).cpu()
        for each in (model, models.plain(name, tmp_path), models.plain(name, family(name)))
    )
    torch.testing.assert_close(merged, ours, rtol=0, atol=1e-4)
    assert (merged - base).abs().max() > 1e-2


@pytest.mark.parametrize("name", [*models.WITH_TOWERS, "gemma4_text", "lfm2", "qwen4_text"])
def test_it_trains_in_4_bits_and_exports_in_4_bits(family, tmp_path, name):
    model = tiny.load(family(name), load_in_4bit=True)
    gradient, _, trainer = steps.step(model, tmp_path / "run")
    assert gradient.norm() > 0
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-3
    model.save_pretrained_merged(tmp_path / "merged", save_method="merged_4bit")
    _, found = models.auto_class(name).from_pretrained(
        tmp_path / "merged", output_loading_info=True, device_map="cpu"
    )
    assert [*found["missing_keys"], *found["unexpected_keys"]] == []
