"""Text games, on the real engines unless a test says what the model writes."""

import itertools
import threading
import time

import pytest
import torch

from fastgrpo import SamplingParams, evaluate
from fastgrpo.engine.decoder import Decoder
from fastgrpo.engine.runner import Runner
from fastgrpo.episodes.games import Game
from fastgrpo.episodes.running import Episodes
from fastgrpo.policy.engines import AutoEngine
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from tests import tiny
from tests.episodes import stage
from tests.episodes.stage import ROWS, Countdown, by_turn, lengths, trainer_for
from tests.training.runs import RESUMABLE, Spy, logs, moved

SHORT = {"max_turn_length": 5, "vllm_importance_sampling_correction": True}


class Eight(Countdown):
    turns = 8

    def step(self, text):
        time.sleep(0.03 * (len(text) % 2))  # Some turns begin later than others.
        return super().step(text)


def play(model, count=2, n=3, after_step=lambda engine: None, temperature=1.5):
    policy = Policy.of(model.eval())
    task = Game(Eight, policy, {}, EpisodeSettings(max_turn_length=6))
    params = SamplingParams(
        n=n, max_tokens=None, stop_token_ids=[3, *range(5, 40, 7)], temperature=temperature, seed=0
    )
    with AutoEngine(policy) as engine:
        episodes = Episodes(engine, task)
        groups = episodes.start([task.prompt(f"q{number}", {}) for number in range(count)], params)
        while not all(map(all, groups)):
            episodes.step()
            after_step(engine)
    return [*itertools.chain(*groups)]


def assert_sampled_by(model, trajectories, temperature=1.5):
    for trajectory in trajectories:
        [each] = trajectory.sequences
        expected = (
            tiny.plain_logprobs(model, each.prompt_ids, each.completion_ids, temperature)
            .detach()
            .cpu()
        )
        mask = list(each.mask)
        torch.testing.assert_close(
            torch.tensor(each.logprobs)[mask], expected[mask], rtol=0, atol=2e-4
        )
        assert trajectory.turns == 8
        assert len(each.versions) == len(mask)


@pytest.fixture
def roomy(folder_of):
    return lambda name="llama": tiny.load(
        folder_of(name, max_position_embeddings=256), max_seq_length=256
    )


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2", "bloom"])
def test_later_turns_have_the_log_probs_of_a_plain_forward_pass(roomy, name):
    model = roomy(name)
    trajectories = play(model)
    assert len({each.sequences[0].mask for each in trajectories}) > 3
    assert_sampled_by(model, trajectories)


def test_episodes_that_are_alike_share_their_cache_and_stay_right(roomy):
    model = roomy()
    assert_sampled_by(model, play(model, n=6, temperature=0.2), 0.2)


def test_an_episode_ends_the_same_if_its_cache_is_lost(roomy, monkeypatch):
    model, steps = roomy(), itertools.count()
    expected = [each.completion_ids for each in play(model)]
    released = play(model, after_step=lambda engine: next(steps) % 7 or engine.release())
    monkeypatch.setattr(Runner, "most_pages", lambda *_: 300)  # for two of the six episodes
    assert [[each.completion_ids for each in run] for run in (released, play(model))] == [
        expected
    ] * 2


def test_each_token_of_an_eight_turn_episode_goes_through_the_model_about_once(roomy, monkeypatch):
    model, tokens, prefill, run = roomy(), [], Runner.prefill, Decoder.run
    play(model, 1, 1)  # The self-checks run the model too.

    def prefilling(runner, prefills):
        tokens.extend(len(each.ids) - each.start for each in prefills)
        return prefill(runner, prefills)

    monkeypatch.setattr(Runner, "prefill", prefilling)
    monkeypatch.setattr(
        Decoder,
        "run",
        lambda d, batch: tokens.append(len(batch.inputs) * batch.count) or run(d, batch),
    )
    (episode,) = play(model, 1, 1)
    length = len(episode.prompt.token_ids + episode.completion_ids)
    assert length - 1 <= sum(tokens) <= 1.1 * length


