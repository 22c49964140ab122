import json
import re

import pytest
import torch
import transformers

from fastgrpo import FastModel, GRPOConfig
from fastgrpo.patches import launch as launched
from tests import tiny
from tests.ranks import launch, scenes


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(folder_of, tmp_path):
    """One test, since ranks are slow to start."""
    launch.run("torchrun", "-m", "tests.ranks.scenes", folder_of(), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    for name in scenes.UPDATES:
        alone = scenes.update(name, folder_of(), tmp_path / "alone")
        assert (first[name]["wrapper"], first[name]["ranks"], alone["ranks"]) == (
            "DistributedDataParallel",
            2,
            1,
        )
        assert torch.equal(first[name]["move"], second[name]["move"]), name
        assert tiny.distance(first[name]["move"], alone["move"].cpu()) < 1e-4, name
        pairs = zip(
            [*second[name]["logs"], second[name]["evaluation"]],
            [*alone["logs"], alone["evaluation"]],
            strict=True,
        )
        for ours, expected in pairs:
            assert ours.keys() == expected.keys()
            for key in (key for key in expected if not re.search("time|second|memory", key)):
                assert ours[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-4), (name, key)
    assert first["uneven-micro-batches"]["passes"] != second["uneven-micro-batches"]["passes"]
    assert first["an-idle-rank"]["passes"] > second["an-idle-rank"]["passes"] == 0

    # Both ranks have the same prompt, and their own seeds.
    assert len(first["completions"][0]) == 8
    assert first["completions"][0] != second["completions"][0]
    assert torch.equal(first["resumed"], first["unbroken"])
    assert torch.equal(second["after-failure"], first["unbroken"])

    assert torch.equal(first["game"][0], second["game"][0])
    assert (bool(first["game"][0].any()), first["game"][1]) == (True, 3)

    assert torch.equal(first["agent"][0], second["agent"][0])
    assert (bool(first["agent"][0].any()), first["agent"][1]) == (True, 2)

    assert torch.equal(first["hinted"][0], second["hinted"][0])
    assert first["hinted"][1] == second["hinted"][1] < 0.75

    assert torch.equal(first["steered"][0], second["steered"][0])
    assert first["steered"][1] == second["steered"][1]
    assert "the reward fell" in first["steered"][1][0]
    assert (tmp_path / "steered/checkpoint-7").is_dir()

    ahead, resumed = first["ahead"], first["ahead-resumed"]
    assert torch.equal(ahead["weights"], second["ahead"]["weights"])
    assert not ahead["sampled"] & second["ahead"]["sampled"]
    assert max(entry["staleness/max"] for entry in ahead["logs"]) in (1, 2)
    rows = [number for batch in ahead["trained"][:3] + resumed["trained"] for number in batch]
    assert len(set(rows)) == len(rows) == 20
    assert not any(number % 2 for number in rows)

    trained, _ = FastModel.from_pretrained(
        tmp_path / "unbroken", load_in_4bit=False, device_map="cpu"
    )
    assert torch.equal(tiny.trainable(trained), first["unbroken"])
    merged, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").float(),
        torch.tensor([[5, 9, 7]]),
    )
    assert tiny.distance(merged(ids).logits, trained(ids).logits) < 5e-3

    assert second["raised"].startswith(
        "RewardError: Reward function 'Spy' raised KeyError: 'the key'"
    )
    assert first["raised"] == f"RankError: Rank 1 stopped the run, with {second['raised']}"
    assert second["signalled"] == "Terminated: 143"
    assert first["signalled"].endswith("Terminated: 143")
    assert (tmp_path / "signalled/checkpoint-2").is_dir()


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("launcher", ["accelerate", "mpirun"])
def test_the_command_trains_and_a_failure_on_one_rank_ends_both(folder_of, tmp_path, launcher):
    (tmp_path / "data.csv").write_text("prompt\n" + "".join(f"q{number}\n" for number in range(9)))
    (tmp_path / "mine.py").write_text(
        "import os\n"
        "def judge(completion_ids, trainer_state, **_):\n"
        "    assert (os.environ['RANK'], trainer_state.global_step) != ('1', 2), 'the judge is down'\n"
        "    return [float(os.environ['RANK']) + index % 2 for index in range(len(completion_ids))]\n"
    )
    process = launch.start(
        launcher,
        "-m",
        "fastgrpo",
        "train",
        "--model",
        folder_of(),
        "--data",
        tmp_path / "data.csv",
        "--max-steps",
        5,
        "--reward",
        f"{tmp_path}/mine.py:judge",
        "--max-completion-length",
        8,
        "--output-dir",
        tmp_path / "out",
    )
    output = launch.finish(process)
    assert process.returncode
    assert "the judge is down" in output
    assert output.count("Memory plan") == output.count("Model: ") == 1
    state = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())
    assert [entry["reward"] for entry in state["log_history"]] == [
        1.0,
        1.0,
    ]  # The ranks' own are 0.5 and 1.5.


@pytest.mark.slow
@pytest.mark.newest
def test_the_tldr_example(tmp_path):
    posts = [
        f"POST: My {pet} has hidden my keys again, and I was late for work.\n\nTL;DR:"
        for pet in ("cat", "dog")
    ]
    (tmp_path / "posts.json").write_text(json.dumps([{"prompt": post} for post in posts]))
    output = launch.run(
        "mpirun",
        "examples/tldr.py",
        "--data",
        tmp_path / "posts.json",
        "--steps=2",
        "--output-dir",
        tmp_path,
    )
    assert "on each of 2 ranks" in output
    state = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert all(
        entry["grad_norm"] > 0 > entry["rewards/about_ten_words/mean"]
        for entry in state["log_history"]
    )


def test_mpiruns_variables_choose_the_gpu(monkeypatch):
    ranks = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    monkeypatch.setattr(
        "os.environ", {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
    )
    assert (
        launched.rank(),
        launched.world_size(),
        launched.local_rank(),
        launched.local_size(),
    ) == (3, 4, 1, 2)


@pytest.mark.parametrize("name", ["deepspeed", "fsdp"])
def test_sharding_is_refused_with_the_route_that_works(monkeypatch, name):
    route = r"fastgrpo\.patch\(\) and use TRL's GRPOTrainer"
    with pytest.raises(ValueError, match=route):
        GRPOConfig(output_dir="out", **{name: "full_shard"})
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(ValueError, match=route):
        GRPOConfig(output_dir="out")
