"""A fast path that is left out because someone else patched a layer is never left out in silence."""

import sys
import types

import pytest

from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.layers.foreign import foreign_patches
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.policy.test_scoring import assert_matches_plain


def own_forward(module):
    """As transformers does it with the Hub's kernels."""
    module.forward = types.MethodType(lambda self, x: type(self).forward(self, x), module)


def own_class(module):
    """As Liger does it."""
    module.__class__ = type("TheirSwiGLUMLP", (type(module),), {"__module__": __name__})


@pytest.mark.parametrize(
    ("path", "patch", "words"),
    [
        ("input_layernorm", own_forward, "a forward method from tests"),
        ("mlp.act_fn", own_forward, "a forward method from tests"),
        ("mlp", own_class, "a class from tests"),
        (
            "self_attn.q_proj.base_layer",
            lambda module: module.register_forward_hook(lambda *_: None),
            "a hook",
        ),
    ],
)
def test_one_notice_names_the_layers_and_the_patch(llama, caplog, path, patch, words):
    warn_once.cache_clear()
    for layer in llama.get_base_model().model.layers:
        patch(layer.get_submodule(path))
    assert_matches_plain(llama)
    llama.fast_generate("a")
    (notice,) = (
        record.getMessage() for record in caplog.records if "left out" in record.getMessage()
    )
    assert f"2 layers, such as model.layers.0.{path}, have {words}" in notice


def test_a_rotary_embedding_that_only_runs_on_their_terms(llama, monkeypatch):
    def rotation(*_):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    model = Policy.of(llama).model
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", rotation)
    (notice,) = foreign_patches(model)
    assert "a rotary embedding from tests" in notice


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_a_model_that_nobody_patched_gets_no_notice(folder_of, name):
    assert foreign_patches(Policy.of(tiny.load(folder_of(name))).model) == []