def test_the_gradient_is_that_of_the_models_own_tokens(model, tmp_path):
    """Plain autograd on each whole episode, with the mask found again from the text."""
    spy, agent = Spy(lambda completions, **_: [None] * len(completions)), {"environment": Countdown}
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    trainer = trainer_for(model, tmp_path, spy, agent=agent, scale_rewards="none", **SHORT)
    actual, (seen,), tokenizer = moved(trainer), spy.calls, stage.tokenizer()
    model.load_state_dict(before)
    rewards = torch.tensor([sum(map(len, game.moves)) / 10 for game in seen["environments"]]).view(
        -1, 4
    )
    advantages, total, count = (rewards - rewards.mean(1, keepdim=True)).flatten(), 0, 0
    for prompt, ids, advantage in zip(
        seen["prompts"], seen["completion_ids"], advantages.tolist(), strict=True
    ):
        own = torch.ones(len(ids), dtype=torch.bool)
        for left in (2, 1):
            reply = tokenizer.encode(
                f"\n<|im_start|>user\n{left} left<|im_end|>\n<|im_start|>assistant\n"
            )
            start = next(i for i in range(len(ids)) if ids[i : i + len(reply)] == reply)
            own[start : start + len(reply)] = False
            own[start - 1] = (
                start < 6 or not own[start - 6 : start].all()
            )  # After five tokens, the end was forced.
        text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        total, count = (
            total
            + advantage * tiny.plain_logprobs(model, tokenizer.encode(text), ids).cpu()[own].sum(),
            count + own.sum(),
        )
    (total / count).backward()
    assert tiny.distance(actual, 0.05 * tiny.gradient(model)) < 1e-3
    assert logs(trainer)[0]["rewards/environment/mean"] == pytest.approx(rewards.mean().item())
    assert logs(trainer)[0]["completions/clipped_ratio"] == 0


def test_a_group_shares_its_seed_and_no_other_group_does(model, tmp_path, says):
    says(by_turn("<think>no</think> go", "<think>never ends"))
    spy, rows = Spy(lengths), [{"colour": "red"}] * 2
    trainer = trainer_for(
        model, tmp_path, spy, rows, agent={"environment": Countdown}, max_steps=2, max_turns=2
    )
    trainer.train()
    trainer.evaluate(rows)
    games = [game for each in spy.calls for game in each["environments"]]
    assert len(set(games)) == len(games) == 24
    assert [len(list(run)) for _, run in itertools.groupby(game.seed for game in games)] == [4] * 6
    assert len({game.seed for game in games}) == 6
    assert all(
        (game.moves, game.row["colour"], game.is_closed) == (["go", ""], "red", True)
        for game in games
    )
    assert spy.calls[0]["prompts"][0] == [
        {"role": "user", "content": f" Game {games[0].seed % 1000}."}
    ]
    assert [message["role"] for message in spy.calls[0]["completions"][0]] == [
        "assistant",
        "user",
        "assistant",
    ]


def test_a_resumed_run_plays_the_same_games(folder, tmp_path):
    def run(name, resume=None):
        model, agent = tiny.load(folder, max_seq_length=256), {"environment": Countdown}
        trainer_for(
            model, tmp_path / name, None, None, agent=agent, **RESUMABLE | SHORT | {"max_steps": 3}
        ).train(resume)
        return tiny.trainable(model)

    assert tiny.distance(run("unbroken"), run("resumed", tmp_path / "unbroken/checkpoint-1")) < 1e-4


def test_sampling_ahead_works_with_games(model, tmp_path):
    spy = Spy(lengths)
    settings = {"max_staleness": 2, "max_steps": 4} | SHORT
    trainer = trainer_for(
        model, tmp_path, spy, agent={"environment": Eight}, max_turns=3, **settings
    )
    assert moved(trainer).any()
    assert max(log["staleness"] for log in logs(trainer)) > 0
    assert max(log["sampling/sampling_logp_difference/mean"] for log in logs(trainer)) < 0.2
    seeds = [game.seed for each in spy.calls for game in each["environments"]]
    assert {seeds.count(seed) for seed in seeds} == {4}


class Gym:
    def reset(self, seed=None, options=None):
        assert seed == 7
        return "<|im_start|>", {}

    async def step(self, action):
        return "<|im_end|>", 0.5, False, action == "stop", {}


