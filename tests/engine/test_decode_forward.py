"""Which models decode on our own layers, which copies of their weights they keep, and how those are refreshed."""

import pytest
import torch

from benchmarks.counter import WorkCounter
from fastgrpo import FastModel, SamplingParams
from fastgrpo.bench.counter import Counter
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.layers import forward
from fastgrpo.layers.decoding import decode_forward
from fastgrpo.layers.llama import llama_parts
from fastgrpo.layers.products import Budget, products
from fastgrpo.patches.dispatch import Watcher, tensors_in
from fastgrpo.patches.wrappers import adaptable_layers
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE


def has_own_layers(model):
    return llama_parts(Policy.of(model.eval()).model) is not None


def assert_decodes_rightly(model):
    (output,) = model.eval().fast_generate(
        "one two", SamplingParams(n=2, max_tokens=9, ignore_eos=True)
    )
    for completion in output.outputs:
        expected = (
            tiny.plain_logprobs(model, output.prompt_token_ids, completion.token_ids).sum().item()
        )
        assert completion.cumulative_logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", tiny.PACKED)
def test_models_of_llamas_layout_decode_on_our_own_layers(folder_of, name):
    assert has_own_layers(tiny.load(folder_of(name))) == (
        name in ("llama", "qwen2", "qwen3", "mistral")
    )


@pytest.mark.parametrize(
    ("lora", "own"),
    [
        (
            {
                "target_modules": ["k_proj", "up_proj", "lm_head"],
                "rank_pattern": {"k_proj": 9},
                "use_rslora": True,
            },
            True,
        ),
        ({"lora_dropout": 0.5, "bias": "all"}, True),
        ({"use_dora": True}, False),
    ],
    ids=["some layers", "dropout and biases", "DoRA"],
)
def test_any_adapter_decodes_rightly(folder_of, lora, own):
    model = tiny.load(folder_of(attention_bias=True, mlp_bias=True), lora)
    with torch.no_grad():
        for bias in (
            parameter for name, parameter in model.named_parameters() if name.endswith("bias")
        ):
            bias.normal_(std=0.1)
    assert has_own_layers(model) == own
    assert_decodes_rightly(model)


def test_a_model_without_an_adapter(folder_of):
    model, _ = FastModel.from_pretrained(folder_of("qwen3"), 128, torch.float32, load_in_4bit=False)
    assert has_own_layers(model)
    assert_decodes_rightly(model)


def test_a_hook_added_later_still_runs_while_decoding(llama):
    assert_decodes_rightly(llama)
    llama.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *call: 2 * call[2])
    assert not has_own_layers(llama)
    assert_decodes_rightly(llama)


def test_asking_for_hidden_states_costs_no_fast_path(llama):
    llama(torch.tensor([[5, 6]], device=DEVICE), output_hidden_states=True)
    assert has_own_layers(llama)


@pytest.mark.parametrize(("room", "dequantised"), [(10**6, 0), (60_000, 9), (0, 14)])
def test_copies_are_made_while_there_is_room(folder_of, caplog, room, dequantised):
    """60,000 bytes hold the first layer's four attention weights, 49,152, and the second layer's keys', 8,192."""
    pytest.importorskip("bitsandbytes")
    layers = list(
        adaptable_layers(Policy.of(tiny.load(folder_of(), load_in_4bit=True)).model).values()
    )
    warn_once.cache_clear()
    with torch.no_grad():
        with Counter(DEVICE.type) as counter:
            made = products([[layer] for layer in layers], Budget(torch.float32, [600], room))
        assert counter.live_bytes <= room + 20_000 * bool(
            room
        )  # It also sees the 4-bit weights that it read.
        assert sum(product.dequantises(600) for product in made) == dequantised
        assert ("dequantised at every token" in caplog.text) == bool(dequantised)
        for product, layer in zip(made, layers, strict=True):
            x = torch.randn(600, layer.in_features, device=DEVICE)
            torch.testing.assert_close(product(x)[0], layer(x), rtol=1e-4, atol=1e-4)


class FirstTokens(Watcher):
    """Decodes the first token of three rows, and notes the memory that is read without having been written."""

    def __init__(self, model, room=2**30, rows=3):
        super().__init__()
        self.policy, self.ids, options = (
            Policy.of(model.eval()),
            torch.tensor([[5], [9], [7]], device=DEVICE),
            [],
        )
        with torch.no_grad(), self.policy.autocast(keep_casts=True):
            forward.logits(self.policy.model, self.inputs(options))
            self.forward = decode_forward(
                self.policy.model, options, Budget(self.policy.dtype, [rows], room)
            )

    def inputs(self, asked):
        def attention(query, key, value, options):
            asked.append(options)
            return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2)

        return forward.ModelInput(self.ids, torch.zeros_like(self.ids), attention)

    def observe(self, operation, args, kwargs, result):
        self.by_panels += operation is torch.ops.aten.bmm.default and args[1].shape[2] >= 16
        for storage in (
            x.untyped_storage() for x in tensors_in(args) if x.is_floating_point() and x.ndim
        ):
            if storage.data_ptr() not in self.written:
                self.read[storage.data_ptr()] = storage
        self.written |= {x.untyped_storage().data_ptr() for x in tensors_in(result)} - set(
            self.read
        )

    @torch.no_grad()
    def error(self):
        self.read, self.written, self.by_panels = {}, set(), 0
        with self.policy.autocast(keep_casts=True):
            with self:
                actual = self.forward(self.inputs([]))
            return tiny.distance(actual.float(), self.policy.model(self.ids).logits[:, 0].float())


