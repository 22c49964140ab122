import copy

import peft
import pytest
import torch
import transformers

from fastgrpo import FastModel, GRPOConfig, GRPOTrainer, SamplingParams
from fastgrpo.policy import fast_paths
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import has_bf16
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import (
    ROWS,
    SETTINGS,
    UNSEEN,
    Spy,
    checksum,
    fixed_rollouts,
    logs,
    make_trainer,
    moved,
    vowels,
)

UNWATCHED = {"detect_collapse": False}  # for tests that count the passes through the model
FIXED = {"rollout_func": fixed_rollouts}
CHAT_ROWS = [
    {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
    for row in ROWS
]
LEARNING = {
    "optim": "adamw_torch",
    "learning_rate": 0.02,
    "max_steps": 20,
    "per_device_train_batch_size": 32,
}


def constant(completions, **_):
    return [0.1] * len(completions)


def as_a_stream(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows).to_iterable_dataset()


def count_layer_calls(model):
    assert fast_paths.fuses_head(Policy.of(model))
    assert fast_paths.fuses_layers(Policy.of(model))
    assert fast_paths.packs(Policy.of(model))
    tokens = []
    model.get_base_model().model.layers[0].mlp.register_forward_pre_hook(
        lambda _, args: tokens.append(args[0].shape[1])
    )
    return tokens


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("llama", {}, ROWS),
        ("qwen3", {"load_in_4bit": True}, CHAT_ROWS),
        ("llama", {"dtype": torch.float16}, ROWS),
        ("llama", {"dtype": torch.bfloat16}, ROWS),
        ("lfm2", {}, ROWS),
    ],
    ids=["plain", "4bit-chat", "fp16", "bf16", "hybrid"],
)
def test_held_out_reward_rises_and_the_adapter_is_saved(folder_of, tmp_path, name, options, rows):
    model = tiny.load(folder_of(name), **options)
    trainer = make_trainer(
        model, tmp_path, vowels, rows[:8], {"eval_dataset": rows[8:]}, **LEARNING
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert trainer.evaluate()["eval_reward"] > before + 0.3
    assert (trainer.accelerator.scaler is not None) == (options.get("dtype") == torch.float16)

    base = tiny.plain(folder_of(name)).to(DEVICE)
    assert torch.equal(
        tiny.trainable(peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)),
        tiny.trainable(model),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_without_an_adapter_the_whole_model_trains(folder_of, tmp_path, dtype):
    model, _ = FastModel.from_pretrained(folder_of(), 128, dtype, full_finetuning=True)
    before = copy.deepcopy(model.state_dict())
    trainer = make_trainer(
        model, tmp_path, vowels, beta=0.1, kl_estimator="exact", max_steps=10, learning_rate=0.01
    )
    trainer.train()
    saved = tiny.plain(tmp_path).to(DEVICE)
    assert all(
        not torch.equal(value, before[name].float()) for name, value in saved.state_dict().items()
    )
    assert saved.config.use_cache
    assert logs(trainer)[0]["kl"] < 1e-9 < logs(trainer)[-1]["kl"]


def test_a_model_name_with_a_peft_config(folder_of, tmp_path):
    trainer = make_trainer(
        folder_of(),
        tmp_path,
        vowels,
        trainer={"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")},
    )
    assert moved(trainer).norm() > 0
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("llama", {"target_modules": ["lm_head", "v_proj"]}),
        ("qwen2", None),
    ],
    ids=["llama", "capped", "adapted-head", "whole-model"],
)
def test_exact_kl_has_the_gradient_of_the_textbook_formula(folder_of, tmp_path, name, lora):
    whole = lora is None
    model = (
        FastModel.from_pretrained(folder_of(name), 128, "float32", False)[0]
        if whole
        else tiny.load(folder_of(name), lora)
    )
    reference = copy.deepcopy(model)
    settings = {
        "beta": 0.7,
        "kl_estimator": "exact",
        "temperature": 0.8,
        "max_steps": 1,
        "shuffle_dataset": False,
    }
    trainer = make_trainer(model, tmp_path, constant, trainer=FIXED, **settings)
    trainer._loss.reference.capture()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.01 * parameter.requires_grad

    rollouts = fixed_rollouts([row["prompt"] for row in ROWS[:2] for _ in range(4)], trainer)
    pairs = list(zip(rollouts["prompt_ids"], rollouts["completion_ids"], strict=True))
    policy, start = (
        torch.cat([tiny.plain_log_softmax(m, *pair, 0.8) for pair in pairs])
        for m in (model, reference)
    )
    kl = (policy.exp() * (policy - start.detach())).sum(1).mean()
    kl.backward()
    expected = -SETTINGS["learning_rate"] * 0.7 * tiny.gradient(model)
    assert tiny.distance(moved(trainer), expected) < 1e-3
    assert logs(trainer)[0]["kl"] == pytest.approx(kl.item(), rel=1e-3)


