"""Which layers get an adapter."""

import pytest
from peft.tuners.lora import LoraLayer
from torch import nn

from tests import tiny
from tests.families import models

LLAMAS_NAMES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def adapted(folder, **lora):
    model = tiny.load(folder, lora).get_base_model()
    return {name for name, module in model.named_modules() if isinstance(module, LoraLayer)}


@pytest.mark.parametrize("name", models.FAMILIES)
def test_the_default_is_every_linear_layer_of_the_language_model(family, caplog, name):
    plain = models.plain(name, family(name))
    inside = "model.language_model." if name in models.WITH_TOWERS else "model."
    linear = {
        key
        for key, module in plain.named_modules()
        if isinstance(module, nn.Linear) and key.startswith(inside)
    }
    assert adapted(family(name)) == {key for key in linear if "router" not in key}
    assert "without an adapter" not in caplog.text


@pytest.mark.parametrize(
    ("name", "missed"), [("qwen3_5", "linear_attn.in_proj_qkv"), ("lfm2", "feed_forward.w1")]
)
def test_named_targets_that_miss_a_kind_of_layer_are_reported(family, caplog, name, missed):
    assert {
        key.rpartition(".")[2] for key in adapted(family(name), target_modules=LLAMAS_NAMES)
    } <= {*LLAMAS_NAMES}
    assert missed in caplog.text


def test_bare_names_stay_out_of_the_tower(family):
    assert all(
        "language_model" in key for key in adapted(family("gemma3"), target_modules=LLAMAS_NAMES)
    )


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_the_four_switches_split_the_layers(family, name):
    def chosen(**switches):
        return adapted(family(name), **{"finetune_vision_layers": True} | switches)

    everything, language = chosen(), chosen(finetune_vision_layers=False)
    assert chosen(finetune_language_layers=False) == everything - language != set()
    attention, mlp = chosen(finetune_mlp_modules=False), chosen(finetune_attention_modules=False)
    assert attention == {key for key in everything if "attn" in key}
    assert {key for key in everything if ".mlp." in key} <= mlp <= everything - attention
    with pytest.raises(ValueError, match="No layer is left for the adapter"):
        chosen(finetune_vision_layers=False, finetune_language_layers=False)
