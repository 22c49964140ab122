"""On the rollouts that our engine sampled, patched TRL moves the weights as unpatched TRL does."""

import pytest
import torch

import fastgrpo
from fastgrpo.policy import memory
from tests import tiny
from tests.training.runs import ROWS, fixed_rollouts, logs, moved
from tests.with_trl.runs import fields, make, need, plain_model, trl, unpatched


@pytest.fixture
def compare(folder_of, tmp_path, work):
    def run(name="llama", how="loaded", scored_by_us=True, **settings):
        # Some releases' SDPA leaves that scale out.
        folder = folder_of(
            name, **{"scale_attn_by_inverse_layer_idx": False} if name == "gpt2" else {}
        )
        if how == "whole":
            fastgrpo.patch()
            model, adapter = plain_model(folder), None
        else:
            model, adapter = tiny.load(folder), tmp_path / "start"
            model.save_pretrained(adapter)
            model = plain_model(folder, adapter) if how == "plain" else model
        ours = make(model, tmp_path / "ours", **settings)
        move = moved(ours)
        assert bool(work.passes) == scored_by_us

        passes, rollouts = len(work.passes), len(work.rollouts)
        theirs = unpatched(
            plain_model(folder, adapter), tmp_path / "theirs", work.rollouts, **settings
        )
        assert tiny.distance(move, moved(theirs)) < 1e-3
        assert (len(work.passes), len(work.rollouts)) == (passes, rollouts)
        return ours, theirs

    return run


@pytest.mark.parametrize("how", ["loaded", "plain", "whole"])
def test_the_update_and_the_metrics(compare, work, tmp_path, how):
    ours, theirs = compare(how=how, beta=0.5, temperature=0.8, learning_rate=0.01)
    assert work.packed_passes == len(work.rollouts) == 2
    assert "Total, by step" in (tmp_path / "ours/report.html").read_text()
    for mine, expected in zip(logs(ours), logs(theirs), strict=True):
        assert mine.keys() == expected.keys()
        for name in expected.keys() - {"step_time"}:
            assert mine[name] == pytest.approx(expected[name], rel=2e-3, abs=2e-4), name


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2, "max_steps": 4, "epsilon": 0.02},
        {"mask_truncated_completions": True},
        {
            "mask_truncated_completions": True,
            "per_device_train_batch_size": 1,
            "steps_per_generation": 8,
            "max_steps": 8,
        },
        {"loss_type": "bnpo", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"steps_per_generation": 2, "max_steps": 4},
        {
            "top_entropy_quantile": 0.5,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
        },
        {"importance_sampling_level": "sequence", "num_iterations": 2},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
    ],
    ids=str,
)
def test_other_settings(compare, work, settings):
    need(*settings)
    compare(beta=0.5, **settings)
    assert {recompute for _, recompute in work.passes} == {"gradient_checkpointing" in settings}


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo"])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_micro_batch_is_one_whole_group(compare, work, loss_type, batch):
    need("loss_type", "steps_per_generation")
    if loss_type not in trl().GRPOConfig.__dataclass_fields__["loss_type"].metadata["help"]:
        pytest.skip(f"TRL {trl().__version__} has no {loss_type}")
    compare(
        loss_type=loss_type,
        beta=0.5,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=8 // batch,
    )
    prompts = [int((inputs.position_ids == 0).sum()) for inputs, _ in work.passes]
    assert prompts == [1] * 4


def test_a_group_that_would_not_fit_stays_in_small_batches(compare, work, monkeypatch):
    need("loss_type", "steps_per_generation")
    monkeypatch.setattr(memory, "usable_bytes", lambda device: 2**16)
    compare(loss_type="grpo", per_device_train_batch_size=1, gradient_accumulation_steps=8)
    assert len(work.passes) == 16


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "gpt2", "lfm2"])
def test_other_architectures(compare, name):
    # TRL pads prompts on the left and passes no positions, which shifts GPT-2's absolute ones.
    compare(
        name,
        beta=0.5,
        rows=[{"prompt": f"question {n}"} for n in range(8)] if name == "gpt2" else ROWS,
    )


def test_an_entropy_bonus_keeps_its_gradient(compare, caplog):
    need("entropy_coef")
    compare(entropy_coef=0.5, scored_by_us=False)
    assert "TRL's own scoring runs, since an entropy bonus" in caplog.text


def test_a_routers_loss_is_kept(compare):
    need("router_aux_loss_coef")
    compare("mixtral", router_aux_loss_coef=0.5, scored_by_us=False)


def test_a_subclass_with_its_own_loss(compare):
    class Doubled(trl().GRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    compare(kind=Doubled, scored_by_us="entropy_coef" not in fields())


def test_a_rollout_func_with_an_environments_tokens(compare):
    need("rollout_func")

    def rollouts(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        return output | {
            "env_mask": [[int(token % 3 > 0) for token in ids] for ids in output["completion_ids"]]
        }

    compare(beta=0.5, trainer={"rollout_func": rollouts})


def test_a_hub_token_is_not_pickled_into_a_checkpoint(llama, tmp_path):
    make(llama, tmp_path, hub_token="hf_secret", save_strategy="steps").train()
    assert b"hf_secret" not in (tmp_path / "checkpoint-2/training_args.bin").read_bytes()


def test_a_sampling_mask_goes_to_trl(llama, tmp_path, work):
    need("entropy_coef")
    trainer, ids = make(llama, tmp_path), torch.tensor([[5, 6, 7, 8]], device=llama.device)
    only_choice = ids[:, -2:, None]
    logprobs, _, _ = trainer._get_per_token_logps_and_entropies(
        llama, ids, ids > 0, 2, sampling_mask=only_choice
    )
    assert logprobs.abs().max() < 1e-5
    assert not work.passes
