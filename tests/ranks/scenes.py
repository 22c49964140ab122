"""Runs on each rank, some of which the test repeats in one process: python -m tests.ranks.scenes MODEL FOLDER."""

import os
import signal
import sys
from pathlib import Path

import torch

from fastgrpo import FastModel
from tests import tiny
from tests.episodes.stage import Countdown
from tests.training.runs import (
    CHOSEN,
    RESUMABLE,
    ROWS,
    UNSEEN,
    Accident,
    Spy,
    Trained,
    checksum,
    fixed_rollouts,
    forget,
    logs,
    make_trainer,
    moved,
    numbered,
    row,
    vowels,
)

RANKS = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0))


def flat_on_odd_rows(completion_ids, answer, **_):
    return [
        1.0 if number % 2 else sum(ids) % 7 / 3
        for ids, number in zip(completion_ids, answer, strict=True)
    ]


UPDATES = {
    "plain": {},
    "off-policy": {
        "num_iterations": 2,
        "steps_per_generation": 2,
        "max_steps": 4,
        "beta": 0.3,
        "epsilon": 0.02,
    },
    "batch-statistics": {
        "scale_rewards": "batch",
        "loss_type": "grpo",
        "use_vllm": True,
        "max_grad_norm": 0.1,
    },
    "uneven-micro-batches": {"max_tokens_per_batch": 60, "shuffle_dataset": False},
    "an-idle-rank": {"rewards": flat_on_odd_rows, "shuffle_dataset": False},
    "whole-model": {"beta": 0.3, "kl_estimator": "exact", "learning_rate": 0.01},
    "entropy": {"entropy_coef": 0.3, "top_entropy_quantile": 0.5},
    "4bit": {},
    "teacher": {"teacher_weight": 3.0},
}