@pytest.mark.parametrize("estimator", ["k3", "exact"])
def test_the_reference_is_the_adapter_as_training_began(llama, tmp_path, estimator):
    trainer = make_trainer(llama, tmp_path, vowels, beta=0.1, kl_estimator=estimator)
    tiny.warm_up(llama, seed=7)  # as a supervised warm-up would, after the trainer was made
    trainer.train()
    first, second = logs(trainer)
    assert first["kl"] < 1e-9
    assert second["kl"] > 1e-4
    assert sum(saved.numel() for saved in trainer._loss.reference._saved.values()) == len(
        tiny.trainable(llama)
    )


def test_the_engines_gap_is_logged_with_no_further_forward_pass(llama, tmp_path):
    passes = []
    trainer = make_trainer(
        llama, tmp_path, vowels, max_steps=1, temperature=0.7, top_p=0.8, min_p=0.1, **UNWATCHED
    )
    trainer.train()  # The self-checks run once.
    # Only the trainer's own passes have the packed row of a whole step.
    llama.get_input_embeddings().register_forward_hook(
        lambda _, args, __: passes.append(args[0].shape[1] > 40)
    )
    trainer.train()
    assert sum(passes) == 1
    assert 0 < logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert logs(trainer)[0]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)


def test_without_the_correction_the_gap_is_only_logged(folder_of, tmp_path):
    def run(**settings):
        trainer = make_trainer(tiny.load(folder_of()), tmp_path, trainer=FIXED, **settings)
        return moved(trainer), logs(trainer)[0]

    (plain, _), (unweighted, logged) = (
        run(),
        run(use_vllm=True, vllm_importance_sampling_correction=False),
    )
    assert tiny.distance(unweighted, plain) < 1e-6
    assert logged["sampling/sampling_logp_difference/mean"] > 1
    assert tiny.distance(run(use_vllm=True)[0], plain) > 0.5


