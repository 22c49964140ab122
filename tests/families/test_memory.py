"""`fastgrpo plan` against the live tensors of a real step, for every family."""

import pytest
import transformers

from fastgrpo.bench.counter import Counter
from fastgrpo.cli import plan
from fastgrpo.patches.dispatch import model_tensors
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.policy import Policy
from tests import tiny
from tests.device import DEVICE
from tests.families import models
from tests.training.runs import make_trainer

PROMPT, COMPLETION = 64, 64


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the estimate's promise is for a CPU")
@pytest.mark.parametrize(
    "checkpointing", ["auto", pytest.param("on", marks=pytest.mark.matrix_only)]
)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_the_plan_is_within_15_percent_of_a_real_step(
    family, tmp_path, request, name, checkpointing
):
    if name == "granite_hybrid" and transformers.__version__.startswith("5.15."):
        reason = "the plan leaves out the large temporary products of this release's Mamba scan, as docs/memory.md says"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    model = tiny.load(family(name), {"use_gradient_checkpointing": checkpointing == "on" or "auto"})
    settings = {
        "num_generations": 8,
        "max_completion_length": COMPLETION,
        "generation_kwargs": {"ignore_eos": True},
    }
    rewards, rows = (lambda **_: [0.0, 1.0] * 4), [{"prompt": "a" * PROMPT}]
    trainer = make_trainer(
        model, tmp_path, rewards, rows, optim="adamw_torch", max_steps=1, **settings
    )
    assert best_engine(Policy.of(model))
    assert trainer._scorer.footprint
    # The estimate is of what a step needs, so the cache gives way.
    trainer._scorer.policy.memory.update_needs_cache = True
    with Counter("cpu", model_tensors(model)) as counter:
        trainer.train()
    flags = f"--max-seq-length {PROMPT + COMPLETION} --prompt-tokens {PROMPT} --lora-rank 4".split()
    estimate = plan.forecast(
        plan.parse(["--model", family(name), "--checkpointing", checkpointing, *flags])
    )
    assert estimate.peak == pytest.approx(counter.peak_bytes, rel=0.15)
