import dataclasses
import math

import pytest
import torch

from fastgrpo import SamplingParams
from fastgrpo.engine import builtin
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.padded import PaddedEngine
from fastgrpo.kernels.selfcheck import SelfCheckError
from fastgrpo.policy import memory
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE

PROMPTS = ["what is 12 + 30?", "a", "the quick brown fox jumps over the lazy dog", "count: 1 2 3"]
ENGINES = pytest.mark.parametrize(
    "name", ["llama", "lfm2", "bloom"]
)  # with pages, with states too, and padded


def completions(model, prompts=PROMPTS, **params):
    return [
        c
        for output in model.fast_generate(prompts, SamplingParams(**params))
        for c in output.outputs
    ]


def token_ids(model, prompts=PROMPTS, **params):
    return [completion.token_ids for completion in completions(model, prompts, **params)]


def by_transformers(model, prompt, **options):
    ids = torch.tensor([Policy.of(model).tokenizer.encode(prompt)], device=DEVICE)
    options |= {
        "use_cache": False,
        "cache_implementation": None,
    }  # Some releases' sliding caches are wrong.
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options
    )
    return output[0, ids.shape[1] :].tolist()


def record_forward_passes(model, monkeypatch):
    """The shape of the input to each later forward pass. CUDA graphs are turned off, since a replay calls no hook."""
    engine = dataclasses.replace(best_engine(Policy.of(model)), graphs=None)
    monkeypatch.setattr("fastgrpo.policy.engines.best_engine", lambda _: engine)
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: shapes.append(tuple(args[0].shape))
    )
    return shapes


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_greedy_output_equals_transformers(folder_of, name, monkeypatch):
    model = tiny.load(folder_of(name)).eval()
    assert isinstance(
        best_engine(Policy.of(model)), BuiltinEngine if name in tiny.PACKED else PaddedEngine
    )
    monkeypatch.setattr(builtin, "MAX_ROWS", 3)
    for penalty in (1.0, 1.5):
        expected = [
            by_transformers(model, prompt, max_new_tokens=24, repetition_penalty=penalty)
            for prompt in PROMPTS
        ]
        assert (
            token_ids(model, temperature=0, max_tokens=24, repetition_penalty=penalty) == expected
        )


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_logprobs_are_the_models_while_rows_come_and_go(folder_of, name, monkeypatch):
    model = tiny.load(folder_of(name)).eval()
    monkeypatch.setattr(builtin, "MAX_ROWS", 5)
    monkeypatch.setattr(builtin, "PREFILL_TOKENS", 20)
    params = SamplingParams(
        n=3, temperature=1.8, top_p=0.9, max_tokens=40, stop_token_ids=range(5, 40, 5), seed=0
    )
    outputs = model.fast_generate(PROMPTS, params)
    assert len({len(c.token_ids) for output in outputs for c in output.outputs}) > 3
    for output in outputs:
        for c in output.outputs:
            reported = torch.tensor(
                [step[token].logprob for token, step in zip(c.token_ids, c.logprobs, strict=True)]
            )
            expected = tiny.plain_logprobs(model, output.prompt_token_ids, c.token_ids, 1.8).cpu()
            torch.testing.assert_close(reported, expected, rtol=0, atol=1e-4)
            assert c.cumulative_logprob == pytest.approx(expected.sum().item(), abs=1e-3)


def test_results_have_the_shape_of_vllms(llama):
    (output,) = llama.fast_generate(
        "a b", SamplingParams(n=2, max_tokens=3, ignore_eos=True, seed=1)
    )
    assert (output.prompt, output.prompt_token_ids, output.finished) == (
        "a b",
        tiny.tokenizer().encode("a b"),
        True,
    )
    assert [(c.index, c.finish_reason, len(c.token_ids)) for c in output.outputs] == [
        (0, "length", 3),
        (1, "length", 3),
    ]
    assert output.outputs[0].text == tiny.tokenizer().decode(
        output.outputs[0].token_ids, skip_special_tokens=True
    )
    as_ids = {"prompt_token_ids": output.prompt_token_ids}
    assert token_ids(llama, as_ids, n=2, max_tokens=3, ignore_eos=True, seed=1) == [
        c.token_ids for c in output.outputs
    ]
    assert llama.fast_generate([]) == []


def test_prompts_are_prefilled_once_and_finished_rows_make_room(llama, monkeypatch):
    shapes = record_forward_passes(llama, monkeypatch)
    monkeypatch.setattr(builtin, "MAX_ROWS", 3)  # fewer than a group
    prompts = [prompt for prompt in PROMPTS if len(prompt) > 1]
    lengths = [
        len(ids)
        for ids in token_ids(llama, prompts, n=4, max_tokens=30, stop_token_ids=[5, 6, 7], seed=0)
    ]
    assert sum(shape[1] for shape in shapes if shape[1] > 1) == sum(map(len, prompts))
    rows = [shape[0] for shape in shapes if shape[1] == 1]
    assert sum(rows) <= sum(lengths) * (
        1 if DEVICE.type == "cpu" else 1.25
    )  # A CPU looks after every token.
    assert max(rows) == 3
    assert len(rows) <= sum(rows) / 3 + max(lengths)  # The batch stays full until nothing waits.


@pytest.mark.parametrize("budget", [0, 100_000])
def test_the_cache_stays_within_its_budget(llama, monkeypatch, budget):
    expected = token_ids(llama, n=4, seed=3)
    sizes, grow = [], KVCache.grow
    monkeypatch.setattr(
        KVCache, "grow", lambda cache, pages: grow(cache, pages) or sizes.append(cache.nbytes)
    )
    monkeypatch.setattr(memory, "cache_bytes", lambda *_: budget)
    assert token_ids(llama, n=4, seed=3) == expected
    one_row = (1 + max(map(len, PROMPTS)) + 16) * 512
    assert budget / 2 < max(sizes) <= (budget or one_row)


