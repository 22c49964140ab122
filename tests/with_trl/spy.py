"""Sees what fastgrpo's own code did for a trainer, so that no test can pass by way of TRL's."""

from dataclasses import dataclass, field

import torch

from fastgrpo.model import engines, scoring
from fastgrpo.modeling.activations import Keep


@dataclass
class Work:
    rollouts: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    params: list = field(default_factory=list)
    engines: set = field(default_factory=set)
    passes: list = field(default_factory=list)  # with a gradient, each as its inputs and whether it recomputes

    @property
    def packed_passes(self):
        return sum(inputs.attention is not None for inputs, _ in self.passes)


def watch(monkeypatch):
    work, generate, predict = Work(), engines.generate, scoring.predict

    def generating(runtime, prompts, params):
        work.rollouts.append(generate(runtime, prompts, params))
        work.prompts += prompts
        work.params.append(params)
        work.engines.add(type(engines.best_engine(runtime)).__name__)
        return work.rollouts[-1]

    def predicting(runtime, inputs, temperature, keep=Keep.ALL):
        if torch.is_grad_enabled():
            work.passes.append((inputs, keep.recomputes))
        return predict(runtime, inputs, temperature, keep)

    monkeypatch.setattr(engines, "generate", generating)
    monkeypatch.setattr(scoring, "predict", predicting)
    return work
