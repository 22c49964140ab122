import itertools
import math
import random
from statistics import pvariance

import pytest
import torch

from fastgrpo import GRPOConfig
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.settings import job_file
from fastgrpo.training.downsampling import most_varied
from tests import tiny
from tests.training.runs import fixed_rollouts, logs, make_trainer, moved


def group(rewards):
    return ScoredGroup([], torch.tensor(rewards, dtype=torch.float64), {}, [])


def test_no_other_choice_varies_more():
    generator = random.Random(0)
    for _ in range(200):
        rewards = [generator.choice([0, 0, 1, generator.random()]) for _ in range(7)]
        count = generator.randint(2, 7)
        chosen = most_varied(group(rewards), count)
        assert len(set(chosen)) == count
        best = max(map(pvariance, itertools.combinations(rewards, count)))
        assert pvariance([rewards[member] for member in chosen]) == pytest.approx(best)


def test_a_completion_without_a_reward_is_chosen_last():
    assert most_varied(group([math.nan, 0.5, 1, math.nan, 0]), 2) == [2, 4]
    assert most_varied(group([math.nan, math.nan, 1, math.nan, 0]), 3) == [0, 2, 4]


def test_the_update_is_that_of_a_run_that_sampled_only_the_best_and_the_worst(folder_of, tmp_path):
    def score(ids):
        return sum(ids) / 100

    def reward(completion_ids, **_):
        return list(map(score, completion_ids))

    def extremes(prompts, trainer):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer.args, "num_generations", 6)
            wide = fixed_rollouts([p for p in prompts[::2] for _ in range(6)], trainer)
        places = []
        for start in range(0, len(prompts) * 3, 6):
            ranked = sorted(range(start, start + 6), key=lambda n: score(wide["completion_ids"][n]))
            places += [ranked[0], ranked[-1]]
        return {name: [values[place] for place in places] for name, values in wide.items()}

    def trainer(name, rollouts, **settings):
        arguments = {"trainer": {"rollout_func": rollouts}, "beta": 0.1}
        return make_trainer(
            tiny.load(folder_of()), tmp_path / name, reward, **arguments, **settings
        )

    wide = {"num_generations": 6, "per_device_train_batch_size": 12}
    ours = trainer("ours", fixed_rollouts, **wide, num_generations_trained=2)
    narrow = trainer("narrow", extremes, num_generations=2, per_device_train_batch_size=4)
    assert tiny.distance(moved(ours), moved(narrow)) < 1e-5

    everything = trainer("all", fixed_rollouts, **wide)
    everything.train()
    assert logs(ours)[0]["reward"] == logs(everything)[0]["reward"] != logs(narrow)[0]["reward"]


def test_more_than_are_sampled_is_refused():
    with pytest.raises(ValueError, match="num_generations_trained=9 is more than the 8"):
        GRPOConfig(num_generations_trained=9)


@pytest.mark.parametrize(
    ("settings", "trained"),
    [({}, 4), ({"num_generations": 2}, 2), ({"num_generations_trained": 6}, 6)],
)
def test_the_fast_recipe_trains_on_half_of_each_group(settings, trained):
    assert GRPOConfig(recipe="fast", **settings).num_generations_trained == trained


def test_a_released_job_with_the_fast_recipe_goes_on_as_it_began():
    config = GRPOConfig(**job_file.converted({"recipe": "fast"}))
    assert (config.learning_rate, config.max_staleness) == (5e-4, 7)
    assert (config.per_device_train_batch_size, config.num_generations_trained) == (8, None)