def test_rows_with_zero_advantage_skip_the_model(llama, tmp_path):
    tokens = count_layer_calls(llama)
    trainer = make_trainer(
        llama, tmp_path, trainer=FIXED, max_steps=1, shuffle_dataset=False, **UNWATCHED
    )
    trainer.train()
    live = fixed_rollouts([ROWS[1]["prompt"]] * 4, trainer)  # The group of row 0 has no spread.
    assert tokens == [
        len(live["prompt_ids"][0]) + sum(len(ids) - 1 for ids in live["completion_ids"])
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_step_with_no_live_row_still_steps_the_optimizer(folder_of, tmp_path, dtype):
    model = tiny.load(folder_of(), dtype=dtype)
    tokens = count_layer_calls(model)
    trainer = make_trainer(
        model,
        tmp_path,
        constant,
        trainer=FIXED,
        optim="adamw_torch",
        weight_decay=0.1,
        max_grad_norm=1.0,
        **UNWATCHED,
    )
    before = tiny.trainable(model)
    trainer.train()
    assert tokens == []
    assert isinstance(trainer.accelerator.scaler, torch.amp.GradScaler) == (dtype == torch.float16)
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {2}
    torch.testing.assert_close(tiny.trainable(model), before * (1 - 0.05 * 0.1) ** 2)
    assert [(entry["loss"], entry["grad_norm"]) for entry in logs(trainer)] == [(0, 0)] * 2


def test_fp16_under_a_loss_scaler_moves_as_fp32_does(folder_of, tmp_path):
    full_move = moved(make_trainer(tiny.load(folder_of()), tmp_path, trainer=FIXED, max_steps=1))
    half = make_trainer(
        tiny.load(folder_of(), dtype="float16"), tmp_path, trainer=FIXED, max_steps=1
    )
    half.accelerator.scaler = torch.amp.GradScaler(
        DEVICE.type, init_scale=1024.0
    )  # The default skips a few first steps.
    assert tiny.distance(moved(half), full_move) < 0.02


def test_everything_truncated_and_masked_stays_finite(llama, tmp_path):
    settings = {
        "mask_truncated_completions": True,
        "beta": 0.1,
        "generation_kwargs": {"ignore_eos": True},
    }
    trainer = make_trainer(llama, tmp_path, vowels, **settings)
    assert not moved(trainer).any()
    assert all(torch.isfinite(torch.tensor(list(entry.values()))).all() for entry in logs(trainer))


def test_a_batch_is_rounded_up_to_whole_groups(llama, tmp_path, caplog):
    spy = Spy()
    args = GRPOConfig(
        output_dir=str(tmp_path),
        **SETTINGS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
    )
    GRPOTrainer(llama, spy, args, ROWS).train()
    assert "batch of 5 completions is rounded up to 8" in caplog.text
    assert [len(call["completions"]) for call in spy.calls] == [8, 8]
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (1, 5)


def test_a_generation_batch_serves_several_steps(llama, tmp_path):
    """Step two is the token mean over the second half of the batch, with ratios to the policy that sampled it."""
    start, spy = copy.deepcopy(llama), Spy()
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "steps_per_generation": 4,
        "epsilon": 0.99,
    }
    settings |= {"shuffle_dataset": False, "scale_rewards": "none", "learning_rate": 0.3}
    trainer = make_trainer(llama, tmp_path, spy, trainer=FIXED, **settings)
    actual = moved(trainer)
    (call,) = spy.calls

    model = copy.deepcopy(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for group in (slice(0, 4), slice(4, 8)):
        prompt, completions = (
            tiny.tokenizer().encode(call["prompts"][group.start]),
            call["completion_ids"][group],
        )
        rewards = torch.tensor(vowels(call["completions"][group]))
        assert rewards.std() > 0
        for ids, advantage in zip(completions, rewards - rewards.mean(), strict=True):
            ratio = (
                tiny.plain_logprobs(model, prompt, ids)
                - tiny.plain_logprobs(start, prompt, ids).detach()
            ).exp()
            (-ratio.sum() * advantage / sum(map(len, completions))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert tiny.distance(actual, tiny.trainable(model) - tiny.trainable(start)) < 1e-3


def test_chat_prompts_end_at_the_templates_end_of_turn(llama, tmp_path):
    spy = Spy()
    make_trainer(
        llama, tmp_path, spy, CHAT_ROWS, temperature=3.0, max_completion_length=60, max_steps=4
    ).train()
    ids = [ids for call in spy.calls for ids in call["completion_ids"]]
    assert any(row[-1] == tiny.END for row in ids)
    assert not any(tiny.END in row[:-1] for row in ids)
    call = spy.calls[0]
    assert call["prompts"][0] == CHAT_ROWS[call["answer"][0]]["prompt"]
    text = tiny.tokenizer().decode(call["completion_ids"][0], skip_special_tokens=True)
    assert call["completions"][0] == [{"role": "assistant", "content": text}]


def test_a_rollout_func_can_generate_and_add_columns(llama, tmp_path):
    def rollouts(prompts, trainer):
        outputs = trainer.model.fast_generate(prompts, SamplingParams(max_tokens=6))
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [output.outputs[0].token_ids for output in outputs],
            "logprobs": None,
            "turns": list(range(len(prompts))),
        }

    spy = Spy()
    assert moved(make_trainer(llama, tmp_path, spy, trainer={"rollout_func": rollouts})).norm() > 0
    assert spy.calls[0]["turns"] == list(range(8))


@pytest.mark.parametrize("kind", ["datasets", "generator", "fewer-rows-than-a-step"])
def test_iterable_and_tiny_data_sets(llama, tmp_path, kind):
    rows = {
        "datasets": lambda: as_a_stream(ROWS[:5]),
        "generator": lambda: (ROWS[index % 5] for index in range(100)),
        "fewer-rows-than-a-step": lambda: ROWS[:1],
    }[kind]()
    spy = Spy()
    make_trainer(llama, tmp_path, spy, rows, max_steps=4, shuffle_dataset=False).train()
    size = 1 if kind == "fewer-rows-than-a-step" else 5
    assert [answer for call in spy.calls for answer in call["answer"][::4]] == [
        index % size for index in range(8)
    ]


def test_each_epoch_sees_every_prompt_in_a_new_order(llama, tmp_path):
    spy = Spy()
    make_trainer(llama, tmp_path, spy, trainer=FIXED, max_steps=-1, num_train_epochs=2).train()
    seen = [answer for call in spy.calls for answer in call["answer"][::4]]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]


