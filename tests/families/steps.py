"""One real training step, and the same step written out on plain transformers."""

import torch

from tests import tiny
from tests.training.runs import Spy, make_trainer, moved

CHATS = [
    [{"role": "user", "content": text}]
    for text in ("What is 2 + 2?", "What colour is the sky at night?")
]
RATE = 0.05


def scattered(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def step(model, folder, rows=None, **settings):
    """The gradient of one step on two groups of four, what the reward function was given, and the trainer."""
    spy, rows = Spy(scattered), rows or [{"prompt": chat} for chat in CHATS]
    settings = {"max_steps": 1, "learning_rate": RATE, "max_completion_length": 10} | settings
    trainer = make_trainer(model, folder, spy, rows, **settings)
    return -moved(trainer).cpu() / RATE, spy.calls[0], trainer


def advantages(completion_ids):
    groups = torch.tensor(scattered(completion_ids)).view(-1, 4)
    return (
        (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    ).flatten()


def plain_gradient(twin, prompts, completion_ids, logprobs=tiny.plain_logprobs):
    """Each sequence goes through the model by itself."""
    tokens = sum(map(len, completion_ids))
    for prompt, ids, advantage in zip(
        prompts, completion_ids, advantages(completion_ids), strict=True
    ):
        (-advantage * logprobs(twin, prompt, ids).sum() / tokens).backward()
    return tiny.gradient(twin)


def prompt_ids(tokenizer, call):
    return [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for chat in call["prompts"]
    ]
