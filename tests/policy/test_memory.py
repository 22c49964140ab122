"""The memory plan, against the live tensors of real steps."""

import pytest
import torch

from fastgrpo.bench.counter import Counter
from fastgrpo.bench.shapes import config_of
from fastgrpo.cli import main, plan
from fastgrpo.layers.activations import Keep
from fastgrpo.patches.dispatch import model_tensors
from fastgrpo.policy import memory, scoring
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.memory.footprint import Footprint
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import make_trainer

QWEN = Footprint(config_of("Qwen2.5-1.5B"), torch.float16)
SHAPE = {
    "hidden_size": 128,
    "head_dim": 32,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "vocab_size": 1000,
}
SHAPE |= {"max_position_embeddings": 8192}


def group(prompt, completion, rows=8, token=5):
    return [
        TokenSequence((token,) * prompt, (6 + row,) * completion, (True,) * completion)
        for row in range(rows)
    ]


def chosen(gib, sequences, checkpointing=None):
    planned = memory.plan_update(QWEN, "cuda", int(gib * 2**30), checkpointing)
    batches = planned.batches(sequences, packed=True)
    return len(batches), planned.keep(
        max(memory.token_cost(batch, packed=True) for batch in batches)
    )


def test_auto_recomputes_only_when_the_batch_does_not_fit():
    long = group(500, 7500, rows=1)
    assert [chosen(gib, long)[1] for gib in (20, 8, 2, 0.7)] == list(Keep)
    assert [chosen(20, long, setting)[1] for setting in (True, "offload")] == [
        Keep.INPUT,
        Keep.INPUT_ON_HOST,
    ]
    assert not chosen(0.7, long, False)[1].recomputes


def test_a_group_is_cut_only_where_that_is_less_work():
    assert chosen(8, group(100, 900)) == (2, Keep.ALL)
    assert chosen(3, group(4000, 50))[0] == 1
    assert chosen(60, group(200, 1500) + group(200, 1500, token=7)) == (2, Keep.ALL)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the estimate's promise is for a CPU")
@pytest.mark.parametrize(
    ("name", "checkpointing", "prompt", "completion"),
    [
        ("llama", "auto", 40, 60),
        ("llama", "on", 40, 60),
        ("qwen3", "auto", 200, 20),
        ("llama", "on", 200, 20),
    ],
)
def test_the_estimate_is_within_15_percent_of_a_real_step(
    folder_of, tmp_path, name, checkpointing, prompt, completion
):
    folder = folder_of(name, **SHAPE)
    model = tiny.load(
        folder, {"use_gradient_checkpointing": checkpointing == "on" or "auto"}, max_seq_length=512
    )
    settings = {
        "num_generations": 8,
        "max_completion_length": completion,
        "generation_kwargs": {"ignore_eos": True},
    }
    rewards, rows = (lambda **_: [0.0, 1.0] * 4), [{"prompt": "a" * prompt}]
    trainer = make_trainer(
        model,
        tmp_path,
        rewards,
        rows,
        optim="adamw_torch",
        learning_rate=1e-5,
        beta=0.04,
        **settings,
    )
    assert best_engine(Policy.of(model))
    # The estimate is of what a step needs, so the cache gives way.
    trainer._scorer.policy.memory.update_needs_cache = True
    with Counter("cpu", model_tensors(model)) as counter:
        trainer.train()
    flags = (
        f"--max-seq-length {prompt + completion} --prompt-tokens {prompt} --lora-rank 4 --beta 0.04"
    )
    estimate = plan.forecast(
        plan.parse(["--model", folder, "--checkpointing", checkpointing, *flags.split()])
    )
    assert estimate.peak == pytest.approx(counter.peak_bytes, rel=0.15)


def peak(model, sequences, keep):
    policy = Policy.of(model.train())
    assert scoring.footprint(policy).lean_layers
    batch = tiny.batch(policy, sequences)
    with Counter(DEVICE.type) as counter:
        scoring.predict(policy, batch.inputs, 1.0, keep=keep).logprobs(batch.targets)[
            0
        ].sum().backward()
    return counter.peak_bytes


@pytest.mark.parametrize(
    "name", ["llama", "mistral", "gemma2"]
)  # plain, with a window, and with a soft cap
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(folder_of, name):
    model = tiny.load(folder_of(name, max_position_embeddings=8192))
    short, long = (
        peak(model, group(100 * scale, 300 * scale, rows=1), Keep.ALL) for scale in (1, 10)
    )
    assert short < long <= 10 * short


def test_plan_needs_only_the_config(tmp_path, capsys):
    config_of("Llama-3.1-8B").save_pretrained(tmp_path)
    assert main(["plan", "--model", str(tmp_path), "--gpu-memory", "15"]) == 0
    text = capsys.readouterr().out
    assert (
        "Weights:  5.6" in text
    )  # 6.98 billion at 4.127 bits, and at 16 bits 1.05 billion and one MLP
    assert "That fits." in text
    assert (
        20_000 < int(text.partition("Longest context: ")[2].split()[0].replace(",", "")) < 131_072
    )
    assert main(["plan", "--model", str(tmp_path), "--gpu-memory", "15", "--no-load-in-4bit"]) == 1
    assert "That does not fit.\nChoose a smaller model" in capsys.readouterr().out


def test_the_trainer_prints_its_plan(llama, tmp_path, capsys):
    make_trainer(llama, tmp_path, max_steps=1).train()
    _how_it_learns, *lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Memory plan for 8 completions of 12 tokens")
    assert lines[2].endswith("with layers stored")


@pytest.mark.parametrize(
    ("settings", "rows"), [({}, 8), ({"generation_batch_size": 24}, 24), ({"max_staleness": 3}, 32)]
)
def test_the_plan_counts_the_rows_of_later_steps_that_are_sampled_early(
    llama, tmp_path, capsys, settings, rows
):
    make_trainer(llama, tmp_path, max_steps=1, **settings).train()
    assert f"for {rows} rows at once" in capsys.readouterr().out
