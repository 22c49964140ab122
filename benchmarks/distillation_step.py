"""`python -m benchmarks.distillation_step`: the time and memory of a step with a teacher.

Run it once for each library, since the memory is that of the whole process.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import word_problems
from benchmarks.tasks import TASKS
from benchmarks.training import new_adapter
from fastgrpo.bench import contenders
from fastgrpo.bench.meter import Meter, peak_bytes
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.data import demo
from fastgrpo.data.rows import Rows
from fastgrpo.fast_model import FastModel
from fastgrpo.patches.loading import dtype_keyword
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.distillation_step", description=__doc__
    )
    add = parser.add_argument
    add("library", choices=["fastgrpo", "trl"])
    add("--model", default=demo.MODEL)
    add("--teacher", default=TASKS["needle"].model)
    add("--rows", type=int, default=32, help="completions in a step")
    add("--tokens", type=int, default=64, help="in each")
    add("--steps", type=int, default=3, help="of which the first is not counted")
    add("--micro-batch", type=int, default=8, help="for TRL")
    add("--teacher-tokens", type=int, help="for fastgrpo")
    options = parser.parse_args(argv)

    meter = Meter(options.steps)
    rows = list(Rows.of(word_problems.rows()[0]).as_chat(None))
    with new_adapter(options.model) as adapter:
        config = contenders.shared_config(str(Path(adapter).with_name("output")))
        config |= {"max_steps": options.steps, "max_completion_length": options.tokens}
        config |= {"learning_rate": 1e-6}
        make = _ours if options.library == "fastgrpo" else _trls
        trainer = make(options, adapter, config, rows)
        trainer.add_callback(meter)
        trainer.train()
    print(f"{statistics.median(meter.seconds[1:]):.1f} s, {peak_bytes() / 2**30:.2f} GiB")


def _ours(options: Any, adapter: str, config: dict[str, Any], rows: list[Any]) -> Any:
    model, _ = FastModel.from_pretrained(adapter, load_in_4bit=False)
    args = GRPOConfig(
        **config,
        per_device_train_batch_size=options.rows,
        generation_kwargs={"ignore_eos": True},
        teacher_tokens=options.teacher_tokens,
    )
    return GRPOTrainer(model, args=args, train_dataset=rows, teacher=options.teacher)


def _trls(options: Any, adapter: str, config: dict[str, Any], rows: list[Any]) -> Any:
    """It has no groups, so it gets each prompt eight times."""
    import datasets
    import trl

    model = contenders.plain_model(options.model, adapter)
    dtype = model.dtype
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, **dtype_keyword(dtype))
    del config["num_generations"]
    args = trl.DistillationConfig(
        **config,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=options.rows // options.micro_batch,
        generation_kwargs={"min_new_tokens": options.tokens},
        gradient_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
    )
    repeated = [{"prompt": row["prompt"]} for row in rows for _ in range(GROUP_SIZE)]
    return trl.DistillationTrainer(
        model,
        teacher_model=teacher,
        args=args,
        train_dataset=datasets.Dataset.from_list(repeated),
        processing_class=AutoTokenizer.from_pretrained(options.model),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
