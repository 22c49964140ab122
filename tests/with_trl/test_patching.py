import subprocess
import sys

import pytest
import torch
import transformers

import fastgrpo
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.patches.trl import modules
from fastgrpo.policy.precision import has_bf16
from fastgrpo.trl_bridge.patching import PATCHES
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import SETTINGS, moved
from tests.with_trl.runs import make, plain_model, trl

LOAD = "import fastgrpo; fastgrpo.FastModel.from_pretrained(sys.argv[1], load_in_4bit=False)"
IMPORT = "from trl import GRPOConfig"


def everything():
    owners = [module for name, module in sys.modules.items() if name.startswith("trl.")]
    owners += [
        trl().GRPOTrainer,
        trl().GRPOConfig,
        trl().SFTTrainer,
        trl().SFTConfig,
        transformers.PreTrainedModel,
    ]
    return {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}


def scoring_method():
    owner = trl().GRPOTrainer
    return next(
        name
        for name in ("_get_per_token_logps_and_entropies", "_get_per_token_logps")
        if hasattr(owner, name)
    )


def test_patching_twice_and_undoing_once_restores_everything():
    everything()
    before = everything()
    fastgrpo.patch()
    patched = everything()
    fastgrpo.PatchFastRL("GRPO", fastgrpo.FastLanguageModel)
    assert everything() == patched != before
    assert {verdict.status for verdict in PATCHES.verdicts.values()} == {"passed", "not needed"}
    fastgrpo.unpatch()
    assert everything() == before


def test_a_trainer_outlives_unpatch(llama, tmp_path, work):
    trainer = make(llama, tmp_path)
    fastgrpo.unpatch()
    assert moved(trainer).any()
    assert not work.passes


def test_a_model_that_we_did_not_load_is_left_as_it_was(folder_of, tmp_path):
    fastgrpo.patch()
    model = plain_model(folder_of())
    make(model, tmp_path).train()
    assert not [name for name in vars(model) if "fastgrpo" in name or name == "generate"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        ["import trl", LOAD, IMPORT],
        [LOAD, "assert 'trl' not in sys.modules; importlib.util.find_spec('trl')", IMPORT],
        [LOAD, "from trl.trainer.grpo_trainer import GRPOConfig"],
    ],
    ids=["TRL first", "the model first", "a submodule"],
)
def test_loading_a_model_patches_trl(folder_of, tmp_path, steps):
    use = "assert GRPOConfig('out', vllm_sampling_params=fastgrpo.SamplingParams(temperature=0.5)).temperature == 0.5"
    code = "\n".join(["import importlib.util, sys", *steps, use])
    subprocess.run([sys.executable, "-c", code, folder_of()], cwd=tmp_path, check=True)


def test_a_seam_that_has_moved_costs_only_speed(llama, tmp_path, monkeypatch, caplog, work):
    fastgrpo.unpatch()
    monkeypatch.delenv("FASTGRPO_STRICT")
    with monkeypatch.context() as moved_away:
        moved_away.delattr(trl().GRPOTrainer, scoring_method())
        fastgrpo.patch()
    assert PATCHES.verdicts["GRPOTrainer's scoring"].status == "failed"
    assert "has no _get_per_token_logps" in caplog.text
    assert moved(make(llama, tmp_path)).any()
    assert (len(work.passes), len(work.rollouts)) == (0, 2)


def test_scoring_that_means_something_else_is_caught_before_training(
    llama, tmp_path, monkeypatch, caplog, work
):
    fastgrpo.unpatch()
    original = getattr(trl().GRPOTrainer, scoring_method())

    def shifted(self, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs):
        return original(
            self, model, input_ids.roll(1, 1), attention_mask, logits_to_keep, *args, **kwargs
        )

    shifted.__wrapped__ = original
    with monkeypatch.context() as drift:
        drift.setattr(trl().GRPOTrainer, scoring_method(), shifted)
        fastgrpo.patch()
        with pytest.raises(SelfCheckError, match="scoring for TRL"):
            make(llama, tmp_path)
        drift.delenv("FASTGRPO_STRICT")
        assert moved(make(llama, tmp_path)).any()
        fastgrpo.unpatch()
    assert "Using TRL's own scoring instead" in caplog.text
    assert not work.passes


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float16, 4), (torch.bfloat16, 4), (torch.bfloat16, 8)], ids=str
)
def test_the_adapter_stays_in_fp32_on_a_quantised_base(folder_of, tmp_path, work, dtype, bits):
    model = tiny.load(folder_of(), dtype=dtype, load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    adapter, base = (
        tiny.trainable(model),
        {p.dtype for p in model.parameters() if not p.requires_grad},
    )
    trainer = make(model, tmp_path, bf16=None, max_steps=4, beta=0.0)
    assert torch.equal(tiny.trainable(model), adapter)
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == base
    assert (trainer.accelerator.scaler is not None) == (dtype == torch.float16)
    assert moved(trainer).any()
    assert work.packed_passes == 4


def test_the_users_config_is_not_changed(llama, tmp_path):
    args = make(llama, tmp_path).args
    args.use_vllm = True
    before = args.to_dict()
    trl().GRPOTrainer(llama, [len], args, make(llama, tmp_path).train_dataset)
    assert args.to_dict() == before


def test_unsloths_own_fields_of_the_config_are_accepted(tmp_path):
    fastgrpo.patch()
    added = {"unsloth_num_chunks": -1, "unsloth_grpo_mini_batch": 2, "max_seq_length": 64}
    assert trl().GRPOConfig(output_dir=str(tmp_path), bf16=False, beta=0.25, **added).beta == 0.25


def test_our_config_in_trls_trainer_is_refused(llama, tmp_path):
    with pytest.raises(TypeError, match="both from trl, or both from fastgrpo"):
        trl().GRPOTrainer(llama, [len], fastgrpo.GRPOConfig(output_dir=str(tmp_path)))


def test_sft_takes_the_keywords_of_its_first_releases(llama, tmp_path):
    import datasets

    shared = {
        name: SETTINGS[name]
        for name in ("max_steps", "save_strategy", "report_to", "use_cpu", "learning_rate")
    }
    trainer = modules.sft().SFTTrainer(
        model=llama,
        tokenizer=tiny.tokenizer(),
        train_dataset=datasets.Dataset.from_dict({"story": ["once upon a time"] * 4}),
        dataset_text_field="story",
        max_seq_length=9,
        args=transformers.TrainingArguments(str(tmp_path), **shared),
    )
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"][0]) == 9
    assert moved(trainer).any()


@pytest.mark.skipif(not has_bf16(DEVICE), reason="this GPU has no bfloat16")
def test_the_trainers_precision_does_not_become_the_models(llama, tmp_path):
    def outputs():
        sampled = llama.fast_generate("one two", fastgrpo.SamplingParams(max_tokens=4, seed=0))[
            0
        ].outputs[0]
        return sampled.cumulative_logprob, llama(
            torch.tensor([[5, 6, 7]], device=DEVICE)
        ).logits.tolist()

    before = outputs()
    trainer = make(llama, tmp_path, bf16=True, learning_rate=0.0, max_steps=1)
    assert trainer.args.bf16
    assert outputs() == before
    trainer.train()
    assert outputs() == before
