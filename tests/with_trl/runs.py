"""TRL's trainer on any release, patched and not."""

import dataclasses
import importlib
import inspect

import peft
import pytest
import torch

import fastgrpo
from tests import tiny
from tests.device import DEVICE
from tests.training.runs import ROWS, SETTINGS


def trl():
    return importlib.import_module("trl")


def fields():
    return {field.name for field in dataclasses.fields(trl().GRPOConfig)}


def need(*names):
    """Skips, and says so, on a release that lacks one of these settings or trainer arguments."""
    if (
        missing := set(names)
        - fields()
        - set(inspect.signature(trl().GRPOTrainer.__init__).parameters)
    ):
        pytest.skip(f"TRL {trl().__version__} has no {sorted(missing)[0]}")


def text_checksum(completions, **_):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(text.encode()) % 7 / 3 for text in texts]


def make(model, folder, rows=ROWS, trainer=None, kind=None, **settings):
    args = trl().GRPOConfig(output_dir=str(folder), **SETTINGS | {"bf16": False} | settings)
    arguments = {"reward_funcs": text_checksum, "processing_class": tiny.tokenizer()} | (
        trainer or {}
    )
    rows = (
        pytest.importorskip("datasets").Dataset.from_list(rows) if isinstance(rows, list) else rows
    )
    return (kind or trl().GRPOTrainer)(model=model, args=args, train_dataset=rows, **arguments)


def plain_model(folder, adapter=None):
    model = tiny.plain(folder, attn_implementation="eager").to(DEVICE)
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model


def unpatched(model, folder, rollouts=None, **settings):
    """TRL's own trainer. It is handed `rollouts`, if there are any, in place of what it would sample."""
    fastgrpo.unpatch()
    if not hasattr(model, "warnings_issued"):
        getattr(model, "get_base_model", lambda: model)().warnings_issued = {}
    if settings.get(
        "gradient_checkpointing"
    ):  # Some releases switch to the reentrant kind, which needs this.
        model.enable_input_require_grads()
    waiting = iter(rollouts or ())

    def replay(input_ids, **_):
        torch.randint(2**62, ())  # as the engine did, so that TRL shuffles the same way
        rows = [torch.tensor(group[0].token_ids) for group in next(waiting)]
        rows = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=tiny.PAD)
        return torch.cat([input_ids, rows.to(input_ids.device)], 1)

    if rollouts:
        model.generate = replay
    return make(model, folder, **settings)
