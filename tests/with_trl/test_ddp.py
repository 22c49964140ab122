import pytest
import torch

from tests import tiny
from tests.ranks import launch
from tests.with_trl.runs import need


def on_two_ranks(source, folder, *cases, **variables):
    """The first rank's results for each case, patched and not."""
    need("rollout_func")
    launch.run("torchrun", "-m", "tests.with_trl.two_ranks", source, folder, *cases, **variables)
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    for case, (ours, theirs) in first.items():
        assert torch.equal(ours["move"], second[case][0]["move"])
        assert ours["packed"] > 0
        if theirs:
            assert tiny.distance(ours["move"], theirs["move"]) < 1e-3, case
            assert ours["loss"] + ours["eval"] == pytest.approx(
                theirs["loss"] + theirs["eval"], rel=2e-3, abs=1e-5
            ), case
        assert len(ours["eval"]) == 2
        if "resumed" in case:
            assert [
                path.parent.name for path in folder.glob(f"True/{case}/*/trainer_state.json")
            ] == ["checkpoint-2"]
    return {case: ours for case, (ours, _) in first.items()}


@pytest.mark.slow
@pytest.mark.newest
def test_two_ranks_with_different_free_memory_give_trls_update(folder_of, tmp_path):
    results = on_two_ranks(
        folder_of(), tmp_path, "ddp-lora", "ddp-lora-sampled", "ddp-lora-resumed"
    )
    assert results["ddp-lora"]["kind"] == ("DistributedDataParallel", 2)
    assert results["ddp-lora-sampled"]["engines"] == {"BuiltinEngine"}