def fully_trained(folder, dtype):
    options = {"load_in_4bit": False, "full_finetuning": True}
    return FastModel.from_pretrained(folder, 128, dtype, **options)[
        0
    ].float()  # as the trainer leaves it


@pytest.mark.parametrize(
    ("load", "tolerance"),
    [
        (lambda folder_of: tiny.load(folder_of()), 1e-5),
        (lambda folder_of: tiny.load(folder_of("qwen2"), {"bias": "all"}), 1e-5),
        (lambda folder_of: tiny.load(folder_of(), load_in_4bit=True), 1e-4),
        (lambda folder_of: tiny.load(folder_of(), dtype=torch.float16), 1e-2),
        (lambda folder_of: tiny.load(folder_of("gemma")), 1e-5),
        (lambda folder_of: tiny.load(folder_of("phi3"), dtype=torch.float16), 1e-2),
        (lambda folder_of: fully_trained(folder_of("qwen2"), torch.float32), 1e-5),
        (lambda folder_of: fully_trained(folder_of("qwen2"), torch.float16), 1e-2),
    ],
    ids=["LoRA", "biases", "4-bit", "half", "general", "general in half", "full", "full in half"],
)
def test_a_refresh_brings_the_new_weights_to_the_same_addresses(folder_of, load, tolerance):
    model = load(folder_of)
    step = FirstTokens(model)
    assert step.error() < tolerance
    before = step.read
    own = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    assert (
        0.9
        < step.forward.nbytes / sum(x.nbytes() for at, x in before.items() if at not in own)
        <= 1
    )

    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    assert step.error() > 0.05
    assert step.forward.refresh()
    assert step.error() < tolerance
    assert step.read.keys() == before.keys()


def test_a_refresh_does_not_copy_frozen_weights_again(folder_of):
    model, moved = tiny.load(folder_of(), dtype=torch.float16), {}
    for step in (FirstTokens(model), FirstTokens(model, room=0)):
        with WorkCounter(DEVICE.type) as counter:
            assert step.forward.refresh()
        moved[step.forward.nbytes] = counter.moved_bytes
    with_copies, without = moved.values()
    assert with_copies == without > 0


@pytest.mark.skipif(
    DEVICE.type != "cpu" or not torch.backends.mkl.is_available(), reason="panels are for MKL"
)
@pytest.mark.parametrize(
    ("rows", "room", "products"), [(3, 2**30, 9), (64, 2**30, 9), (3, 50_000, 2), (3, 0, 0)]
)
def test_a_cpu_multiplies_by_panels_while_there_is_room(folder_of, rows, room, products):
    """The first layer's attention weights take 49,152 bytes."""
    model = tiny.load(
        folder_of("qwen2", vocab_size=64),
        {"target_modules": ["k_proj", "up_proj"], "lora_alpha": 12},
    )
    with torch.no_grad():
        for bias in (
            parameter for name, parameter in model.named_parameters() if name.endswith("bias")
        ):
            bias.normal_(std=0.1)
    step = FirstTokens(model, room, rows)
    assert step.error() < 1e-5
    assert step.by_panels == products
    tiny.warm_up(model, seed=3)
    assert step.forward.refresh()
    assert step.error() < 1e-5


def another_adapter(model, _):
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")


CHANGES = {
    "another adapter": another_adapter,
    "disabled": lambda model, _: model.disable_adapter_layers(),
    "merged": lambda model, _: model.merge_adapter(),
    "rescaled": lambda _, layer: layer.scale_layer(2),
    "hooked": lambda _, layer: layer.register_forward_hook(lambda *call: 2 * call[2]),
    "moved": lambda model, _: model.double().float(),
    "replaced": lambda _, layer: setattr(
        layer.base_layer.weight, "data", 2 * layer.base_layer.weight
    ),
    "overwritten": lambda _, layer: layer.base_layer.weight.mul_(2),
    "resized": lambda model, _: model.resize_token_embeddings(64, mean_resizing=False),
}


@pytest.mark.parametrize("name", ["llama", "gemma"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_refresh_refuses_a_model_that_has_changed_in_another_way(folder_of, name, change):
    model = tiny.load(folder_of(name))
    step = FirstTokens(model)
    with torch.no_grad():
        CHANGES[change](model, model.get_base_model().model.layers[1].self_attn.v_proj)
    assert not step.forward.refresh()
    assert FirstTokens(model).error() < 1e-5


@pytest.mark.parametrize(("name", "room"), [("llama", 0), ("phi3", 2**30)])
def test_a_refresh_refuses_to_outlive_the_casts_that_autocast_keeps(folder_of, name, room):
    assert not FirstTokens(fully_trained(folder_of(name), torch.float16), room).forward.refresh()
