"""The shape of a step, and what building or running a trainer must leave as it was."""

import inspect
import weakref
from pathlib import Path

import pytest
import torch

import fastgrpo
from fastgrpo import FastModel, SamplingParams
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.precision import has_bf16
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import ROWS, Spy, fixed_rollouts, make_trainer, moved, vowels

FIXED = {"rollout_func": fixed_rollouts}
SOURCE = str(Path(fastgrpo.__file__).parent)
needs_bf16 = pytest.mark.skipif(not has_bf16(DEVICE), reason="this GPU has no bfloat16")


def calls_since_the_step_began():
    names = [frame.function for frame in inspect.stack(0) if frame.filename.startswith(SOURCE)]
    # Before Python 3.12 a comprehension has a frame of its own.
    return [name for name in names[names.index("training_step") :: -1] if not name.startswith("<")]


def test_each_stage_of_a_step_is_at_most_four_calls_deep(llama, tmp_path, monkeypatch):
    paths = {}

    def noting(stage, function):
        def call(*args, **kwargs):
            paths[stage] = calls_since_the_step_began()
            return function(*args, **kwargs)

        return call

    own = {
        "advantage_func": noting("advantages", lambda rewards, **_: rewards),
        "loss_func": noting("loss", lambda logprobs, **_: -logprobs),
    }
    settings = {"max_steps": 1, "detect_collapse": False}
    trainer = make_trainer(llama, tmp_path, noting("rewards", vowels), trainer=own, **settings)
    monkeypatch.setattr(AutoEngine, "step", noting("engine", AutoEngine.step))
    monkeypatch.setattr(
        trainer.accelerator, "backward", noting("backward", trainer.accelerator.backward)
    )
    note_model = noting("model", lambda: None)
    llama.get_input_embeddings().register_forward_hook(
        lambda *_: note_model() if trainer.is_in_train else None
    )
    trainer.train()
    assert len(paths) == 6
    # The way to the model begins with the call of the learner.
    assert paths["model"][:2] == ["training_step", "run"]
    paths["model"] = paths["model"][1:]
    assert {stage: path for stage, path in paths.items() if len(path) > 4} == {}


def test_a_failed_backward_pass_is_freed_before_the_next_attempt(llama, tmp_path, monkeypatch):
    trainer, markers = make_trainer(llama, tmp_path, vowels, trainer=FIXED, max_steps=1), []
    backward, micro_batches = trainer.accelerator.backward, trainer._scorer.micro_batches

    def failing(loss):
        if markers:
            return backward(loss)
        loss.grad_fn.next_functions[0][0].metadata["marker"] = marker = torch.zeros(1)
        markers.append(weakref.ref(marker))
        raise torch.OutOfMemoryError

    def planning(sequences):
        assert [marker() for marker in markers] == [None] * len(markers)
        return micro_batches(sequences)

    monkeypatch.setattr(trainer.accelerator, "backward", failing)
    monkeypatch.setattr(trainer._scorer, "micro_batches", planning)
    assert moved(trainer).norm() > 0
    assert markers


@needs_bf16
@pytest.mark.parametrize("whole", [False, True], ids=["adapter", "whole-model"])
def test_a_trainers_precision_does_not_become_the_models(folder_of, tmp_path, whole):
    def outputs():
        sampled = model.fast_generate("one two", SamplingParams(max_tokens=4, seed=0))[0].outputs[0]
        return sampled.cumulative_logprob, model(
            torch.tensor([[5, 6, 7]], device=DEVICE)
        ).logits.tolist()

    model = (
        FastModel.from_pretrained(folder_of(), 128, "float32", full_finetuning=True)[0]
        if whole
        else tiny.load(folder_of())
    )
    before, seen = outputs(), set()
    trainer = make_trainer(model, tmp_path, vowels, bf16=True, learning_rate=0.0, max_steps=1)
    assert outputs() == before
    with model.get_input_embeddings().register_forward_hook(
        lambda *_: seen.add(torch.is_autocast_enabled(DEVICE.type))
    ):
        trainer.train()
    assert seen == {True}
    assert outputs() == before
    assert not make_trainer(model, tmp_path).args.bf16


@needs_bf16
def test_weights_in_half_precision_stay_so_until_training_begins(folder_of, tmp_path):
    model, _ = FastModel.from_pretrained(folder_of(), 128, "bfloat16", full_finetuning=True)
    trainer = make_trainer(model, tmp_path, vowels, max_steps=1)
    trainer.dry_run()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    trainer.train()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_prompts_that_stand_in_for_skipped_ones_do_not_open_the_next_epoch_too(llama, tmp_path):
    rows = [{"prompt": "x" * (50 if index % 2 else 3), "answer": index} for index in range(24)]
    spy = Spy()
    settings = {
        "max_prompt_length": 10,
        "max_completion_length": 1,
        "per_device_train_batch_size": 48,
        "max_steps": 4,
        "detect_collapse": False,  # It may call the reward on other prompts.
    }
    make_trainer(llama, tmp_path, spy, rows, **settings).train()
    # Half of the rows are skipped, so each epoch of two steps goes through the others twice.
    orders = [tuple(call["answer"][::4]) for call in spy.calls]
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(0, 24, 2))}
    assert len(set(orders)) == 4


@pytest.mark.parametrize("ignore_data_skip", [False, True])
@pytest.mark.parametrize("stream", [False, True], ids=["list", "stream"])
def test_a_resumed_run_finds_its_place_in_the_prompts(
    folder_of, tmp_path, stream, ignore_data_skip
):
    def answers(folder, resume=None, **settings):
        spy, rows = Spy(), ROWS[:6]
        rows = (ROWS[index % 6] for index in range(99)) if stream else rows
        settings |= {
            "max_steps": 14,
            "num_iterations": 2,
            "save_strategy": "steps",
            "save_steps": 9,
        }
        make_trainer(tiny.load(folder_of()), tmp_path / folder, spy, rows, FIXED, **settings).train(
            resume
        )
        return [call["answer"][::4] for call in spy.calls]

    unbroken = answers(
        "unbroken"
    )  # An epoch has three batches, and step 9 is inside the fifth batch.
    resumed = answers(
        "resumed", tmp_path / "unbroken/checkpoint-9", ignore_data_skip=ignore_data_skip
    )
    first = (0 if stream else 3) if ignore_data_skip else 5
    assert resumed[0] == unbroken[first]
    assert ignore_data_skip or resumed == unbroken[5:]
