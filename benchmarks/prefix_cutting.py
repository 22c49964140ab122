"""`python -m benchmarks.prefix_cutting`: would training on a random prefix of each completion pay?

Each token's loss is divided by its chance of being kept, so the mean gradient is the same. A step
is cheaper and noisier. It pays if its cost times its variance is below that of a whole step.
"""

import random
import tempfile
from dataclasses import replace

from torch import nn

from benchmarks.tasks import TASKS
from fastgrpo import FastModel, GRPOConfig, GRPOTrainer
from fastgrpo.data.rows import Rows
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.training.batch import Batch, Sample, with_weights
from fastgrpo.training.learner import Learner
from fastgrpo.training.losses import SupervisedLoss

_PROMPTS = 12
_SHORTEST = (0.0, 0.5)  # shares of a completion that are always kept


def main() -> None:
    model, batch = _sampled_batch()
    groups = [batch.select(range(8 * group, 8 * group + 8)) for group in batch.teaching_groups()]
    whole = sum(_squared_norm(model, group) for group in groups)
    generator = random.Random(0)
    for shortest in _SHORTEST:
        cut = [
            replace(group, samples=[_cut(each, shortest, generator) for each in group.samples])
            for group in groups
        ]
        tokens = sum(group.scored for group in cut) / sum(group.scored for group in groups)
        variance = sum(_squared_norm(model, group) for group in cut) / whole
        print(f"{tokens:.0%} of the tokens have {variance:.2f} times the variance.")


def _sampled_batch() -> tuple[nn.Module, Batch]:
    task = TASKS["word-problems"]
    model, _ = FastModel.from_pretrained(task.model, load_in_4bit=False)
    model = FastModel.get_peft_model(model)
    rows = Rows.of(task.rows()[0]).as_chat()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            learning_rate=0,
            max_steps=1,
            per_device_train_batch_size=8 * _PROMPTS,
            max_completion_length=task.max_tokens,
        )
        trainer = GRPOTrainer(model, task.reward, config, rows)
        trainer.train()
    assert trainer._monitor.batch
    return model, with_weights(trainer._monitor.batch, "dapo")


def _cut(sample: Sample, shortest: float, generator: random.Random) -> Sample:
    """The length is uniform from the `shortest` share of the completion to all of it."""
    length = len(sample.completion_ids)
    least = max(round(shortest * length), 1)
    kept = generator.randint(least, length)
    chances = [min((length - place) / (length - least + 1), 1) for place in range(kept)]
    return replace(
        sample,
        completion_ids=sample.completion_ids[:kept],
        mask=sample.mask[:kept],
        advantages=sample.advantages[:kept],
        weights=tuple(sample.weights[0] / chance for chance in chances),
        engine_logprobs=None,
    )


def _squared_norm(model: nn.Module, group: Batch) -> float:
    """One group's gradient is nearly all noise, so this is its variance."""
    model.zero_grad()
    Learner(Scorer(Policy.of(model))).run(group, SupervisedLoss())
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return sum(float(gradient.square().sum()) for gradient in gradients)


if __name__ == "__main__":
    main()
