"""Under DeepSpeed, patched TRL moves the weights as unpatched TRL does."""

import pytest

from tests.with_trl.test_ddp import on_two_ranks


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["qwen2", "gemma2"], ids=["tied", "capped"])
def test_the_update_and_the_evaluation(folder_of, tmp_path, name, stage):
    ways = (
        ["whole", "whole-resumed", "lora-checkpointed"]
        if name == "gemma2"
        else ["lora", "whole-checkpointed", "whole-sampled"]
    )
    cases = [f"zero{stage}-{way}" for way in ways]
    for case, result in on_two_ranks(
        folder_of(name), tmp_path, *cases, DS_ACCELERATOR="cpu"
    ).items():
        assert result["kind"] == ("DeepSpeedEngine", 2)
        assert result["partitioned_heads"] == {stage == 3}
        assert result["engines"] == ({"BuiltinEngine"} if case == "zero2-whole-sampled" else set())
        for notice in (
            "the model's own layers run, since ZeRO-3",
            "TRL's own generation runs, since ZeRO-3",
        ):
            assert (notice in result["notices"]) == (stage == 3)
