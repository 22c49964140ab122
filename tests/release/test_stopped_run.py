"""The files of a run that the release wrote still open, and the run goes on as it would have in the release."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastgrpo import FastModel, GRPOConfig, SamplingParams
from tests import tiny
from tests.release import FIRST_RELEASE
from tests.release.stopped_run import LAST, SAVED, SETTINGS, checksum, make_trainer

# transformers 5 wrote the stored tokenizer, and transformers 4 cannot read it.
pytestmark = pytest.mark.newest

CHECKPOINT = f"run/checkpoint-{SAVED}"
WEIGHTS = "adapter_model.safetensors"
TOLERANCE = 1e-3
# These metrics measure the machine, so no two runs agree on them.
COSTS = {
    "step_time",
    "time/sampling",
    "time/rewards",
    "time/update",
    "tokens_per_second",
    "memory_gib",
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The adapter names its base model by a relative path, so the tests work inside the copy."""
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "release"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights(folder):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(Path(folder, WEIGHTS)).items())]
    )


def resume(reward=checksum):
    """The new adapter differs from the run's first one, so the KL's reference has to come from the checkpoint."""
    trainer = make_trainer(tiny.warm_up(tiny.load("base"), seed=3), "run", reward=reward)
    trainer.train(resume_from_checkpoint=True)
    return trainer


def error_over_change():
    """How far the run ended from the unbroken one, as a share of the way that it had left to go."""
    start = weights(FIRST_RELEASE / CHECKPOINT)
    return tiny.distance(weights("run") - start, weights("unbroken") - start)


def test_the_run_goes_on_as_if_it_had_never_stopped():
    rewarded = []

    @functools.wraps(checksum)
    def reward(completion_ids, trainer_state, **_):
        rewarded.append(trainer_state.global_step + 1)
        return checksum(completion_ids)

    trainer = resume(reward)
    assert error_over_change() < TOLERANCE

    # Steps 6 to 8 use the stored batch, and the later ones get the same prompts in the same order.
    prompts = json.loads(Path("unbroken/prompts.json").read_text())
    assert trainer.rollout_func.prompts == {step: prompts[step] for step in ("9", "13")}
    assert rewarded == [9, 13]

    metrics, unbroken = (
        [x for x in lines(f"{run}/metrics.jsonl") if "loss" in x] for run in ("run", "unbroken")
    )
    assert [entry["step"] for entry in metrics] == list(range(1, LAST + 1))
    assert metrics[:SAVED] == lines(FIRST_RELEASE / "run/metrics.jsonl")[:SAVED]
    for entry, expected in zip(metrics, unbroken, strict=True):
        assert entry.keys() >= expected.keys()
        for name in expected.keys() - COSTS:
            assert entry[name] == pytest.approx(expected[name], rel=TOLERANCE, abs=1e-4), (
                entry["step"],
                name,
            )

    for entry in metrics[SAVED:]:
        assert entry.pop("about")["weights"] == entry["step"]
    assert [entry for entry in trainer.state.log_history if "loss" in entry] == metrics
    assert f"step {LAST} of {LAST}" in Path("run/report.html").read_text()

    # A checkpoint holds no texts, so the steps that use the stored batch need not add an example.
    samples, unbroken = lines("run/samples.jsonl"), lines("unbroken/samples.jsonl")
    steps = [sample["step"] for sample in samples]
    assert steps == sorted({*steps, *range(1, SAVED + 1), *range(9, LAST + 1)})
    for sample in samples:
        expected = unbroken[sample["step"] - 1]
        assert {name: sample[name] for name in expected} == expected


@pytest.mark.parametrize(
    "lost", ["optimizer.pt", "fastgrpo_reference.safetensors", "fastgrpo_state.json"]
)
def test_the_comparison_notices_a_file_that_is_not_read(lost):
    manifest = Path(CHECKPOINT, "fastgrpo_checkpoint.json")
    listing = json.loads(manifest.read_text())
    del listing["crc32"][lost]
    manifest.write_text(json.dumps(listing))
    Path(CHECKPOINT, lost).unlink()
    resume()
    assert error_over_change() > 3 * TOLERANCE


@pytest.mark.parametrize("folder", ["run", CHECKPOINT])
def test_the_adapter_opens(folder):
    model, tokenizer = FastModel.from_pretrained(folder, load_in_4bit=False, dtype="float32")
    loaded = {
        name.replace(".default", ""): p.cpu()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    torch.testing.assert_close(loaded, load_file(Path(folder, WEIGHTS)), rtol=0, atol=0)
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        == "<s>u:a<end>"
    )

    # transformers' own model gets the adapter by plain arithmetic. Its alpha is 16 and its rank is 4.
    plain, ids = tiny.plain("base"), torch.tensor([tokenizer.encode("question 1:")])
    with torch.no_grad():
        for name in (name for name in loaded if "lora_A" in name):
            layer = plain.get_submodule(
                name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            )
            layer.weight += 4 * loaded[name.replace("lora_A", "lora_B")] @ loaded[name]
        assert tiny.distance(model(ids.to(model.device)).logits.cpu(), plain(ids).logits) < 1e-4


@pytest.mark.parametrize("folder", ["run", CHECKPOINT])
def test_the_adapter_generates_as_a_request(folder):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    opened, _ = FastModel.from_pretrained(folder, load_in_4bit=False, dtype="float32")
    other = tiny.load("base")
    (expected,) = opened.fast_generate("question 1:", params)[0].outputs
    (actual,) = other.fast_generate("question 1:", params, lora_request=other.load_lora(folder))[
        0
    ].outputs
    assert actual.token_ids == expected.token_ids
    assert actual.cumulative_logprob == pytest.approx(expected.cumulative_logprob, rel=1e-4)


@pytest.mark.parametrize("folder", ["run", CHECKPOINT])
def test_the_settings_unpickle(folder):
    """The pickle names the module that `GRPOConfig` was in, so that module has to keep the name importable."""
    args = torch.load(Path(folder, "training_args.bin"), weights_only=False)
    assert isinstance(args, GRPOConfig)
    for name in ("num_generations", "num_iterations", "max_steps", "beta", "learning_rate", "seed"):
        assert vars(args)[name] == SETTINGS[name]
