import gc

import datasets
import pytest
import torch
import transformers

import fastgrpo
from fastgrpo import SamplingParams
from tests import tiny
from tests.training.runs import ROWS, UNSEEN, logs, moved
from tests.with_trl.runs import make, need, text_checksum, trl


def models_alive():
    gc.collect()
    return sum(issubclass(type(x), transformers.LlamaForCausalLM) for x in gc.get_objects())


@pytest.mark.parametrize("how", ["loaded", "named"])
def test_use_vllm_gets_an_engine_on_the_one_model(folder_of, tmp_path, work, how):
    others = models_alive()
    fastgrpo.patch()
    trainer = make(
        tiny.load(folder_of()) if how == "loaded" else folder_of(),
        tmp_path,
        use_vllm=True,
        beta=0.0,
    )
    assert moved(trainer).any()
    assert (len(work.rollouts), work.engines) == (2, {"BuiltinEngine"})
    assert models_alive() - others == 1 + (trainer.ref_model is not None)


def test_the_engines_log_probs_reach_trls_correction(llama, tmp_path):
    need("vllm_importance_sampling_mode")
    trainer = make(llama, tmp_path, use_vllm=True, temperature=0.7, top_k=5)
    trainer.train()
    assert all(0 < entry["sampling/sampling_logp_difference/max"] < 1e-3 for entry in logs(trainer))


def test_the_configs_sampling_is_followed(llama, tmp_path):
    need("top_k")
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(zip(prompts, completions, strict=True))
        return [0.0] * len(prompts)

    make(
        llama,
        tmp_path,
        top_k=1,
        repetition_penalty=1.3,
        beta=0.0,
        max_steps=1,
        trainer={"reward_funcs": reward},
    ).train()
    tokenizer = tiny.tokenizer()
    for prompt, completion in seen:
        inputs = tokenizer(prompt, return_tensors="pt").to(llama.device)
        ids = llama.generate(**inputs, do_sample=False, repetition_penalty=1.3, max_new_tokens=12)
        assert completion == tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)
    assert len(seen) == 8


def test_a_stop_string_leaves_no_padding_in_the_loss(llama, tmp_path, work):
    make(
        llama, tmp_path, vllm_sampling_params=SamplingParams(stop=list("aeiou12345")), max_steps=1
    ).train()
    (inputs, _), completions = work.passes[0], [group[0] for group in work.rollouts[0]]
    texts = zip(work.prompts, (completion.token_ids for completion in completions), strict=True)
    targets = {(prompt, ids[: place + 1]) for prompt, ids in texts for place in range(len(ids))}
    stopped = sum(isinstance(completion.stop_reason, str) for completion in completions)
    assert stopped > 3
    assert 0 <= len(inputs.keep) - len(targets) <= stopped


def test_what_no_engine_does_is_left_to_trl(llama, tmp_path, work, caplog):
    need("generation_kwargs")
    seen = []

    def reward(completion_ids, **_):
        seen.extend(token for ids in completion_ids for token in ids)
        return [float(len(set(ids))) for ids in completion_ids]

    settings = {"generation_kwargs": {"bad_words_ids": [[token] for token in range(3, 20)]}}
    assert moved(make(llama, tmp_path, trainer={"reward_funcs": reward}, **settings)).any()
    assert not set(seen) & set(range(3, 20))
    assert (len(work.rollouts), work.packed_passes) == (0, 2)
    assert "TRL's own generation runs, since generation_kwargs has 'bad_words_ids'" in caplog.text
    with pytest.raises(ValueError, match="vllm_sampling_params needs fastgrpo's engines"):
        make(llama, tmp_path, vllm_sampling_params=SamplingParams(min_p=0.1), **settings)


def test_a_server_that_was_asked_for_is_trls(llama, tmp_path):
    need("vllm_mode")
    with pytest.raises(ImportError, match="vLLM is not"):
        make(llama, tmp_path, use_vllm=True, vllm_mode="server")


def test_a_reward_may_call_generate(llama, tmp_path, work):
    def judge(completions, **_):
        assert llama.generate(
            input_ids=torch.tensor([[5, 6]], device=llama.device), max_new_tokens=1
        ).shape == (1, 3)
        return text_checksum(completions)

    make(llama, tmp_path, trainer={"reward_funcs": judge}).train()
    assert len(work.rollouts) == 2


def test_evaluation(llama, tmp_path, work):
    held_out = {"eval_dataset": datasets.Dataset.from_list(UNSEEN[:4])}
    trainer = make(llama, tmp_path, trainer=held_out, use_vllm=True, beta=0.1)
    trainer.evaluate()
    assert trainer.state.log_history[-1]["eval_reward"] > 0
    assert len(work.rollouts) == 2


@pytest.mark.parametrize("limit", ["max_prompt_length", "max_seq_length"])
def test_a_long_prompt_does_not_end_the_run(folder_of, tmp_path, work, caplog, limit):
    model = tiny.load(folder_of(), max_seq_length=40)
    settings = {"max_prompt_length": 30} if limit == "max_prompt_length" else {}
    rows = [*ROWS[:3], {"prompt": "x" * 50, "answer": 0}]
    trainer = make(model, tmp_path, rows, use_vllm=True, **settings)
    trainer.train()
    assert max(map(len, work.prompts)) <= 30
    trl_cuts = limit == "max_prompt_length" and limit in trl().GRPOConfig.__dataclass_fields__
    assert trl_cuts or f"skipped 1 of 4 prompts, too long for {limit}" in caplog.text


def test_a_rollout_func_can_use_the_engine_as_it_would_vllm(llama, tmp_path):
    need("rollout_func")

    def rollouts(prompts, trainer):
        results = trainer.vllm_generation.llm.generate(
            prompts, sampling_params=SamplingParams(), use_tqdm=False
        )
        ids = [result.prompt_token_ids for result in results]
        _, completions, logprobs, *_ = trainer.vllm_generation.generate(
            prompts=ids, images=None, num_generations=1
        )
        return {
            "prompt_ids": ids,
            "completion_ids": completions,
            "logprobs": [[p for (p,) in row] for row in logprobs],
        }

    trainer = make(llama, tmp_path, use_vllm=True, trainer={"rollout_func": rollouts})
    assert moved(trainer).any()
    assert logs(trainer)[0]["sampling/sampling_logp_difference/max"] < 1e-3
