import json
import random
import time
from html.parser import HTMLParser

import pytest
from transformers import TrainerCallback

from fastgrpo.episodes.reward_calls import RewardError
from fastgrpo.runs import markup
from fastgrpo.runs.findings import findings, verdict
from fastgrpo.runs.history import History
from tests import tiny
from tests.training.runs import (
    RESUMABLE,
    UNSEEN,
    Spy,
    fixed_rollouts,
    logs,
    make_trainer,
    vowels,
)

HOSTILE = '</pre><script>alert(1)</script><img src="x" onerror="alert(1)">\x1b[2J{step}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_a_run_leaves_its_metrics_and_a_report(llama, tmp_path):
    def length(completion_ids, **_):
        return [len(ids) / 100 for ids in completion_ids]

    spy = Spy()
    settings = {"beta": 0.1, "max_steps": 3, "per_device_train_batch_size": 4}
    trainer = make_trainer(
        llama, tmp_path, [spy, length], trainer={"eval_dataset": UNSEEN[:2]}, **settings
    )
    trainer.evaluate()
    assert not any(tmp_path.iterdir())
    spy.calls.clear()
    trainer.train()
    trainer.evaluate()

    metrics = lines(tmp_path / "metrics.jsonl")
    assert [entry.pop("about")["weights"] for entry in metrics] == [0, 1, 2, 3, 3, 3]
    assert [entry for entry in metrics if "loss" in entry] == logs(trainer)
    assert [entry["step"] for entry in metrics if "eval_reward" in entry] == [0, 3]
    for entry in logs(trainer):
        parts = [entry[f"time/{part}"] for part in ("sampling", "rewards", "update")]
        assert min(parts) > 0
        assert sum(parts) == pytest.approx(entry["step_time"])
        assert entry["tokens_per_second"] * entry["step_time"] == pytest.approx(
            4 * entry["completions/mean_length"]
        )

    page = Page((tmp_path / "report.html").read_text())
    titles = " ".join(page.values("aria-label"))
    assert all(
        name in titles
        for name in ("Total", "Spy", "length", "KL", "Entropy", "Completion length", "Memory")
    )
    assert all(
        text in page.text
        for text in ("step 3 of 3", "A loss near zero is normal", "Where a step's time went")
    )
    for call, example in zip(spy.calls, lines(tmp_path / "samples.jsonl"), strict=False):
        rewards = [a + b for a, b in zip(vowels(**call), length(**call), strict=True)]
        assert example["best"]["reward"] == max(rewards)
        assert example["worst"]["text"] == call["completions"][rewards.index(min(rewards))]
        assert example["best"]["text"] in page.text


def test_each_part_of_a_step_is_charged_its_own_time(llama, tmp_path):
    """A part lasts at least as long as its own work, and no second is charged to two parts.

    The bounds come from the test's own clock, so they hold on a machine of any speed.
    """
    steps = []

    def work(part):
        times = steps[-1].setdefault(part, [])
        times.append(time.perf_counter())
        time.sleep(0.05)
        times.append(time.perf_counter())

    class Edges(TrainerCallback):
        def on_step_begin(self, *_, **__):
            steps.append({"began": time.perf_counter()})

        def on_pre_optimizer_step(self, *_, **__):
            steps[-1]["ended"] = time.perf_counter()

    def rollouts(prompts, trainer):
        work("sampling")
        return fixed_rollouts(prompts, trainer)

    def reward(completions, **_):
        work("rewards")
        return vowels(completions)

    def forward(*_):
        if (
            steps and "rewards" in steps[-1]
        ):  # Both the reference's pass and the policy's belong to the update.
            work("update")

    llama.get_input_embeddings().register_forward_pre_hook(forward)
    trainer = make_trainer(
        llama,
        tmp_path,
        reward,
        trainer={"rollout_func": rollouts, "callbacks": [Edges()]},
        beta=0.1,
        detect_collapse=False,  # Its pass through the model comes between two steps.
    )
    trainer.train()

    assert len(steps) == 2
    for entry, times in zip(logs(trainer), steps, strict=True):
        for part in ("sampling", "rewards", "update"):
            assert entry[f"time/{part}"] >= times[part][-1] - times[part][0], part
        before_update = entry["time/sampling"] + entry["time/rewards"]
        assert before_update <= times["update"][0] - times["began"]
        assert before_update + entry["time/update"] <= times["ended"] - times["began"]


