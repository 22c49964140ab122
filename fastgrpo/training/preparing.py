"""Adds to a batch what the policy's loss needs, and only a pass through the model can give."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fastgrpo.training.batch import Batch, with_weights
from fastgrpo.training.learner import Learner
from fastgrpo.training.losses import PolicyLoss


def with_fixed_logprobs(
    batch: Batch, learner: Learner, loss: PolicyLoss, *, is_reused: bool = False
) -> Batch:
    """Adds the log-probs that later steps cannot compute: the sampler's, and the reference's."""
    settings = loss.settings
    samples = batch.samples
    if is_reused:
        found = learner.read(batch, "logprobs", loss.needs, settings.temperature)
        pairs = zip(samples, found, strict=True)
        samples = [replace(sample, old_logprobs=values) for sample, values in pairs]
    if settings.beta > 0 and settings.kl_estimator == "k3":
        found = learner.read(batch, "logprobs", loss.needs, settings.temperature, loss.reference)
        pairs = zip(samples, found, strict=True)
        samples = [replace(sample, ref_logprobs=values) for sample, values in pairs]
    return replace(batch, samples=samples)


def as_step(batch: Batch, learner: Learner, loss: PolicyLoss) -> Batch:
    """Adds what depends on all of one optimizer step's tokens."""
    settings = loss.settings
    if settings.top_entropy_quantile < 1:
        batch = _with_entropy_masks(
            batch, learner, settings.top_entropy_quantile, settings.temperature
        )
    if loss.teacher:
        batch = _with_teacher_states(batch, learner.own_places(batch, loss), loss)
    return with_weights(batch, settings.loss_type, settings.max_completion_length)


def _with_teacher_states(step: Batch, places: Sequence[int], loss: PolicyLoss) -> Batch:
    """One pass of the teacher for the whole step, so that it need not stay on the device."""
    assert loss.teacher
    samples = list(step.samples)
    found = loss.teacher.read([samples[place] for place in places], loss.settings.teacher_tokens)
    for place, states in zip(places, found, strict=True):
        samples[place] = replace(samples[place], teacher_states=states)
    return replace(step, samples=samples)


def _with_entropy_masks(step: Batch, learner: Learner, share: float, temperature: float) -> Batch:
    """Marks the `share` of the step's tokens whose entropy is highest."""
    found = learner.read(step, "entropy", lambda sample: sample.scored > 0, temperature)
    entropies = [own or () for own in found]
    values = [value for own in entropies for value in own]
    if not values:
        return step
    lowest = torch.tensor(values, dtype=torch.float64).quantile(1 - share).item()
    samples = []
    for sample, own in zip(step.samples, entropies, strict=True):
        samples.append(replace(sample, entropy_mask=tuple(value >= lowest for value in own)))
    return replace(step, samples=samples)
