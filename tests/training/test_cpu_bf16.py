"""A CPU that multiplies faster in bf16 does so, unless the user or a resumed run says otherwise."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from fastgrpo import SamplingParams
from fastgrpo.kernels import cpu, onednn
from fastgrpo.layers.cpu_copies import Bf16Weights
from fastgrpo.layers.llama import Linear
from fastgrpo.policy import precision
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.util import user_cache
from tests import tiny
from tests.device import DEVICE
from tests.engine.test_lasting import rollout
from tests.gpu.reference import grpo_gradient, plain_twin, tolerance
from tests.gpu.test_trainers import SHORT, varied
from tests.training.runs import RESUMABLE, SETTINGS, Spy, logs, make_trainer, moved

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU has its own precision")


@pytest.fixture
def seconds(monkeypatch, tmp_path):
    """What each precision is measured to take, on a machine that has not measured yet."""
    seconds = {torch.float32: 3.0, torch.bfloat16: 1.0}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "_seconds", lambda dtype, **_: seconds[dtype])
    monkeypatch.setattr(precision, "_NARROWEST_FOR_CPU_BF16", 64)
    return seconds


def with_trl(model, folder, reward, **settings):
    if importlib.util.find_spec("trl") is None:
        pytest.skip("TRL is not installed")
    from tests.with_trl.runs import make

    return make(model, folder, trainer={"reward_funcs": reward}, **settings)


EACH_TRAINER = pytest.mark.parametrize("make", [make_trainer, with_trl])


@pytest.mark.parametrize(
    ("bf16_seconds", "asked", "width", "expected"),
    [
        (1, None, 64, torch.bfloat16),
        (2.5, None, 64, torch.float32),
        (1, "float32", 64, torch.float32),
        (1, None, 32, torch.float32),
    ],
)
def test_the_choice(folder_of, seconds, bf16_seconds, asked, width, expected):
    seconds[torch.bfloat16] = bf16_seconds
    model = tiny.load(folder_of(hidden_size=width), dtype=asked)
    assert Policy.of(model).dtype == expected
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_the_measurement_is_made_once_on_a_machine(seconds):
    assert cpu.is_bf16_faster()
    seconds.clear()
    user_cache._in_memory.clear()
    assert cpu.is_bf16_faster()


def test_the_real_measurement_needs_no_home(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    times, measure = [], cpu._seconds
    monkeypatch.setattr(
        cpu, "_seconds", lambda *args, **named: times.append(measure(*args, **named)) or times[-1]
    )
    assert cpu.is_bf16_faster() == cpu.is_bf16_faster() == (times[0] > 1.5 * times[1])
    assert len(times) == 2


@EACH_TRAINER
@pytest.mark.parametrize("quantised", [False, True])
def test_it_follows_the_gradient_of_grpo(folder_of, seconds, tmp_path, make, quantised):
    model, reward = tiny.load(folder_of(), dtype=None, load_in_4bit=quantised), Spy(varied)
    twin = plain_twin(model, tmp_path / "start")
    gradient = (
        -moved(make(model, tmp_path / "run", reward, max_steps=1, **SHORT))
        / SETTINGS["learning_rate"]
    )
    (call,) = reward.calls
    expected = grpo_gradient(
        twin, call["prompts"], call["completion_ids"], varied(**call), group_size=4
    )
    assert gradient.dtype == torch.float32
    assert 1e-3 < tiny.distance(gradient, expected) < tolerance(torch.bfloat16)


@EACH_TRAINER
@pytest.mark.parametrize("begun", ["in fp32", "before the precision was stored", "in bf16"])
def test_a_resumed_run_keeps_its_precision(folder_of, seconds, tmp_path, monkeypatch, make, begun):
    settings = RESUMABLE | SHORT | {"max_steps": 2, "beta": 0.0}
    unbroken = tiny.load(folder_of(), dtype=None if begun == "in bf16" else torch.float32)
    with monkeypatch.context() as earlier:
        if begun.startswith("before"):
            save = RunSettings.save
            earlier.setattr(
                RunSettings, "save", lambda self, folder: save(replace(self, policy=None), folder)
            )
        make(unbroken, tmp_path / "unbroken", varied, **settings).train()

    resumed = tiny.load(folder_of(), dtype=None)
    trainer = make(resumed, tmp_path / "resumed", varied, **settings)
    trainer.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert len(logs(trainer)) == 2
    assert torch.equal(tiny.trainable(resumed), tiny.trainable(unbroken))


@pytest.mark.parametrize(
    "name", ["qwen2", "gemma2"]
)  # decoded by our own layers, with biases, and by the model's
def test_the_engine_samples_from_each_steps_weights(folder_of, seconds, name):
    model = tiny.load(
        folder_of(name),
        {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]},
        dtype=None,
    )
    prompt, params = (5, 6, 7), SamplingParams(n=4, max_tokens=8, ignore_eos=True, seed=0)
    with AutoEngine(Policy.of(model.eval())) as engine:
        for seed in (3, 4):
            tiny.warm_up(model, seed)
            completions = rollout(engine, [prompt], params)
            engine.weights_changed()
            plain = torch.stack(
                [tiny.plain_logprobs(model, prompt, each.token_ids) for each in completions]
            )
            ours = torch.tensor([each.logprobs for each in completions])
            assert 1e-4 < tiny.distance(ours, plain) < 2 * torch.finfo(torch.bfloat16).eps
        copies = engine._inner._parts.runner._forward._copies
    assert any(isinstance(copy, Bf16Weights) for copy in copies) == (name == "qwen2")


@pytest.mark.parametrize("packs", [True, False])
def test_a_copy_follows_weights_that_are_trained(monkeypatch, packs):
    if packs and not onednn.can_pack():
        pytest.skip("oneDNN has no bf16 on this CPU")
    monkeypatch.setattr(onednn, "can_pack", lambda: packs)
    layers = [torch.nn.Linear(70, outputs) for outputs in (33, 5)]
    with torch.no_grad():
        copy = Bf16Weights([Linear(layer, None) for layer in layers])
        assert copy._weight.is_mkldnn == packs
        for rows in (1, 8, 67):
            layers[1].weight.normal_()
            copy.refresh()
            x = torch.randn(rows, 70)
            for (output, *_), layer in zip(copy(x), layers, strict=True):
                assert tiny.distance(output, layer(x)) < 2 * torch.finfo(torch.bfloat16).eps


def test_a_merged_model_is_what_it_is_in_fp32(folder_of, seconds, tmp_path):
    for name, dtype in (("ours", None), ("fp32", torch.float32)):
        tiny.load(folder_of(), dtype=dtype).save_pretrained_merged(tmp_path / name)
    ours, plain = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "fp32"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