def test_text_stays_text(llama, tmp_path, capsys):
    def reward(completions, **_):
        return [None] * len(completions)

    reward.__name__ = HOSTILE
    llama._fastgrpo_runtime.tokenizer.decode = lambda *_, **__: HOSTILE
    trainer = make_trainer(
        llama, tmp_path / "<b>", [reward, vowels], [{"prompt": HOSTILE}], log_completions=True
    )
    trainer.dry_run()
    trainer.train()
    page = Page((tmp_path / "<b>/report.html").read_text())
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not any(name in ("src", "href") or name.startswith("on") for name, _ in page.attributes)
    assert page.text.count(HOSTILE.replace("\x1b", "\\x1b")) >= 6
    assert "\x1b" not in page.text + capsys.readouterr().out
    assert lines(tmp_path / "<b>/samples.jsonl")[0]["best"]["rewards"][HOSTILE] is None


def test_ordinary_text_is_shown_as_it_is(llama, tmp_path, capsys):
    scotland = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    ordinary = f"\u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f52c 5\xa0km\u3000{scotland}\U0001fae9"
    llama._fastgrpo_runtime.tokenizer.decode = lambda *_, **__: ordinary + "\u202e\U000e0041\x9b"
    make_trainer(llama, tmp_path, vowels, log_completions=True).train()
    for shown in (Page((tmp_path / "report.html").read_text()).text, capsys.readouterr().out):
        assert ordinary + r"\u202e\U000e0041\x9b" in shown


def test_huge_rewards_train_as_small_ones_do_and_have_a_report(folder_of, tmp_path, caplog):
    def trained(scale):
        model = tiny.load(folder_of())
        make_trainer(model, tmp_path, vowels, max_steps=8, reward_weights=[scale]).train()
        return tiny.trainable(model)

    assert tiny.distance(trained(1e9), trained(1e200)) < 1e-6
    assert "The reward" in (page := Page((tmp_path / "report.html").read_text()).text)
    assert "e+199" in page
    assert "could not be written" not in caplog.text


def test_a_failed_run_has_a_report_and_a_resumed_one_has_each_step_once(folder_of, tmp_path):
    def fails_late(completions, trainer_state, **_):
        return vowels(completions) * (1 + (trainer_state.global_step == 3))

    with pytest.raises(RewardError):
        make_trainer(tiny.load(folder_of()), tmp_path, fails_late, **RESUMABLE).train()
    assert "step 3 of 4" in (tmp_path / "report.html").read_text()
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 1, "pro')
    make_trainer(
        tiny.load(folder_of()), tmp_path, vowels, overwrite_output_dir=True, **RESUMABLE
    ).train(tmp_path / "checkpoint-2")
    assert [entry["step"] for entry in lines(tmp_path / "metrics.jsonl") if "loss" in entry] == [
        1,
        2,
        3,
        4,
    ]
    assert [example["step"] for example in lines(tmp_path / "samples.jsonl")] == [1, 2, 3, 4]


