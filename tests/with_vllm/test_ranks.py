import torch

from tests.ranks import launch


def test_each_rank_has_its_own_engine_and_seed(wide, tmp_path):
    launch.run("torchrun", "-m", "tests.with_vllm.two_ranks", wide(), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["move"].any()
    assert torch.equal(first["move"], second["move"])
    assert first["completions"] != second["completions"]
    assert all(entry["sampling/sampling_logp_difference/max"] < 1e-3 for entry in first["logs"])
