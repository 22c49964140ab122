"""The batch has an advantage and a weight for each token, and any number of sequences an episode."""

from dataclasses import replace

import pytest
import torch

from fastgrpo import GRPOConfig
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.types import Prompt, SampledSequence, Trajectory
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.scoring import Scorer
from fastgrpo.training.batch import make_batch
from fastgrpo.training.learner import Learner
from fastgrpo.training.losses import PolicyLoss
from fastgrpo.training.preparing import as_step
from tests import tiny

PROMPT = (5, 6, 7)
COMPLETIONS = [(8, 9, 10, 11, 12), (13, 14), (15, 16, 17)]
REWARDS = torch.tensor([1.0, 0.0, 0.25], dtype=torch.float64)


def sequence(prompt_ids, ids):
    return SampledSequence(prompt_ids, ids, (True,) * len(ids), None, (0,) * len(ids))


def group(episodes):
    trajectories = [Trajectory(Prompt("", PROMPT, {}), [], [], each, False) for each in episodes]
    return ScoredGroup(trajectories, REWARDS, {"reward": REWARDS}, [{}] * 3)


def whole_episodes():
    return group([[sequence(PROMPT, ids)] for ids in COMPLETIONS])


def gradient(model, scored, folder, change=lambda batch: batch, loss_func=None, **settings):
    args = GRPOConfig(output_dir=str(folder), max_completion_length=8, **settings)
    learner = Learner(Scorer(Policy.of(model)))
    loss = PolicyLoss(args, Reference(model), loss_func)
    batch = change(make_batch([scored], args, torch.ones(1, dtype=torch.float64)))
    learner.run(as_step(batch, learner, loss), loss)
    return tiny.gradient(model)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_an_episode_weighs_the_same_in_one_sequence_or_in_two(llama, tmp_path, loss_type):
    first, *others = COMPLETIONS
    halves = [sequence(PROMPT, first[:2]), sequence(PROMPT + first[:2], first[2:])]
    split = group([halves, *([sequence(PROMPT, ids)] for ids in others)])
    expected = gradient(llama, whole_episodes(), tmp_path, loss_type=loss_type)
    assert tiny.distance(gradient(llama, split, tmp_path, loss_type=loss_type), expected) < 1e-5


@pytest.mark.parametrize(
    "loss_func", [None, lambda logprobs, advantages, **_: -advantages * logprobs]
)
def test_each_token_is_pulled_by_its_own_advantage(llama, tmp_path, loss_func):
    advantages = [tuple(token / 4 - 3 for token in ids) for ids in COMPLETIONS]

    def with_own_advantages(batch):
        pairs = zip(batch.samples, advantages, strict=True)
        return replace(batch, samples=[replace(each, advantages=own) for each, own in pairs])

    found = gradient(llama, whole_episodes(), tmp_path, with_own_advantages, loss_func)
    for ids, own in zip(COMPLETIONS, advantages, strict=True):
        logprobs = tiny.plain_logprobs(llama, PROMPT, ids)
        (-logprobs @ logprobs.new_tensor(own) / 10).backward()
    assert tiny.distance(found, tiny.gradient(llama)) < 1e-4
