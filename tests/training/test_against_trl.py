"""On the same rollouts, the weights move as they do under unpatched TRL, and the metrics agree."""

import random
from unittest.mock import Mock

import peft
import pytest

import fastgrpo
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import (
    ROWS,
    SETTINGS,
    checksum,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
    vowels,
)

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

COSTS = ["time/sampling", "time/rewards", "time/update", "tokens_per_second", "memory_gib"]
LOSSES = ["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo"]


def off_policy(loss_type="dapo"):
    """Narrow bounds, so that the second and third passes over a batch are clipped."""
    return {
        "num_iterations": 3,
        "max_steps": 4,
        "epsilon": 0.02,
        "epsilon_high": 1.02 if loss_type == "cispo" else 0.03,
    }


def without_logprobs(prompts, trainer):
    return fixed_rollouts(prompts, trainer) | {"logprobs": None}


@pytest.fixture
def compare(folder_of, tmp_path):
    def run(
        name="llama",
        rewards=checksum,
        rollouts=fixed_rollouts,
        adapter=True,
        ours_only=None,
        as_vllm=False,
        **settings,
    ):
        plain = tiny.plain(folder_of(name), attn_implementation="eager").to(DEVICE)
        if adapter:
            model = tiny.load(folder_of(name))
            model.save_pretrained(tmp_path / "start")
            plain = peft.PeftModel.from_pretrained(plain, tmp_path / "start", is_trainable=True)
        else:
            model = tiny.plain(folder_of(name))

        shared = {"processing_class": tiny.tokenizer(), "rollout_func": rollouts}
        ours = make_trainer(
            model,
            tmp_path / "ours",
            rewards,
            trainer=shared,
            use_vllm=as_vllm,
            **settings,
            **ours_only or {},
        )
        fastgrpo.unpatch()
        args = trl.GRPOConfig(output_dir=str(tmp_path / "trl"), bf16=False, **SETTINGS | settings)
        theirs = trl.GRPOTrainer(plain, rewards, args, datasets.Dataset.from_list(ROWS), **shared)
        if as_vllm:  # TRL then treats the rollouts as vLLM's, and has no engine to give weights to.
            theirs.use_vllm, theirs._last_loaded_step = True, -1
            theirs.vllm_generation = Mock()
        assert tiny.distance(moved(ours), moved(theirs)) < 1e-3
        return logs(ours), logs(theirs)

    return run


@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize("policy", ["on", "off"])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_every_loss(compare, loss_type, policy, beta):
    ours, theirs = compare(
        loss_type=loss_type, beta=beta, **off_policy(loss_type) if policy == "off" else {}
    )
    if policy == "off" and loss_type != "sapo":
        assert any(
            entry.get("clip_ratio/region_mean") or entry.get("cispo_clip_ratio") for entry in ours
        )
    # Skipped rows have no entropy, and times differ.
    different = {"step_time"} if beta else {"step_time", "entropy"}
    for mine, expected in zip(ours, theirs, strict=True):
        # TRL leaves num_tokens out of steps that sample nothing.
        assert mine.keys() - {"everyday_loss"} == {*expected, "num_tokens", *COSTS}
        for name in expected.keys() - different:
            assert mine[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name


def test_the_routers_balancing_loss(compare):
    ours, theirs = compare("mixtral", router_aux_loss_coef=2.0)
    assert [x["aux_loss"] for x in ours] == pytest.approx([x["aux_loss"] for x in theirs], rel=1e-3)


@pytest.mark.parametrize("loss_type", LOSSES)
def test_sequence_ratios(compare, caplog, loss_type):
    compare(
        loss_type=loss_type, importance_sampling_level="sequence", beta=0.5, **off_policy(loss_type)
    )
    assert ("For GSPO as it was published" in caplog.text) == (loss_type not in ("grpo", "sapo"))


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coef": 0.5, "temperature": 0.7},
        {"entropy_coef": 0.5, "name": "gemma2", "loss_type": "grpo"},
        {"entropy_coef": 0.5, "adapter": False},
        {"top_entropy_quantile": 0.3},
        {"top_entropy_quantile": 0.3, "entropy_coef": 0.5, "beta": 0.5},
        {"off_policy_mask_threshold": 4.8},
        {"off_policy_mask_threshold": 0.02, "rollouts": without_logprobs}
        | off_policy()
        | {"epsilon": 0.9},
    ],
)
def test_the_entropy_bonus_and_the_masks(compare, settings):
    compare(ours_only={"max_tokens_per_batch": 40}, **settings)


