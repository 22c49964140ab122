"""TRL 0.14 under ZeRO-3 trains and evaluates with the shims, and fails without any one of them."""

from importlib import metadata

import pytest

from tests.ranks import launch

FAULTS = {
    "GRPOTrainer's evaluation step": "'list' object has no attribute 'get'",
    "ZeRO-3's hooks on a bare model": "'Qwen2ForCausalLM' object has no attribute 'optimizer'",
}
if metadata.version("deepspeed") != "0.16.3":
    FAULTS = {"DeepSpeed's renamed method": "object has no attribute '_register_hooks_recursively'"}


@pytest.mark.parametrize("left_out", [None, *FAULTS])
def test_the_shims(folder_of, tmp_path, left_out):
    arguments = [
        "tests.with_deepspeed.first_release",
        folder_of("qwen2"),
        tmp_path,
        *filter(None, [left_out]),
    ]
    process = launch.start("torchrun", "-m", *arguments, DS_ACCELERATOR="cpu")
    output = launch.finish(process)
    assert bool(process.returncode) == bool(left_out), output[-6000:]
    assert FAULTS.get(left_out, "TRL's own code runs this trainer") in output, output[-6000:]
