"""`warm_start`: a short supervised warm-up, for a model that would otherwise never earn a reward to learn from."""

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
from fastgrpo.episodes.demonstrations import demonstration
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
from fastgrpo.training.gradients import GradientGuard
from fastgrpo.util.waiting import progress_bar

logger = logging.getLogger(__name__)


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
    """Trains the model, or its adapter, to write the rows' completions. Returns each step's mean loss per token.

    A row has a `prompt` and a `completion` or an `answer`, or else whole `messages`. Only the assistant's tokens are
    trained on. The learning rate is 3e-4 for an adapter and 2e-5 without one, and falls to 0 in a straight line.
    Give the `tools` or the `environment_factory` that GRPO will have, so that the prompts describe them too.
    """
    for name, value in {"max_steps": max_steps, "batch_size": batch_size}.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} is not valid. Give a whole number of at least 1.")
    processing_class = tokenizer_for(model, processing_class)
    policy, is_adapter = Policy.of(model, processing_class), isinstance(model, peft.PeftModel)
    policy.tokenizer = processing_class or policy.tokenizer
    prepare.check_trainable(model)
    task = choose_task(
        policy, chat_template_kwargs or {}, EpisodeSettings(), tools, environment_factory, None
    )
    sequences = _demonstrations(dataset, task, policy.max_seq_length, max_steps * batch_size, seed)

    prepare.keep_trainable_in_fp32(model)
    attach_methods(model)
    rate = (3e-4 if is_adapter else 2e-5) if learning_rate is None else learning_rate
    with (
        torch.random.fork_rng([policy.device] * (policy.device.type == "cuda")),
        torch.enable_grad(),
    ):
        torch.manual_seed(seed)  # for dropout
        steps = [sequences[i : i + batch_size] for i in range(0, len(sequences), batch_size)]
        with THREADS.following_the_load(policy.device):
            losses = _train(policy, steps, rate)
    if is_adapter:
        warm_weights.remember(model)
    return losses


def _train(
    policy: Policy, steps: Sequence[Sequence[TokenSequence]], learning_rate: float
) -> list[float]:
    model, scorer, guard = (
        policy.model,
        Scorer(policy, policy.checkpointing),
        GradientGuard(policy.dtype),
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, weight_decay=0.0)
    # The usual first scale, 2**16, would cost a short run many of its steps.
    scaler = torch.amp.GradScaler(
        policy.device.type, 2.0**10, enabled=policy.dtype == torch.float16
    )
    losses, bar = [], progress_bar("Warm start", "steps", steps)
    model.train()
    model.zero_grad()
    for number, step in enumerate(bar):
        tokens = sum(sequence.scored for sequence in step)
        for attempt in scorer.attempts(step):
            with attempt:
                total = 0.0
                for batch in attempt.micro_batches:
                    total += _backward(-scorer.score(batch, 1.0).logprobs.sum() / tokens, scaler)
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - number / len(steps))
        guard.skips(model, has_scaler=scaler.is_enabled())
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        losses.append(total)
        bar.set_postfix_str(f"loss {total:.3g}", refresh=False)
    return losses


def _backward(loss: torch.Tensor, scaler: torch.amp.GradScaler) -> float:
    scaler.scale(loss).backward()
    return loss.item()


def _demonstrations(
    dataset: Any, task: Task, max_seq_length: int, count: int, seed: int
) -> list[TokenSequence]:
    """All that the steps will use are read first, so that a bad row stops the warm start before it changes a weight."""
    if isinstance(dataset, Mapping | str):
        raise TypeError(
            f"The data set is a {type(dataset).__name__}. Pass its rows, or fastgrpo.load_prompts(file)."
        )
    fitting, too_long = list[TokenSequence](), 0
    for index, row in _shuffled(dataset, count, seed):
        try:
            sequence = demonstration(row, task)
        except ValueError as error:
            raise ValueError(f"In row {index} of the warm start's data, {error}") from None
        if len(sequence.prompt_ids) + len(sequence.completion_ids) > max_seq_length:
            too_long += 1
        else:
            fitting.append(sequence)
        if len(fitting) == count:
            break
    if not fitting:
        cause = (
            f"No row fits in max_seq_length={max_seq_length}. Raise it"
            if too_long
            else "There are no rows. Add some"
        )
        raise ValueError(f"The warm start has nothing to train on. {cause}.")
    if too_long:
        logger.warning(
            "fastgrpo: the warm start skips %d rows that are over max_seq_length.", too_long
        )
    again = (
        each
        for lap in itertools.count()
        for each in random.Random(seed + lap).sample(fitting, len(fitting))
    )
    return fitting + list(itertools.islice(again, count - len(fitting)))


def _shuffled(dataset: Any, count: int, seed: int) -> Iterator[tuple[int, object]]:
    """A stream cannot be shuffled, and may never end."""
    dataset = list(frames.records(dataset)) if frames.is_frame(dataset) else dataset
    if (size := number_of_rows(dataset)) is None:
        return enumerate(itertools.islice(dataset, 100 * count))
    return ((index, dataset[index]) for index in random.Random(seed).sample(range(size), size))