@pytest.mark.parametrize("loss_type", [name for name in LOSSES if name != "bnpo"])
def test_accumulation_and_a_small_token_budget(compare, loss_type):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}
    compare(loss_type=loss_type, beta=0.5, ours_only={"max_tokens_per_batch": 30}, **split)


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_rewards": "batch"},
        {"scale_rewards": False},
        {"temperature": 0.7, "beta": 0.5},
        {"mask_truncated_completions": True, "beta": 0.5},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        {"use_bias_correction_kl": False, "beta": 0.5} | off_policy(),
        {"delta": 1.04} | off_policy(),
        {"loss_type": "cispo", "num_iterations": 2},
        {
            "optim": "adamw_torch",
            "learning_rate": 1e-3,
            "max_grad_norm": 1.0,
            "lr_scheduler_type": "linear",
            "max_steps": 5,
        },
        {"shuffle_dataset": False, "max_steps": -1, "num_train_epochs": 2},
        {"ours_only": {"gradient_checkpointing": True}},
    ],
    ids=str,
)
def test_other_settings(compare, settings):
    compare(**settings)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_weighted_and_missing_rewards(compare, aggregation):
    def sometimes(completion_ids, **_):
        return [None if len(ids) % 3 == 0 else float(ids[0] % 5) for ids in completion_ids]

    async def mostly(completions, completion_ids, **_):
        return [
            None if len(ids) == 6 else value
            for ids, value in zip(completion_ids, vowels(completions), strict=True)
        ]

    compare(
        rewards=[sometimes, mostly],
        reward_weights=[0.3, 2.0],
        multi_objective_aggregation=aggregation,
        max_steps=4,
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"loss_type": "grpo", "importance_sampling_level": "sequence"} | off_policy()],
    ids=str,
)
def test_env_mask_and_prompts_that_differ_within_a_group(compare, settings):
    def rollouts(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        output["prompt_ids"] = [
            ids + [7] * (index % 3 == 0) for index, ids in enumerate(output["prompt_ids"])
        ]
        return output | {
            "env_mask": [[int(token % 3 > 0) for token in ids] for ids in output["completion_ids"]]
        }

    compare(rollouts=rollouts, beta=0.5, **settings)


@pytest.mark.parametrize("name", [name for name in tiny.ARCHITECTURES if name != "llama"])
def test_every_architecture(compare, name):
    def equal_prompts(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        return output | {"prompt_ids": [ids[-9:] for ids in output["prompt_ids"]]}

    # TRL pads prompts on the left and passes no positions, which shifts GPT-2's absolute ones.
    compare(name, beta=0.5, rollouts=equal_prompts if name == "gpt2" else fixed_rollouts)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_whole_model(compare, name):
    compare(name, adapter=False, beta=0.5, learning_rate=0.01)


@pytest.mark.parametrize("policy", [{}, off_policy()], ids=["on", "off"])
@pytest.mark.parametrize(
    "mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
)
def test_the_correction_for_the_engines_gap(compare, mode, policy):
    def noisy(prompts, trainer):
        """An engine that is near the trainer, and has no log-prob for some tokens."""
        output, noise = fixed_rollouts(prompts, trainer), random.Random(0)
        pairs = zip(output["prompt_ids"], output["completion_ids"], strict=True)
        exact = [tiny.plain_logprobs(trainer.model, *pair).tolist() for pair in pairs]
        logprobs = [
            [None if noise.random() < 0.1 else p + noise.gauss(0, 0.3) for p in row]
            for row in exact
        ]
        return output | {"logprobs": logprobs}

    bounds = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.5}
    ours, theirs = compare(
        rollouts=noisy,
        as_vllm=True,
        beta=0.5,
        vllm_importance_sampling_mode=mode,
        **bounds,
        **policy,
    )
    for mine, expected in zip(ours, theirs, strict=True):
        names = {name for name in expected if name.startswith("sampling/")}
        assert {name: mine[name] for name in mine if name.startswith("sampling/")} == pytest.approx(
            {name: expected[name] for name in names}, rel=1e-3
        )
        assert 0 < mine["sampling/frac_modified_importance_sampling_ratio"] < 1


def test_defaults_are_trls():
    from fastgrpo import GRPOConfig

    ours, theirs = (config.__dataclass_fields__ for config in (GRPOConfig, trl.GRPOConfig))
    unsloths = {"max_prompt_length", "warmup_ratio", "vllm_sampling_params"}
    sooner = {
        "recipe",
        "max_staleness",
        "flat_group_retries",
        "skip_flat_prompts",
        "num_generations_trained",
    }
    others = {"kl_estimator", "max_tokens_per_batch", "overwrite_output_dir"}
    others |= {
        "max_turns",
        "max_turn_length",
        "thinking_budget",
        "tool_timeout",
        "reward_timeout",
        "tools_in_threads",
    }
    others |= {"max_concurrent_episodes", "fetch_images", "early_stopping_patience"}
    others |= {"detect_collapse", "save_minutes", "turn_discount"}
    others |= {"hint_column", "hint_pass_reward", "teacher_weight", "teacher_tokens"}
    others |= {"offload_teacher"}
    assert ours.keys() - theirs.keys() == unsloths | sooner | others
    assert {
        name for name in ours.keys() & theirs.keys() if ours[name].default != theirs[name].default
    } == {
        "bf16",
        "vllm_importance_sampling_mode",
        "learning_rate",
        "logging_steps",
        "save_steps",
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
        "output_dir",
    }
    config = GRPOConfig(recipe="trl")
    for name in ("learning_rate", "per_device_train_batch_size"):
        assert getattr(config, name) == theirs[name].default
    assert not config.chooses_learning_rate