def test_gymnasiums_values_and_text_that_spells_a_token(model, says):
    says(lambda context, _: ("stop" if "go" in context else "go") + stage.END)
    spy = Spy(lambda completions, **_: [0.0] * len(completions))
    result = evaluate(model, spy, [{"prompt": "Play.", "seed": "7"}], environment=Gym)
    assert result.adapter["rewards/environment"].value == 1
    assert spy.calls[0]["completion_ids"][0].count(stage.tokenizer().eos_token_id) == 3
    task = Game(Gym, Policy.of(model), {}, EpisodeSettings())
    with AutoEngine(Policy.of(model)) as engine:
        episodes = Episodes(engine, task)
        [group] = episodes.start([task.prompt("Play.", {"seed": 7})], SamplingParams(max_tokens=99))
        while not all(group):
            episodes.step()
    opened = group[0].prompt.token_ids
    assert opened.count(stage.tokenizer().convert_tokens_to_ids("<|im_start|>")) == 2


@pytest.mark.parametrize("fault", ["init", "reset", "long", "step", "hang", "flood", "close"])
def test_a_failing_environment_costs_its_episode(model, tmp_path, says, fault):
    numbers = itertools.count()

    class Faulty(Countdown):
        def __init__(self):
            self.fault = fault if next(numbers) == 0 else None
            assert self.fault != "init"

        def reset(self, **row):
            assert self.fault != "reset"
            return super().reset(**row) * (1000 if self.fault == "long" else 1)

        def step(self, text):
            assert self.fault != "step"
            threading.Event().wait(3600 if self.fault == "hang" else 0)
            return ("x" * 10**8, 0.0, False) if self.fault == "flood" else super().step(text)

        def close(self):
            assert self.fault != "close"

    def moves(environments, completions, **_):
        return [
            0 * len(game.moves) * len(said[0])
            for game, said in zip(environments, completions, strict=True)
        ]

    says(by_turn("0123456789"))
    trainer = trainer_for(
        model,
        tmp_path,
        moves,
        agent={"environment": Faulty},
        tool_timeout=1 if fault == "hang" else 60,
    )
    trainer.train()
    assert logs(trainer)[0]["episodes/errors"] == 1 / 8
    assert logs(trainer)[0]["rewards/environment/mean"] == (21 / 8 if fault == "flood" else 3)


def test_the_limits_on_lengths_and_on_episodes_at_once(model, tmp_path):
    class Counted(Eight):
        open, most, lock = 0, 0, threading.Lock()

        def reset(self, **row):
            with self.lock:
                Counted.open += 1
                Counted.most = max(Counted.most, Counted.open)
            return super().reset(**row)

        def close(self):
            with self.lock:
                Counted.open -= 1

    spy, settings = (
        Spy(lengths),
        {"max_completion_length": 70, "max_concurrent_episodes": 3} | SHORT,
    )
    trainer = trainer_for(model, tmp_path, spy, agent={"environment": Counted}, **settings)
    trainer.train()
    assert (Counted.most, Counted.open, logs(trainer)[0]["completions/clipped_ratio"]) == (3, 0, 1)
    assert 35 < max(map(len, spy.calls[0]["completion_ids"])) <= 70


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        (Countdown(), {}, "instance of its own"),
        (itertools.repeat(Countdown()).__next__, {}, "the same instance to two episodes"),
        (dict, {}, "no method 'reset'"),
        (
            type("Maze", (Countdown,), {"__init__": lambda self, size: None}),
            {},
            r"lambda: Maze\(size",
        ),
        (type("E", (Countdown,), {"reset": lambda self, level: None}), {}, "reset needs 'level'"),
        (
            type("E", (Countdown,), {"step": lambda self, text: ("a", 1)}),
            {},
            r"step returned \('a', 1\)",
        ),
        (type("E", (Countdown,), {"step": lambda self, text: (1, "a", True)}), {}, "not a number"),
        (Countdown, {"max_turns": 0}, "max_turns=0 is not valid"),
        (
            Countdown,
            {"thinking_budget": 5},
            "leaves no room for an answer within max_turn_length=5",
        ),
    ],
)
def test_mistakes_are_named(model, tmp_path, environment, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(
            model, tmp_path, rows=ROWS, agent={"environment": environment}, **SHORT | settings
        ).dry_run(1)