def test_long_prompts_are_skipped_and_counted(llama, tmp_path, caplog):
    spy = Spy()
    make_trainer(llama, tmp_path, spy, max_prompt_length=13, max_steps=6).train()
    assert len(spy.calls) == 6
    assert max(len(prompt) for call in spy.calls for prompt in call["prompts"]) == 13
    assert "too long for max_prompt_length=13 (4 skipped so far)" in caplog.text


def test_evaluation_is_repeatable_and_leaves_training_alone(folder_of, tmp_path):
    plain = moved(make_trainer(tiny.load(folder_of()), tmp_path, vowels, beta=0.1))
    held_out = {"eval_dataset": {"few": UNSEEN[:3], "stream": as_a_stream(UNSEEN)}}
    spy, model = Spy(), tiny.load(folder_of())
    trainer = make_trainer(
        model,
        tmp_path,
        spy,
        trainer=held_out,
        beta=0.1,
        eval_strategy="steps",
        num_generations_eval=3,
    )
    torch.testing.assert_close(moved(trainer), plain)
    assert sum("eval_few_loss" in entry for entry in trainer.state.log_history) == 2

    spy.calls.clear()
    metrics = trainer.evaluate(UNSEEN[:5])
    rewards = [reward for call in spy.calls for reward in vowels(**call)]
    assert len(rewards) == 15
    assert (
        metrics["eval_reward"]
        == pytest.approx(sum(rewards) / 15)
        == trainer.evaluate(UNSEEN[:5])["eval_reward"]
    )
    assert metrics["eval_kl"] > 0


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        (
            constant,
            {},
            "Every completion gets 0.1. If the answers are right, the model has mastered",
        ),
        (constant, {}, "If they are wrong, the task may be too hard"),
        (constant, {"generation_kwargs": {"ignore_eos": True}}, "raise max_completion_length"),
        (
            vowels,
            {"top_k": 1},
            "in each group are identical. If the answers are right, the model has mastered",
        ),
        (
            vowels,
            {"generation_kwargs": {"ignore_eos": True}, "mask_truncated_completions": True},
            "are masked",
        ),
        (lambda prompts, **_: [None] * len(prompts), {}, "Every reward is None"),
        (vowels, {}, None),
    ],
)
def test_says_when_nothing_is_being_learned(llama, tmp_path, caplog, reward, settings, cause):
    make_trainer(
        llama, tmp_path, reward, max_steps=7, per_device_train_batch_size=32, **settings
    ).train()
    assert caplog.text.count("nothing is being learned") == (cause is not None)
    assert cause is None or cause in caplog.text


@pytest.mark.parametrize(
    ("at_load", "in_config", "recomputes"),
    [
        ("auto", None, False),
        (True, None, True),
        ("unsloth", None, True),
        (True, False, False),
        (False, True, True),
    ],
)
def test_the_config_overrides_the_models_checkpointing(
    folder_of, tmp_path, at_load, in_config, recomputes
):
    model = tiny.load(folder_of(), {"use_gradient_checkpointing": at_load})
    calls = count_layer_calls(model)
    make_trainer(
        model,
        tmp_path,
        vowels,
        trainer=FIXED,
        max_steps=1,
        gradient_checkpointing=in_config,
        **UNWATCHED,
    ).train()
    assert len(calls) == 1 + recomputes


