"""Gemma multiplies in fp16 beside a residual stream in fp32. Its norms are scaled up here, as a real Gemma's are."""

import pytest
import torch

from fastgrpo import FastModel, SamplingParams
from fastgrpo.kernels.selfcheck import recorded
from fastgrpo.patches.dispatch import Watcher, tensors_in
from fastgrpo.patches.loading import dtype_keyword
from fastgrpo.policy import fast_paths
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.gpu.reference import grpo_gradient, plain_twin, tolerance
from tests.gpu.test_trainers import SHORT, varied
from tests.training.runs import SETTINGS, Spy, make_trainer, moved

IDS = torch.tensor([[1, 5, 9, 12, 7, 30, 8, 21]])


def scaled(folder, name, parts, factor):
    model = tiny.plain(tiny.save(folder, name))
    with torch.no_grad():
        for path, weight in model.named_parameters():
            if path.removesuffix(".weight").endswith(parts):
                weight.copy_((weight + 1) * factor if "norm" in path else weight * factor)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=["gemma2", "gemma3"])
def overflowing(request, tmp_path):
    folder = scaled(
        tmp_path / "base",
        request.param,
        ("post_attention_layernorm", "post_feedforward_layernorm"),
        4e4,
    )
    assert not tiny.plain(folder).half()(IDS).logits.isfinite().all()
    return folder


class ProductTypes(Watcher):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def observe(self, operation, args, *_):
        if operation.overloadpacket.__name__ in ("mm", "addmm") and any(
            128 in x.shape for x in tensors_in(args)
        ):
            self.dtypes.add(args[-1].dtype)


@pytest.mark.parametrize("quantised", [False, True])
def test_it_samples_what_fp32_would(overflowing, tmp_path, quantised):
    with recorded() as verdicts:
        model = tiny.load(overflowing, dtype=torch.float16, load_in_4bit=quantised).eval()
    assert [(each.name.partition(" on ")[0], each.status) for each in verdicts] == [
        ("float16 products", "passed")
    ]
    assert fast_paths.builtin_engine(Policy.of(model)).fused_dtype == torch.float16

    twin = plain_twin(model, tmp_path / "adapter")
    with ProductTypes() as products:
        (output,) = model.fast_generate(
            "one two", SamplingParams(n=4, max_tokens=8, ignore_eos=True)
        )
    assert products.dtypes == {torch.float16}
    ours = torch.tensor([completion.cumulative_logprob for completion in output.outputs])
    plain = [
        tiny.plain_logprobs(twin, output.prompt_token_ids, each.token_ids).sum()
        for each in output.outputs
    ]
    assert tiny.distance(ours, torch.stack(plain)) < tolerance(torch.float16)
    assert tiny.distance(model(IDS.to(model.device)).logits.cpu(), twin(IDS).logits) < tolerance(
        torch.float16
    )


def test_it_follows_the_gradient_of_grpo(overflowing, tmp_path):
    model, reward = tiny.load(overflowing, dtype=torch.float16), Spy(varied)
    twin = plain_twin(model, tmp_path / "adapter")
    trainer = make_trainer(model, tmp_path / "run", reward, max_steps=1, **SHORT)
    trainer.accelerator.scaler = torch.amp.GradScaler(model.device.type, init_scale=256)
    gradient = -moved(trainer).cpu() / SETTINGS["learning_rate"]
    (call,) = reward.calls
    expected = grpo_gradient(
        twin, call["prompts"], call["completion_ids"], varied(**call), group_size=4
    )
    assert tiny.distance(gradient, expected) < tolerance(torch.float16)


def test_the_first_gemma_has_its_stream_in_fp32_too(folder_of):
    model = tiny.load(folder_of("gemma"), dtype=torch.float16)
    states = model(IDS.to(model.device), output_hidden_states=True).hidden_states
    assert states[1].dtype == torch.float32


def test_if_a_product_overflows_the_model_is_loaded_in_fp32(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("FASTGRPO_STRICT")
    folder = scaled(tmp_path, "gemma2", ("gate_proj", "up_proj"), 300)
    model, _ = FastModel.from_pretrained(folder, 128, torch.float16, False)
    assert "float16 products on Gemma2ForCausalLM failed its self-check" in caplog.text
    assert Policy.of(model).dtype == torch.float32
    expected = tiny.plain(folder, attn_implementation="eager")(IDS).logits
    torch.testing.assert_close(
        model(IDS.to(model.device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("save", ["save_pretrained", "save_pretrained_merged"])
def test_what_is_saved_does_not_overflow_in_transformers(overflowing, tmp_path, save):
    getattr(tiny.load(overflowing, dtype=torch.float16).merge_and_unload(), save)(
        tmp_path / "saved"
    )
    assert tiny.plain(tmp_path / "saved", **dtype_keyword("auto"))(IDS).logits.isfinite().all()
