"""Memory that runs out, and gradients that are not finite."""

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.layers.cpu_copies import Panels
from fastgrpo.layers.products import Product
from fastgrpo.patches.architecture import decoder_layers
from fastgrpo.policy import fast_paths, scoring
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.training.runs import logs, make_trainer, moved, vowels


def checked(model):
    """With its self-checks done, so that they meet no injected fault. A hooked layer decodes by a path of its own."""
    with decoder_layers(model.get_base_model())[0].register_forward_hook(lambda *_: None):
        model.fast_generate("a")
    assert scoring.footprint(Policy.of(model))
    fast_paths.packs(Policy.of(model))
    return model


def run_out(model, where, is_too_much):
    """The error comes from the first layer, so in backward the second has its gradient already."""
    failures = []

    def fail(size):
        if is_too_much(size):
            failures.append(size)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hook(layer, args, output):
        states = output[0] if isinstance(output, tuple) else output
        if where == "backward" and states.requires_grad:
            states.register_hook(lambda gradient: fail(gradient.shape[:2].numel()))
        elif (where == "forward" and states.requires_grad and layer.training) or (
            where == "reference" and states.shape[1] > 1
        ):
            fail(
                states.shape[:2].numel() if where == "forward" or not torch.is_grad_enabled() else 0
            )
        elif where == "sampling" and states.shape[1] == 1:
            fail(len(states))

    decoder_layers(checked(model).get_base_model())[0].register_forward_hook(hook)
    return failures


@pytest.mark.parametrize("where", ["forward", "backward", "reference"])
@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_an_update_that_runs_out_of_memory_has_the_same_gradient(
    folder_of, tmp_path, caplog, name, where
):
    settings = {"beta": 0.3, "max_steps": 3, "learning_rate": 0.01}
    roomy = make_trainer(tiny.load(folder_of(name)), tmp_path, vowels, **settings)
    model = tiny.load(folder_of(name))
    failures = run_out(model, where, lambda tokens: tokens > 36)  # less than a group
    tight = make_trainer(model, tmp_path, vowels, **settings)
    assert tiny.distance(moved(tight), moved(roomy)) < 1e-4
    assert len(failures) == caplog.text.count("ran out of memory")
    assert 0 < caplog.text.count("a micro-batch of") < 5
    for ours, expected in zip(logs(tight), logs(roomy), strict=True):
        assert [ours[key] for key in ("loss", "entropy")] == pytest.approx(
            [expected["loss"], expected["entropy"]], abs=1e-4
        )


def test_a_sequence_that_fits_only_when_recomputed(llama, folder_of, tmp_path):
    layer = checked(llama).get_base_model().model.layers[0]

    def needs_checkpointing(*_):
        if torch.is_grad_enabled() and not (
            llama.get_base_model().model.gradient_checkpointing or recomputing()
        ):
            raise RuntimeError(
                "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
            )

    def recomputing():
        return torch._C._current_graph_task_id() != -1

    layer.mlp.register_forward_pre_hook(needs_checkpointing)
    expected = moved(make_trainer(tiny.load(folder_of()), tmp_path, vowels))
    assert tiny.distance(moved(make_trainer(llama, tmp_path, vowels)), expected) < 1e-4


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_sampling_that_runs_out_of_memory_gives_the_same_completions(folder_of, name):
    def sample(model):
        torch.manual_seed(5)
        outputs = model.fast_generate(
            ["one", "and two", "three"], SamplingParams(n=4, max_tokens=9)
        )
        return [completion.token_ids for output in outputs for completion in output.outputs]

    model = tiny.load(folder_of(name))
    failures = run_out(model, "sampling", lambda rows: rows > 2)
    assert sample(model) == sample(model) == sample(tiny.load(folder_of(name)))
    assert len(failures) == 3  # at 12, 6 and 3 rows, and never again


def test_sampling_gives_up_its_copies_of_weights_before_it_gives_up(llama, monkeypatch):
    def sample():
        return (
            llama.fast_generate("one", SamplingParams(max_tokens=9, seed=0))[0].outputs[0].token_ids
        )

    def no_room(*_):
        failures.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    expected, failures = sample(), []
    monkeypatch.setattr(Panels, "__init__", no_room)
    monkeypatch.setattr(Product, "_dense_copy", no_room)
    assert (sample(), failures) == (expected, [1])


@pytest.mark.parametrize("where", ["sampling", "backward"])
def test_one_sequence_that_cannot_fit_is_named_and_the_run_is_saved(llama, tmp_path, where):
    trainer = make_trainer(llama, tmp_path, vowels, max_steps=3)
    run_out(llama, where, lambda _: trainer.state.global_step == 2)
    with pytest.raises(MemoryError, match=r"One sequence alone.*Lower max_completion_length"):
        trainer.train()
    assert (tmp_path / "checkpoint-2").is_dir()
    assert trainer._scorer.policy.memory.max_rows is None


def test_another_error_is_not_taken_for_a_lack_of_memory(llama, tmp_path):
    checked(llama).get_input_embeddings().register_forward_hook(
        lambda *_: torch.zeros(2) @ torch.zeros(3)
    )
    with pytest.raises(RuntimeError, match="size"):
        make_trainer(llama, tmp_path, vowels).train()


def spoil(trainer, steps):
    parameter = next(p for p in checked(trainer.model).parameters() if p.requires_grad)
    parameter.register_hook(
        lambda gradient: gradient * torch.inf if trainer.state.global_step in steps else gradient
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_gradient_that_is_not_finite_is_skipped_and_counted(folder_of, tmp_path, dtype):
    def trainer_with(bad_steps, **settings):
        trainer = make_trainer(
            tiny.load(folder_of(), dtype=dtype), tmp_path, vowels, max_grad_norm=1.0, **settings
        )
        if trainer.accelerator.scaler:
            trainer.accelerator.scaler = torch.amp.GradScaler(
                trainer.args.device.type, init_scale=1024.0
            )
        spoil(trainer, bad_steps)
        return trainer

    trainer = trainer_with({1, 2}, max_steps=3)
    assert torch.equal(moved(trainer), moved(trainer_with((), max_steps=1)))
    assert [entry.get("skipped_steps") for entry in logs(trainer)] == [None, 1, 2]

    trainer = trainer_with(range(1, 99), max_steps=99)
    with pytest.raises(
        FloatingPointError, match=r"20 steps in a row.*ower learning_rate"
    ) as raised:
        trainer.train()
    assert ("dtype=torch.float32" in str(raised.value)) == (dtype == "float16")
    assert trainer.state.global_step == 20
    assert tiny.trainable(trainer.model).isfinite().all()