def test_two_visible_gpus_do_not_bring_data_parallel(llama, tmp_path, monkeypatch):
    def two_gpus(self):
        post_init(self)
        self._n_gpu = 2  # what transformers records on such a machine

    post_init, spy = transformers.TrainingArguments.__post_init__, Spy()
    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", two_gpus)
    trainer = make_trainer(llama, tmp_path, spy)
    trainer.train()
    assert trainer.model_wrapped is llama
    assert trainer.args.train_batch_size == len(spy.calls[0]["completions"]) == 8


@pytest.mark.skipif(not has_bf16(DEVICE), reason="this GPU has no bfloat16")
def test_precision_flags_that_the_model_cannot_follow_give_a_notice(folder_of, tmp_path, caplog):
    trainer = make_trainer(tiny.load(folder_of(), dtype="bfloat16"), tmp_path, vowels, fp16=True)
    assert moved(trainer).norm() > 0
    assert (trainer.args.fp16, trainer.args.bf16) == (False, True)
    assert "computes in torch.bfloat16, and not in torch.float16" in caplog.text


def test_logged_completions_are_escaped(llama, tmp_path, capsys):
    def noted(completions, log_extra, log_metric, trainer_state, **_):
        log_extra("note", ["\x1b[2J"] * len(completions))
        log_metric("custom", trainer_state.global_step)
        return vowels(completions)

    trainer = make_trainer(llama, tmp_path, noted, log_completions=True, num_completions_to_print=3)
    trainer.train()
    printed = capsys.readouterr().out
    assert printed.count(r"note '\x1b[2J'") == 6
    assert "\x1b" not in printed
    assert [entry["custom"] for entry in logs(trainer)] == [0, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_adaptive_entropy": True}, "does not implement 'use_adaptive_entropy'"),
        ({"top_entropy_quantile": 20}, "is not a share"),
        ({"generation_kwargs": {"suppress_tokens": [9999]}}, "suppress_tokens has an id outside"),
        ({"num_generation": 4}, "Did you mean 'num_generations'"),
        ({"deepspeed": "ds.json"}, "does not implement 'deepspeed'"),
        ({"loss_type": "vespo"}, "loss_type='vespo' is not implemented"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"top_p": 2}, "top_p=2"),
        ({"generation_kwargs": {"num_beams": 2}}, "cannot set 'num_beams'"),
        ({"steps_per_generation": 2, "generation_batch_size": 16}, "only one"),
        ({"reward_weights": [1, 2]}, "2 values for 1 reward"),
        ({"max_prompt_length": 3}, "No prompt fits max_prompt_length=3"),
        ({"rows": []}, "no rows"),
        ({"rows": None}, "nothing to train on"),
        ({"rows": [{"question": "a"}]}, r"has the columns \['question'\]"),
        ({"rows": [{"prompt": None}]}, "prompt in row 0 is None"),
        ({"rows": {"train": ROWS}}, "one split"),
        ({"rewards": []}, "one or more functions"),
        ({"trainer": {"rollout_func": lambda *_: {"completion_ids": []}}}, "Return a dict with"),
        (
            {"trainer": {"rollout_func": lambda prompts, t: fixed_rollouts(prompts[:2], t)}},
            "2 entries in 'prompt_ids' for 8",
        ),
        (
            {"trainer": {"rollout_func": lambda *a: fixed_rollouts(*a) | {"env_mask": [[]] * 8}}},
            "mask as long as",
        ),
    ],
)
def test_bad_input_is_named(llama, tmp_path, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer(llama, tmp_path, **settings).train()


def test_models_that_cannot_train_are_named(llama, folder_of, tmp_path):
    with pytest.raises(ValueError, match="get_peft_model"):
        make_trainer(FastModel.from_pretrained(folder_of(), load_in_4bit=True)[0], tmp_path)
    with pytest.raises(ValueError, match="Pass it as processing_class"):
        make_trainer(transformers.AutoModelForCausalLM.from_config(tiny.config()), tmp_path)
    Policy.of(llama).tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        make_trainer(llama, tmp_path, checksum, CHAT_ROWS).train()
