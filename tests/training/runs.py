"""What the trainer's tests share: prompts, rewards, and rollouts that are the same for every trainer."""

import random

import torch
from transformers import TrainerCallback

from fastgrpo import GRPOConfig, GRPOTrainer
from tests import tiny
from tests.device import DEVICE

ROWS = [
    {"prompt": f"question {index}:" + " x" * (index % 4), "answer": index} for index in range(12)
]
UNSEEN = [row | {"prompt": row["prompt"].replace("question", "problem")} for row in ROWS]
# Plain SGD, so that the move of the weights shows the gradient's size as well as its direction.
SETTINGS = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 12,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": DEVICE.type == "cpu",
}
# Everything that a checkpoint has to carry is in use.
RESUMABLE = {"optim": "adamw_torch", "learning_rate": 1e-3, "beta": 0.1, "max_steps": 4}
RESUMABLE |= {"save_strategy": "steps", "save_steps": 1}
# The run chooses its learning rate.
CHOSEN = {"optim": "adamw_torch", "learning_rate": None, "max_grad_norm": 1.0}


def fixed_rollouts(prompts, trainer):
    """Completions that depend only on the prompt and their place in its group. Some are cut off, without EOS."""
    completions = []
    for index, prompt in enumerate(prompts):
        generator = random.Random(f"{prompt}/{index % trainer.args.num_generations}")
        ids = generator.choices(range(4, len(tiny.VOCABULARY)), k=generator.randint(0, 11))
        completions.append([*ids, tiny.EOS if generator.random() < 0.8 else 9])
    return {
        "prompt_ids": [trainer.processing_class.encode(prompt) for prompt in prompts],
        "completion_ids": completions,
        "logprobs": [[0.0] * len(ids) for ids in completions],
    }


def checksum(completion_ids, answer, **_):
    """Every third group has no spread."""
    return [
        1.0 if number % 3 == 0 else sum(ids) % 7 / 3
        for ids, number in zip(completion_ids, answer, strict=True)
    ]


def vowels(completions, **_):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(map(text.count, "aeiou")) / 12 for text in texts]


class Spy:
    """A reward function that keeps its arguments."""

    def __init__(self, reward=vowels):
        self.reward, self.calls = reward, []

    def __call__(self, **arguments):
        self.calls.append(arguments)
        return self.reward(**arguments)


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


class Accident(TrainerCallback):
    """One optimizer step goes wrong. It keeps the weights that each step began with."""

    def __init__(self, step, harm):
        self.step, self.harm, self.weights = step, harm, {}

    def on_step_begin(self, args, state, control, model, **_):
        self.weights[state.global_step] = tiny.trainable(model)

    @torch.no_grad()
    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    self.harm(weight)


def forget(weight):
    """The model is its base again, so only the reward shows it."""
    weight.zero_()


def make_trainer(model, output_dir, rewards=checksum, rows=ROWS, trainer=None, **settings):
    args = GRPOConfig(output_dir=str(output_dir), **SETTINGS | settings)
    return GRPOTrainer(model, rewards, args, rows, **trainer or {})


def moved(trainer, **arguments):
    """Train, and return how the trainable parameters changed."""
    before = tiny.trainable(trainer.model)
    trainer.train(**arguments)
    return tiny.trainable(trainer.model) - before


def logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def row(answer, **_):
    """A reward that is equal within a group, and tells `Trained` which row the group came from."""
    return answer


class Trained:
    """An `advantage_func` that keeps the rows and the rewards of each batch. `row` must be among the rewards."""

    def __init__(self):
        self.rows, self.rewards = [], []

    def __call__(self, rewards, rewards_by_name, **_):
        self.rows.append(rewards_by_name["row"][:, 0].long().tolist())
        self.rewards.append(rewards)
        return rewards - rewards.mean(1, keepdim=True)


def numbered(count):
    return [{"prompt": f"question {index}:", "answer": index} for index in range(count)]


def distilled_gradient(student, teacher, samples, weight=1.0, first=None, temperature=1.0):
    """Of the mean loss of a token, from both models' whole logits."""
    tokens = sum(each.scored for each in samples)
    for each in samples:
        both = [
            tiny.plain_log_softmax(model, each.prompt_ids, each.completion_ids, temperature)
            for model in (student, teacher)
        ]
        size = min(own.shape[1] for own in both)
        ours, theirs = (own[list(each.mask), :size].log_softmax(1) for own in both)
        kl = (ours.exp() * (ours - theirs.detach())).sum(1)[:first]
        chosen = both[0][range(len(each.mask)), list(each.completion_ids)][list(each.mask)]
        ((weight * kl.sum() - chosen @ torch.tensor(each.advantages)) / tokens).backward()
    return tiny.gradient(student)