def update(name, source, folder):
    if name == "whole-model":
        model, _ = FastModel.from_pretrained(source, 128, "float32", full_finetuning=True)
    else:
        model = tiny.load(source, load_in_4bit=name == "4bit")
    extra = {"rollout_func": fixed_rollouts, "eval_dataset": UNSEEN[:5]}
    if name == "teacher":
        extra["teacher"] = str(source)  # The model's base.
    sizes = {"per_device_train_batch_size": 16 // RANKS, "per_device_eval_batch_size": 16 // RANKS}
    trainer = make_trainer(
        model, folder / name, trainer=extra, **{"rewards": checksum} | sizes | UPDATES[name]
    )
    passes = []

    def count(*_):
        passes.append(
            model.training and trainer.is_in_train and model.get_input_embeddings().training
        )

    model.get_input_embeddings().register_forward_hook(count)
    result = {
        "move": moved(trainer),
        "logs": logs(trainer),
        "passes": sum(passes),
        "evaluation": trainer.evaluate(),
    }
    return result | {
        "wrapper": type(trainer.model_wrapped).__name__,
        "ranks": trainer.args.world_size,
    }


def sampled(source, folder, reward=vowels, resume=None):
    spy = Spy(reward)
    settings = RESUMABLE | {"num_iterations": 2, "max_steps": 6, "save_steps": 3}
    trainer = make_trainer(tiny.load(source), folder, spy, ROWS[:1], **settings)
    trainer.train(resume)
    return trainer.model, [call["completions"] for call in spy.calls]


def failure(source, folder, fault):
    def fragile(completions, trainer_state, **_):
        if RANK == 1 and trainer_state.global_step == 2:
            fault()
        return vowels(completions)

    try:
        sampled(source, folder, fragile)
    except BaseException as error:  # noqa: BLE001
        return f"{type(error).__name__}: {error}"


def ahead(source, folder, resume=None):
    """The rows that were sampled on this rank, and those that all ranks trained on."""
    spy, trained = Spy(flat_on_odd_rows), Trained()
    settings = RESUMABLE | {
        "max_staleness": 2,
        "flat_group_retries": 20,
        "max_steps": 5,
        "shuffle_dataset": False,
    }
    settings["learning_rate"] = 1e-5
    rows = [
        entry | {"answer": 2 * index + (index % 5 == 0)} for index, entry in enumerate(numbered(90))
    ]
    trainer = make_trainer(
        tiny.load(source), folder, [spy, row], rows, {"advantage_func": trained}, **settings
    )
    trainer.train(resume)
    sampled = {number for call in spy.calls for number in call["answer"]}
    return {
        "sampled": sampled,
        "trained": trained.rows,
        "weights": tiny.trainable(trainer.model),
        "logs": logs(trainer),
    }


def game(source, folder):
    class Unpicklable(Countdown):
        pass

    settings = {"max_turn_length": 3, "max_completion_length": 60, "max_steps": 1}
    trainer = make_trainer(
        tiny.load(source), folder, None, None, {"environment": Unpicklable}, **settings
    )
    return moved(trainer), logs(trainer)[0]["episodes/turns"]


def agent(source, folder):
    """Each rank has a server of its own."""
    from tests.agents.playing import say, user  # A GPU machine may lack its client.

    def two_questions(row, endpoint):
        replies = [say(endpoint, [user(text)]) for text in (str(endpoint.seed), "And?")]
        return sum(map(ord, "".join(replies))) % 7

    settings = {"max_completion_length": 4, "max_steps": 1}
    arguments = {"agent": two_questions}
    trainer = make_trainer(tiny.load(source), folder, None, None, arguments, **settings)
    return moved(trainer), logs(trainer)[0]["episodes/turns"]


def hinted(source, folder):
    """Only one rank's prompts fail, and both must learn the same length of hint."""

    def has_the_hint(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [float(text.startswith("abc") or number % 2) for text, number in pairs]

    rows = [each | {"solution": "abcdefgh"} for each in ROWS]
    settings = {"hint_column": "solution", "shuffle_dataset": False}
    trainer = make_trainer(tiny.load(source), folder, has_the_hint, rows, **settings)
    return moved(trainer), trainer._saver.state.hints.share


def steered(source, folder):
    """The run chooses its rate, and step 22 makes it forget what it has learned."""
    settings = CHOSEN | {"per_device_train_batch_size": 32 // RANKS, "max_steps": 26}
    arguments = {"callbacks": [Accident(22, forget)]}
    settings |= {"max_completion_length": 6, "save_strategy": "steps", "save_minutes": 1e-9}
    trainer = make_trainer(tiny.load(source), folder, vowels, ROWS, arguments, **settings)
    trainer.train()
    return tiny.trainable(trainer.model), trainer._saver.recorder.history.sentences("recovery")


def main(source, folder):
    results = {name: update(name, source, folder) for name in UPDATES}
    model, results["completions"] = sampled(source, folder / "unbroken")
    model.save_pretrained_merged(folder / "merged")
    results["unbroken"] = tiny.trainable(model)
    results["resumed"] = tiny.trainable(
        sampled(source, folder / "resumed", resume=folder / "unbroken/checkpoint-3")[0]
    )
    results["raised"] = failure(source, folder / "raised", lambda: {}["the key"])
    results["signalled"] = failure(
        source, folder / "signalled", lambda: signal.raise_signal(signal.SIGTERM)
    )
    results["after-failure"] = tiny.trainable(sampled(source, folder / "raised", resume=True)[0])
    results["ahead"] = ahead(source, folder / "ahead")
    results["ahead-resumed"] = ahead(
        source, folder / "ahead-resumed", folder / "ahead/checkpoint-3"
    )
    results["game"] = game(source, folder / "game")
    results["agent"] = agent(source, folder / "agent")
    results["hinted"] = hinted(source, folder / "hinted")
    results["steered"] = steered(source, folder / "steered")
    torch.save(results, folder / f"{RANK}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
