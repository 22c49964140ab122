"""What can be known about a T4 and a V100 without one."""

import dataclasses

import pytest
import torch
import vllm

from fastgrpo import FastModel
from fastgrpo.patches.vllm import kernels, options
from fastgrpo.policy import serving
from tests.with_vllm import RELEASE

T4 = options.Settings(
    torch.device("cuda"), (7, 5), torch.float16, True, 1024, 20, 8192, 2**28, 0.8, False, True
)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [70, 75])
def test_the_kernels_compile(capability, tmp_path, monkeypatch):
    """With the Triton that this release pins. docs/engines.md records the results."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if capability == 70 and RELEASE >= (0, 20):
        assert kernels.obstacle(capability) == "it has no code for sm_70"
        return
    assert kernels.obstacle(capability) is None
    compiled = {path.stem: path.read_text() for path in tmp_path.rglob("*.ptx")}
    assert all(f".target sm_{capability}" in code for code in compiled.values())
    assert all(any(word in name for name in compiled) for word in ("shrink", "expand"))
    assert any("attention" in name for name in compiled) == (RELEASE >= (0, 12))


@pytest.mark.slow
def test_a_compiler_that_aborts_keeps_vllm_from_being_chosen(wide, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, triton\n"
        "def abort(*_, **__): os.write(2, b'LLVM ERROR: no such layout'); os.abort()\n"
        "triton.compiler.compile = abort\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(kernels, "obstacle", kernels.obstacle.__wrapped__)
    monkeypatch.setattr(serving, "_capability", lambda _: (7, 5))
    model, _ = FastModel.from_pretrained(
        wide(), 128, "float16", load_in_4bit=True, fast_inference=True
    )
    assert (
        "its LoRA shrink kernel does not compile for sm_75 (LLVM ERROR: no such layout)"
        in caplog.text
    )
    assert model.fast_generate("a")[0].outputs[0].token_ids


def test_the_options_for_a_t4():
    arguments, variables = options.arguments(T4), options.environment(T4)
    vllm.EngineArgs(**arguments)
    assert (arguments["dtype"], arguments["max_lora_rank"]) == ("float16", 32)
    if RELEASE < (0, 11):
        assert variables == {"VLLM_USE_V1": "0", "VLLM_ATTENTION_BACKEND": "XFORMERS"}
        assert arguments["enable_prefix_caching"] is arguments["enable_chunked_prefill"] is False
    else:
        assert (variables, arguments["attention_backend"]) == ({}, "TRITON_ATTN")
        assert arguments["enable_prefix_caching"]

    ampere = dataclasses.replace(T4, capability=(8, 6))
    assert not options.environment(ampere)
    assert "attention_backend" not in options.arguments(ampere)
    assert options.arguments(ampere)["enable_prefix_caching"] == (RELEASE >= (0, 10))
