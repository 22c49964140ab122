"""What Unsloth's notebooks pass and import, beside the keywords that fastgrpo has settings for."""

import signal
import threading
import time

import pytest
import torch

from fastgrpo import (
    FastModel,
    check_python_modules,
    create_locked_down_function,
    execute_with_time_limit,
)
from tests import tiny

SECRET = 42


def test_the_keywords_that_tune_unsloth_change_nothing(folder_of, llama):
    loading = {
        "load_in_fp8": False,
        "load_in_16bit": True,
        "load_in_4bit": None,
        "rope_scaling": None,
        "fix_tokenizer": True,
        "random_state": 1,
        "use_exact_model_name": True,
        "unsloth_vllm_standby": True,
        "unsloth_tiled_mlp": True,
        "float8_kv_cache": False,
        "disable_log_stats": False,
        "qat_scheme": None,
        "offload_embedding": True,
    }
    model = tiny.load(
        folder_of(),
        {"max_seq_length": 99, "temporary_location": "x", "qat_scheme": None},
        **loading,
    )
    assert torch.equal(*(tiny.plain_logprobs(each, (5, 6), (7, 8)) for each in (model, llama)))


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        (
            {"load_in_fp8": True},
            ValueError,
            "does not implement load_in_fp8=True. Pass load_in_4bit=True",
        ),
        ({"qat_scheme": "int4"}, ValueError, "does not implement qat_scheme='int4'. Leave it out"),
        (
            {"load_in_4bit": True, "load_in_16bit": True},
            ValueError,
            "load_in_4bit and load_in_16bit exclude",
        ),
        (
            {"offload_embeddings": True},
            TypeError,
            "transformers knows 'offload_embeddings'. Did you mean 'offload_em",
        ),
        (
            {"lora": {"finetune_vision_layer": True}},
            TypeError,
            "PEFT knows .* Did you mean 'finetune_vision_layers'",
        ),
        ({"lora": {"next_years": 1}}, TypeError, "PEFT knows 'next_years'. Leave it out"),
    ],
)
def test_a_keyword_that_cannot_be_followed_is_named_with_the_way_out(
    folder_of, keywords, kind, message
):
    with pytest.raises(kind, match=message):
        tiny.load(folder_of(), **keywords)


@pytest.mark.parametrize(
    ("name", "keywords", "notice"),
    [
        (
            "qwen2",
            {"offload_embedding": True},
            "no effect, since the output layer has the same weights",
        ),
        (
            "llama",
            {"offload_embedding": True, "full_finetuning": True},
            "no effect, since full_finetuning trains",
        ),
        ("llama", {"float8_kv_cache": True}, "float8_kv_cache has no effect"),
    ],
)
def test_a_keyword_that_saves_no_memory_here_says_so(folder_of, caplog, name, keywords, notice):
    FastModel.from_pretrained(folder_of(name), 64, load_in_4bit=False, **keywords)
    assert notice in caplog.text


def test_a_call_within_its_time_limit_returns_raises_and_changes_its_arguments():
    @execute_with_time_limit(30)
    def play(board, move):
        board.append(1 / move)
        return len(board)

    assert (play(board := [], move=2), board, play.__name__) == (1, [0.5], "play")
    with pytest.raises(ZeroDivisionError):
        play([], 0)
    with pytest.raises(ValueError, match=r"as in @execute_with_time_limit\(2\)"):
        execute_with_time_limit(play)


def test_an_endless_loop_raises_a_timeout_and_is_ended():
    ended = threading.Event()

    @execute_with_time_limit(0.05)
    def spin():
        try:
            while True:
                time.sleep(0.001)
        finally:
            ended.set()

    with pytest.raises(TimeoutError):
        spin()
    assert ended.wait(30)


@pytest.mark.parametrize(
    ("source", "is_standard", "others"),
    [
        ("def f():\n    import os.path\n    from math import pi", True, []),
        ("import math, numpy as np\nfrom torch.nn import Linear", False, ["numpy", "torch"]),
        ("from . import secrets", False, []),
        ("text = 'import numpy'", True, []),
    ],
)
def test_imports_are_found_without_running_anything(source, is_standard, others):
    verdict, found = check_python_modules(f"raise SystemExit\n{source}")
    assert (verdict, found["non_stdlib"], "error" in found) == (is_standard, others, False)


@pytest.mark.parametrize("source", ["def f(:", "x = 1\0", "(" * 999, None])
def test_what_is_not_python_gets_an_error(source):
    verdict, found = check_python_modules(source)
    assert (verdict, bool(found["error"])) == (False, True)


def test_a_function_from_text_sees_its_own_names_and_not_the_callers():
    factorial = create_locked_down_function(
        "def f(n):\n    import math\n    return n * f(n - 1) if n else math.floor(1.5)"
    )
    assert factorial(4) == 24
    with pytest.raises(NameError, match="SECRET"):
        create_locked_down_function("def f():\n    return SECRET")()
    for source in ("x = 1", "def f(): pass\ndef g(): pass", "import os\ndef f(): pass"):
        with pytest.raises(ValueError, match="one function and nothing else"):
            create_locked_down_function(source)


def test_a_function_from_text_runs_nothing_early_and_keeps_nothing():
    create_locked_down_function("def f(x=1 / 0): pass")
    count = create_locked_down_function(
        "def f(seen=[]):\n    global n\n    n = globals().get('n', 0) + 1\n"
        "    seen.append(1)\n    return n, len(seen)"
    )
    assert [count(), count()] == [(1, 1), (1, 1)]


@pytest.mark.parametrize(
    "endless",
    [
        "9**9**9",
        "import re; re.match('(a+)+b', 'a' * 99)",
        "while 1:\n try: 9**9**9\n except Exception: pass",
    ],
)
def test_a_time_limit_stops_compiled_code_and_an_outer_one_still_holds(endless):
    @execute_with_time_limit(1)
    def twice():
        with pytest.raises(TimeoutError, match=r"0\.1 seconds"):
            execute_with_time_limit(0.1)(exec)(endless)
        exec(endless)

    with pytest.raises(TimeoutError, match="within 1 seconds"):
        twice()
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_keywords_for_saving(llama, tmp_path):
    llama.save_pretrained_merged(tmp_path, maximum_memory_usage=0.5, temporary_location="x")
    assert (tmp_path / "model.safetensors").exists()
    with pytest.raises(
        TypeError, match=r"does not implement 'save_metod'\. Did you mean 'save_method'"
    ):
        llama.save_pretrained_merged(tmp_path, save_metod="lora")
