"""`loss_func` and `advantage_func`, and the overrides that they stand in for."""

import copy

import pytest
import torch

from fastgrpo import GRPOConfig, GRPOTrainer
from tests import tiny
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

FIXED = {"rollout_func": fixed_rollouts}


def test_both_functions_give_the_gradient_of_plain_torch(llama, tmp_path):
    def loss(logprobs, advantages, mask, **_):
        """It has a term for the whole sequence, and a gradient where the advantage is 0."""
        return -(advantages + 0.5) * logprobs + 0.01 * (logprobs * mask).sum(1, keepdim=True) ** 2

    def advantages(rewards, rewards_by_name, lengths, **_):
        assert torch.equal(rewards, 2 * rewards_by_name["Spy"])
        return (rewards - rewards.amax(1, keepdim=True)) / lengths

    twin, spy = copy.deepcopy(llama), Spy(checksum)
    own = FIXED | {"loss_func": loss, "advantage_func": advantages}
    trainer = make_trainer(
        llama, tmp_path, spy, trainer=own, max_steps=1, max_tokens_per_batch=40, reward_weights=[2]
    )
    move, (call,) = moved(trainer), spy.calls

    rewards, total = 2 * torch.tensor(checksum(**call)), 0
    for index, ids in enumerate(call["completion_ids"]):
        advantage = (rewards[index] - rewards.view(-1, 4)[index // 4].max()).item() / len(ids)
        logprobs = tiny.plain_logprobs(twin, tiny.tokenizer().encode(call["prompts"][index]), ids)
        total += (-(advantage + 0.5) * logprobs + 0.01 * logprobs.sum() ** 2).sum()
    total = total / sum(map(len, call["completion_ids"]))
    total.backward()
    assert tiny.distance(move, -SETTINGS["learning_rate"] * tiny.gradient(twin)) < 1e-4
    assert logs(trainer)[0]["loss"] == pytest.approx(total.item(), rel=1e-3)
    assert not any("clip_ratio" in name for name in logs(trainer)[0])


def test_the_default_objective_written_by_hand_trains_and_evaluates_alike(folder_of, tmp_path):
    def clipped(logprobs, old_logprobs, ref_logprobs, advantages, **_):
        assert ref_logprobs.shape == logprobs.shape
        ratio = (logprobs - old_logprobs).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.98, 1.02) * advantages)

    def centred(rewards, **_):
        return rewards - rewards.nanmean(1, keepdim=True)

    def run(own, **settings):
        trainer = make_trainer(
            tiny.load(folder_of()),
            tmp_path,
            vowels,
            trainer=own,
            beta=0.1,
            num_iterations=2,
            **settings,
        )
        return moved(trainer), trainer.evaluate(UNSEEN[:2])["eval_loss"]

    ours = run({"loss_func": clipped, "advantage_func": centred})
    expected = run({}, epsilon=0.02, scale_rewards="none")
    assert tiny.distance(ours[0], expected[0]) < 1e-4
    assert ours[1] == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (
            {"loss_func": lambda logprobs, **_: logprobs.mean()},
            r"loss_func returned the shape \(\).*`logprobs`",
        ),
        ({"loss_func": lambda old_logprobs, **_: old_logprobs}, "has no gradient"),
        (
            {"advantage_func": lambda rewards, **_: rewards.tolist()},
            r"advantage_func returned a list.*\(2, 4\)",
        ),
        ({"advantage_func": lambda rewards, **_: (rewards + 1) / 0}, "infinite"),
    ],
)
def test_a_wrong_result_is_named(llama, tmp_path, own, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(llama, tmp_path, trainer=FIXED | own).train()


def test_a_dry_run_blames_advantages_that_are_all_zero(llama, tmp_path, capsys):
    make_trainer(
        llama, tmp_path, trainer=FIXED | {"advantage_func": lambda rewards, **_: 0 * rewards}
    ).dry_run()
    assert "advantage_func gives every completion 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["compute_loss", "_compute_loss", "_generate_and_score_completions"]
)
def test_an_override_that_would_never_run_is_refused_by_name(llama, tmp_path, name):
    args = GRPOConfig(output_dir=str(tmp_path), **SETTINGS)
    with pytest.raises(TypeError, match=f"Mine overrides {name}, .*Pass (loss|advantage)_func"):
        type("Mine", (GRPOTrainer,), {name: lambda *_: None})(llama, vowels, args, ROWS)
    trainer = type("Plain", (GRPOTrainer,), {})(llama, vowels, args, ROWS)
    setattr(trainer, name, lambda *_: None)
    with pytest.raises(TypeError, match=f"overrides {name}"):
        trainer.train()