@ENGINES
def test_seeds(folder_of, name):
    model = tiny.load(folder_of(name))
    state = torch.get_rng_state()
    seeded = token_ids(model, n=2, seed=5)
    assert torch.equal(state, torch.get_rng_state())
    assert len(set(map(tuple, seeded))) == 8
    assert (
        token_ids(model, PROMPTS[2], n=2, seed=5)
        == seeded[4:6]
        != token_ids(model, PROMPTS[2], n=2, seed=6)
    )

    unseeded = token_ids(model, ["same prompt"] * 2)
    assert unseeded[0] != unseeded[1]
    assert token_ids(model, ["same prompt"] * 2) != unseeded
    torch.set_rng_state(state)
    assert token_ids(model, ["same prompt"] * 2) == unseeded


@ENGINES
def test_stop_strings_and_tokens(folder_of, name):
    model = tiny.load(folder_of(name))
    params = {
        "prompts": "a",
        "max_tokens": 30,
        "seed": 0,
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
    (whole,) = completions(model, **params)
    stop = tiny.tokenizer().decode(whole.token_ids[10:13])
    start = whole.text.index(stop)

    (cut,) = completions(model, stop=["never!", stop], **params)
    assert (cut.text, cut.token_ids, cut.finish_reason, cut.stop_reason) == (
        whole.text[:start],
        whole.token_ids[:13],
        "stop",
        stop,
    )
    assert (
        completions(model, stop=stop, include_stop_str_in_output=True, **params)[0].text
        == whole.text[:start] + stop
    )

    token = whole.token_ids[6]
    end = whole.token_ids.index(token)
    (cut,) = completions(model, stop_token_ids=[token], **params)
    assert (cut.token_ids, cut.stop_reason) == (whole.token_ids[: end + 1], token)
    assert cut.text == tiny.tokenizer().decode(whole.token_ids[:end])


@ENGINES
def test_each_eos_id_ends_a_row(folder_of, name):
    model = tiny.load(folder_of(name))
    model.generation_config.eos_token_id = [9, 10]
    finished = [
        c
        for c in completions(model, n=16, max_tokens=60, temperature=3.0, seed=0)
        if c.finish_reason == "stop"
    ]
    assert {c.token_ids[-1] for c in finished} == {tiny.EOS, 9, 10}
    assert all(
        c.stop_reason is None and not {tiny.EOS, 9, 10} & set(c.token_ids[:-1]) for c in finished
    )


@ENGINES
def test_the_checkpoints_generation_settings_do_not_leak_in(folder_of, name):
    model = tiny.load(folder_of(name))
    expected = token_ids(model, seed=0)
    model.generation_config.update(repetition_penalty=5.0, suppress_tokens=[7, 8, 9])
    assert token_ids(model, seed=0) == expected
    assert model.generation_config.repetition_penalty == 5.0


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_the_context_limits_each_row(folder_of, name):
    model = tiny.load(folder_of(name))
    rows = completions(model, ["a" * 120, "b" * 100], max_tokens=None, ignore_eos=True)
    assert [(len(c.token_ids), c.finish_reason) for c in rows] == [(8, "length"), (28, "length")]


def test_a_prompt_that_starts_with_bos_gets_no_second_one(llama):
    from tokenizers.processors import TemplateProcessing

    backend = Policy.of(llama).tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tiny.BOS)])
    assert [output.prompt_token_ids for output in llama.fast_generate(["a", "<s>a"])] == [
        [tiny.BOS, 4]
    ] * 2


def test_a_broken_cache_is_caught_and_the_padded_engine_takes_over(
    llama, folder_of, monkeypatch, caplog
):
    expected = token_ids(tiny.load(folder_of()), seed=0)
    prefilling = KVCache.prefilling

    def misplaced(cache, prefills):
        return prefilling(cache, [each._replace(pages=[0, *each.pages[:-1]]) for each in prefills])

    monkeypatch.setattr(KVCache, "prefilling", misplaced)
    with pytest.raises(SelfCheckError, match="built-in engine's cache"):
        token_ids(llama, seed=0)
    monkeypatch.delenv("FASTGRPO_STRICT")
    assert token_ids(llama, seed=0) == token_ids(llama, seed=0) == expected
    assert caplog.text.count("Using transformers' generate instead") == 1


def test_first_use_under_inference_mode_does_not_spoil_training(llama):
    with torch.inference_mode():
        token_ids(llama)
    tiny.plain_logprobs(llama, [5, 6], [7, 8]).sum().backward()
    assert tiny.gradient(llama).norm() > 0


def test_logits_that_are_not_finite_are_named(llama):
    token_ids(llama)
    llama.get_output_embeddings().weight.data[3] = math.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        token_ids(llama)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["a", ""]}, "Prompt 1 is empty"),
        ({"prompts": "a" * 128}, "max_seq_length=128"),
        ({"prompts": {"prompt_token_ids": [999]}}, "outside the model's"),
        ({"prompts": [{"role": "user", "content": "a"}]}, "apply_chat_template"),
        (
            {"prompts": "a", "sampling_params": dataclasses.asdict(SamplingParams())},
            "Pass one SamplingParams",
        ),
        ({"prompts": "a", "lora_request": "out"}, "load_lora"),
    ],
)
def test_bad_input_is_named(llama, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        llama.fast_generate(**arguments)
