"""`warm_start`: a short supervised warm-up, for a model that would never earn a reward."""

import dataclasses
import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.data import frames
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.demonstrations import demonstration, with_its_prompt
from fastgrpo.episodes.overlap import all_keys
from fastgrpo.episodes.prompts import number_of_rows
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.methods import attach_methods
from fastgrpo.policy import prepare, warm_weights
from fastgrpo.policy.loading import tokenizer_for
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer
from fastgrpo.policy.threads import THREADS
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training.batch import Batch, Sample, with_weights
from fastgrpo.training.learner import Learner, total_loss
from fastgrpo.training.losses import SupervisedLoss
from fastgrpo.training.snapshot import trained_weights
from fastgrpo.util.waiting import progress_bar

logger = logging.getLogger(__name__)

_ADAPTER_RATE = 3e-4
_WHOLE_MODEL_RATE = 2e-5
_FIRST_LOSS_SCALE = 2.0**10  # The usual one, 2**16, would cost a short run many of its steps.


def warm_start(
    model: nn.Module,
    dataset: Iterable[Any],
    *,
    max_steps: int = 30,
    batch_size: int = 8,
    learning_rate: float | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    processing_class: PreTrainedTokenizerBase | None = None,
    seed: int = 0,
) -> list[float]:
    """Trains the model, or its adapter, to write the rows' completions. Returns each step's loss.

    A row has a `prompt` and a `completion` or an `answer`, or else whole `messages`. Only the
    assistant's tokens are trained on, and the loss is their mean. The learning rate is 3e-4 for an
    adapter and 2e-5 without one, and falls to 0 in a straight line. Give the `tools` or the
    `environment_factory` that GRPO will have, so that the prompts describe them too.
    """
    for name, value in {"max_steps": max_steps, "batch_size": batch_size}.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} is not valid. Give a whole number of at least 1.")
    tokenizer = tokenizer_for(model, processing_class)
    policy = Policy.of(model, tokenizer)
    if tokenizer is not None:
        policy.tokenizer = tokenizer
    prepare.check_trainable(model)
    template_kwargs = chat_template_kwargs or {}
    task = choose_task(policy, template_kwargs, EpisodeSettings(), tools, environment_factory, None)
    count = max_steps * batch_size
    sequences, rows = _demonstrations(dataset, task, policy.max_seq_length, count, seed)
    starts = range(0, len(sequences), batch_size)
    steps = [_as_batch(sequences[start : start + batch_size]) for start in starts]

    is_adapter = isinstance(model, peft.PeftModel)
    if learning_rate is None:
        learning_rate = _ADAPTER_RATE if is_adapter else _WHOLE_MODEL_RATE
    prepare.keep_trainable_in_fp32(model)
    attach_methods(model)
    gpus = [policy.device] if policy.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), THREADS.following_the_load(policy.device):
        torch.manual_seed(seed)  # for dropout
        losses = _train(policy, steps, learning_rate)
    policy.run = policy.run.before_other_training()
    if not task.has_environment:
        policy.run.prompts.update(all_keys(rows))
    if is_adapter:
        warm_weights.capture(policy)
    return losses


@torch.enable_grad()
def _train(policy: Policy, steps: Sequence[Batch], learning_rate: float) -> list[float]:
    model = policy.model
    trained = trained_weights(model)
    optimizer = torch.optim.AdamW(trained, learning_rate, weight_decay=0.0)
    is_fp16 = policy.dtype == torch.float16
    scaler = torch.amp.GradScaler(policy.device.type, _FIRST_LOSS_SCALE, enabled=is_fp16)
    # On a copy of the policy, a cap that running out of memory sets ends with the warm start.
    scorer = Scorer(dataclasses.replace(policy), policy.checkpointing)
    learner = Learner(scorer, backward=lambda loss: scaler.scale(loss).backward())

    losses = []
    bar = progress_bar("Warm start", "steps", steps)
    model.train()
    model.zero_grad()
    for number, step in enumerate(bar):
        loss = total_loss(learner.run(step, SupervisedLoss()))
        learner.skips_step(has_scaler=is_fp16)
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - number / len(steps))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        losses.append(loss)
        bar.set_postfix_str(f"loss {loss:.3g}", refresh=False)
    return losses


def _as_batch(sequences: Sequence[TokenSequence]) -> Batch:
    """Every token has the advantage 1, and the same weight."""
    samples = [
        Sample(each.prompt_ids, each.completion_ids, each.mask, episode, (1.0,) * each.scored)
        for episode, each in enumerate(sequences)
    ]
    return with_weights(Batch(samples, [1.0] * len(samples), group_size=1), "dapo")


def _demonstrations(
    dataset: Any, task: Task, max_seq_length: int, count: int, seed: int
) -> tuple[list[TokenSequence], list[Mapping[str, Any]]]:
    """The sequences to train on, and their rows, each with its `prompt`.

    All are read first, so that a bad row stops the warm start before it changes a weight.
    """
    if isinstance(dataset, Mapping | str):
        raise TypeError(
            f"The data set is a {type(dataset).__name__}. "
            "Pass its rows, or fastgrpo.load_prompts(file)."
        )
    fitting: list[TokenSequence] = []
    rows = []
    too_long = 0
    for index, row in _shuffled(dataset, count, seed):
        try:
            sequence = demonstration(row, task)
        except ValueError as error:
            raise ValueError(f"In row {index} of the warm start's data, {error}") from None
        if len(sequence.prompt_ids) + len(sequence.completion_ids) > max_seq_length:
            too_long += 1
        else:
            fitting.append(sequence)
            rows.append(with_its_prompt(row))
        if len(fitting) == count:
            break
    if not fitting:
        cause = "There are no rows. Add some"
        if too_long:
            cause = f"No row fits in max_seq_length={max_seq_length}. Raise it"
        raise ValueError(f"The warm start has nothing to train on. {cause}.")
    if too_long:
        logger.warning(
            "fastgrpo: the warm start skips %d rows that are over max_seq_length.", too_long
        )
    return _repeated(fitting, count, seed), rows


def _repeated(sequences: list[TokenSequence], count: int, seed: int) -> list[TokenSequence]:
    """The sequences, and then the same again in new orders, until there are `count`."""
    repeated = list(sequences)
    lap = 0
    while len(repeated) < count:
        repeated += random.Random(seed + lap).sample(sequences, len(sequences))
        lap += 1
    return repeated[:count]


def _shuffled(dataset: Any, count: int, seed: int) -> Iterator[tuple[int, object]]:
    """A stream cannot be shuffled, and may never end."""
    if frames.is_frame(dataset):
        dataset = list(frames.records(dataset))
    size = number_of_rows(dataset)
    if size is None:
        return enumerate(itertools.islice(dataset, 100 * count))
    order = random.Random(seed).sample(range(size), size)
    return ((index, dataset[index]) for index in order)
