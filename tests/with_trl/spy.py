"""Sees what fastgrpo's own code did for a trainer, so that no test can pass by way of TRL's."""

from dataclasses import dataclass, field

import torch

from fastgrpo.layers.activations import Keep
from fastgrpo.policy import scoring
from fastgrpo.policy.engines import AutoEngine


@dataclass
class Work:
    rollouts: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    params: list = field(default_factory=list)
    engines: set = field(default_factory=set)
    passes: list = field(
        default_factory=list
    )  # with a gradient, each as its inputs and whether it recomputes

    @property
    def packed_passes(self):
        return sum(inputs.attention is not None for inputs, _ in self.passes)


def watch(monkeypatch):
    work, requests, step, predict = Work(), AutoEngine.requests, AutoEngine.step, scoring.predict
    submit, waiting, groups = (
        AutoEngine.submit,
        [],
        {},
    )  # The trainer gives requests new ids as it submits them.

    def requesting(engine, prompts, params):
        work.rollouts.append([[] for _ in prompts])
        waiting[:] = [group for group in work.rollouts[-1] for _ in range(params.n)]
        work.prompts += prompts
        work.params.append(params)
        work.engines.add(type(engine._inner_engine()).__name__)
        return requests(engine, prompts, params)

    def submitting(engine, request):
        if waiting:  # If not, the request is being sent again to another engine.
            groups[request.id] = waiting.pop(0)
        submit(engine, request)

    def stepping(engine):
        for completion in (ended := step(engine)):
            groups[completion.request_id].append(completion)
        return ended

    def predicting(policy, inputs, temperature, keep=Keep.ALL):
        if torch.is_grad_enabled():
            work.passes.append((inputs, keep.recomputes))
        return predict(policy, inputs, temperature, keep)

    monkeypatch.setattr(AutoEngine, "requests", requesting)
    monkeypatch.setattr(AutoEngine, "submit", submitting)
    monkeypatch.setattr(AutoEngine, "step", stepping)
    monkeypatch.setattr(scoring, "predict", predicting)
    return work