def test_a_report_that_cannot_be_written_does_not_stop_the_run(llama, tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    make_trainer(llama, tmp_path, vowels).train()
    assert caplog.text.count("report could not be written") == 1
    assert (tmp_path / "adapter_model.safetensors").exists()


def history(**curves):
    """Forty noisy logs of a healthy run, but for `curves`, which go in a line from their first value to their last."""
    healthy = {
        "reward": (0.2, 0.8),
        "frac_reward_zero_std": (0.9, 0.3),
        "completions/clipped_ratio": (0.9, 0.1),
    }
    healthy |= {
        "entropy": (1.5, 0.8),
        "sampling/sampling_logp_difference/mean": (1e-4, 1e-3),
        "skipped_steps": (2, 2),
    }
    noise = random.Random(0)
    return History(
        {"step": step}
        | {
            name: (a + (b - a) * step / 39) * noise.uniform(0.9, 1.1)
            for name, (a, b) in (healthy | curves).items()
        }
        for step in range(40)
    )


@pytest.mark.parametrize(
    ("curves", "titles"),
    [
        ({}, []),
        ({"frac_reward_zero_std": (0.5, 1)}, ["No spread in rewards"]),
        ({"completions/clipped_ratio": (0.1, 0.9)}, ["Most completions are truncated"]),
        ({"entropy": (1.5, 0.02)}, ["Entropy is collapsing"]),
        (
            {"sampling/sampling_logp_difference/mean": (0.01, 0.1)},
            ["The gap between engine and trainer is growing"],
        ),
        ({"skipped_steps": (0, 20)}, ["Many steps were skipped"]),
    ],
)
def test_the_usual_problems_are_named(curves, titles):
    assert [finding.title for finding in findings(history(**curves))] == titles


SOLVED = {"reward": (0.1, 1.05), "frac_reward_zero_std": (0.5, 1), "entropy": (1.5, 0.02)}
ALARMS = ["No spread in rewards", "Entropy is collapsing"]


@pytest.mark.parametrize(
    ("curves", "best", "titles"),
    [
        (SOLVED, 1.0, ["The model has learned the task"]),
        (SOLVED | {"reward": (0.1, 0.5)}, 1.0, ALARMS),  # It always gives one answer.
        (SOLVED | {"reward": (0.1, 0.3)}, 0.3, ALARMS),  # It has only partial credit.
        (
            SOLVED | {"rewards/correct/mean": (0, 0)},
            1.0,
            ALARMS,
        ),  # It has only the reward for form.
        (SOLVED | {"reward": (1, 1)}, 1.0, ALARMS),  # It had nothing to learn.
    ],
)
def test_flat_groups_are_no_alarm_once_the_task_is_learned(curves, best, titles):
    assert [finding.title for finding in findings(history(**curves), best)] == titles


def test_the_verdict():
    assert "rose from 0.2" in verdict(history())
    assert "fell from" in verdict(history(reward=(1, 0.5)))
    assert "within its noise" in verdict(history(reward=(1, 1)))
    assert "too early" in verdict(History(list(history())[:3]))


def rewarded(rewards):
    return History({"step": step, "reward": reward} for step, reward in enumerate(rewards, 1))


@pytest.mark.parametrize(
    ("rewards", "fall"),
    [
        ([0.12, 0.31] + [0] * 10, "fell from 0.143, around step 2, to 0."),
        ([0.2, 0.3, 0.4, 0.7, 0.9, 1, 1, 1, 1, 1, 0.9, 1, 0.6, 0.3, 0.3, 0.3], "fell from 1,"),
    ],
)
def test_a_run_that_rose_and_fell_is_not_said_to_be_within_its_noise(rewards, fall):
    assert fall in verdict(rewarded(rewards))


@pytest.mark.parametrize("steps", [12, 50, 400])
def test_noise_is_seldom_called_a_fall_from_a_peak(steps):
    generator = random.Random(0)
    runs = [[generator.gauss(0.5, 0.15) for _ in range(steps)] for _ in range(100)]
    assert sum("around step" in verdict(rewarded(rewards)) for rewards in runs) <= 3


@pytest.mark.parametrize(
    "values", [[0], [5, 5], [-3, -3], [-1e-9, 3e-9], [1e9, 1e9 + 1], range(5000)], ids=str
)
def test_a_chart_keeps_its_line_inside_and_higher_values_higher(values):
    page = Page(markup.chart("title", {"": list(enumerate(values))}))
    xs, ys = zip(
        *(map(float, point.split(",")) for point in page.values("points")[0].split()), strict=True
    )
    assert 0 < min(xs) <= max(xs) < 360
    assert 0 < min(ys) <= max(ys) < 170
    assert list(ys) == sorted(ys, reverse=True)
    assert len(xs) <= 400


@pytest.mark.newest
def test_tensorboard(llama, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    token = "hf_" + "s3cret" * 6
    trainer = make_trainer(llama, tmp_path, vowels, report_to="tensorboard", hub_token=token)
    trainer.train()
    (file,) = tmp_path.rglob("events.out.*")
    events = EventAccumulator(str(file)).Reload()
    for name in ("reward", "rewards/vowels/mean", "tokens_per_second"):
        assert [event.value for event in events.Scalars(f"train/{name}")] == pytest.approx(
            [e[name] for e in logs(trainer)]
        )
    assert token.encode() not in file.read_bytes()
