from itertools import chain

from fastgrpo.policy.policy import Policy
from tests.episodes.stage import Countdown
from tests.training.runs import Trained, logs, make_trainer, numbered, row, vowels
from tests.training.test_sampling_ahead import UNEVEN, AtEachStep


def test_unfinished_requests_go_on_across_updates(served, tmp_path):
    trained, unfinished = Trained(), AtEachStep(lambda: len(trainer._rollouts._source.engine.rows))
    extra = {"advantage_func": trained, "callbacks": [unfinished]}
    settings = UNEVEN | {
        "max_staleness": 2,
        "max_steps": 5,
        "shuffle_dataset": False,
        "max_completion_length": 24,
    }
    trainer = make_trainer(served, tmp_path, [vowels, row], numbered(30), extra, **settings)
    trainer.train()
    assert Policy.of(served).uses_vllm
    assert any(unfinished.values)
    assert sorted(chain(*trained.rows)) == list(range(10))
    assert 1 <= max(entry["staleness/max"] for entry in logs(trainer)) <= 2
    # The weights hardly move, so a log-prob that belonged to another token would stand out.
    scored = [
        entry for entry in logs(trainer) if entry["frac_reward_zero_std"] < 1
    ]  # Flat groups skip the model.
    assert max(entry["sampling/drift"] for entry in scored) < 1e-2


def test_a_game_of_several_turns(served, tmp_path):
    settings = {"max_turns": 2, "max_turn_length": 4, "max_completion_length": 30, "max_steps": 1}
    trainer = make_trainer(served, tmp_path, None, trainer={"environment": Countdown}, **settings)
    trainer.train()
    assert Policy.of(served).uses_vllm
    assert (logs(trainer)[0]["episodes/turns"], logs(trainer)[0]["episodes/errors"]) == (2, 0)
    assert logs(trainer)[0]["sampling/sampling_logp_difference/mean"] < 0.05
