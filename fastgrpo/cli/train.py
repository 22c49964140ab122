"""`fastgrpo train`: loads the data and the model, trains, and scores held-out prompts before and after."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.cli import jobs, names, prompts, settings, trained
from fastgrpo.cli.settings import Job
from fastgrpo.data import demo, reasoning_gym
from fastgrpo.data.rows import Rows
from fastgrpo.episodes.prompts import ROWS_WITHOUT_DATA
from fastgrpo.evaluation import constant, intervals
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.policy import VllmSettings
from fastgrpo.rewards import answer_match
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.run_logger import REPORT
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.training.warm_start import warm_start
from fastgrpo.util.text import printable


def run(argv: Sequence[str]) -> None:
    # Check the settings, rewards and data first, because the model is slow to load.
    job, config = settings.split(given := settings.merged(argv))
    rewards, agent = names.find_rewards(job), names.find_agent(job)
    train_rows, held_out = _rows(job, config, rewards)
    examples = job.warm_start_data and prompts.read(job.warm_start_data, job.split, job, [])
    if examples and job.eval_share and not (examples := examples.without(held_out)):
        raise ValueError(
            "Every prompt in --warm-start-data is also held out. Give it other examples."
        )
    folder, start = Path(config.output_dir), None
    if not job.dry_run:
        folder.mkdir(parents=True, exist_ok=True)
        start = Checkpoints(folder).starting_point(
            config.resume_from_checkpoint, overwrite=config.overwrite_output_dir
        )

    model, tokenizer = _model(job, config)
    train_rows, held_out = (
        prompts.for_model(rows, job, tokenizer) for rows in (train_rows, held_out)
    )
    trainer = GRPOTrainer(model, rewards, config, train_rows, held_out or None, tokenizer, **agent)
    trainer.job = jobs.to_keep(
        {"model": job.model} | given | {"reward": names.reward_names(job) or None}
    )

    def say(text: str) -> None:
        if trainer.is_world_process_zero():
            print(printable(text), flush=True)

    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    say(f"Model: {job.model} on {model.device}, with {count:,} weights to train")
    if job.data or not names.has_environment(job):
        say(f"Data: {len(train_rows):,} prompts from {job.data or demo.DESCRIPTION}")
    is_accuracy = (
        rewards == [answer_match]
        and config.reward_weights is None
        and not names.has_environment(job)
    )

    scores: list[Tensor] = []  # each held-out prompt's reward, in each evaluation

    def report(when: str) -> None:
        if held_out and not job.dry_run:
            trainer.evaluate()
            scores.append(trainer.held_out_rewards)
            score = (intervals.share if is_accuracy else intervals.mean)(scores[-1]).shown(
                share=is_accuracy, signed=False
            )
            say(
                f"Held-out {'accuracy' if is_accuracy else 'reward'} {when}: {score} on {len(scores[-1]):,} prompts"
            )

    report("before")
    if examples and not start:  # A checkpoint has had its warm start.
        losses = warm_start(
            model,
            prompts.for_model(examples, job, tokenizer),
            max_steps=job.warm_start_steps,
            learning_rate=job.warm_start_learning_rate,
            chat_template_kwargs=config.chat_template_kwargs,
            tools=agent["tools"],
            environment_factory=agent["environment_factory"],
            seed=config.seed,
        )
        say(
            f"Warm start: the loss went from {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses)} steps"
        )
        report("after the warm start")
    if job.dry_run:
        trainer.dry_run()
        return
    if trainer.is_world_process_zero():
        jobs.note_as_trusted(folder, trainer.describe_job())
    trainer.train(start or False)
    report("after")
    if scores:
        change = intervals.mean(scores[-1] - scores[0]).shown(share=is_accuracy, signed=True)
        say(
            f"Change: {change}. The brackets hold 95% intervals, so believe a change whose interval leaves out 0."
        )
        if line := constant.describe(rewards, held_out):
            say(line)
        trainer.create_model_card()
    kind = "adapter" if isinstance(model, PeftModel) else "model"
    say(f"The {kind} is in {folder}, and the report in {folder / REPORT}")
    say(f"Try it with: fastgrpo chat {shlex.quote(str(folder))}")


def _rows(job: Job, config: GRPOConfig, rewards: list[Callable[..., Any]]) -> tuple[Rows, Rows]:
    """The training rows, and the held-out ones."""
    if job.data is None and names.has_environment(job):
        if config.max_steps <= 0 and not job.dry_run:
            raise ValueError(
                "An environment never runs out of problems. Say how long to train, as in --max-steps 100."
            )
        train_rows, held_out = (
            prompts.without_data(ROWS_WITHOUT_DATA),
            prompts.without_data(job.eval_episodes),
        )
    elif job.data is None:
        train_rows, held_out = map(Rows.of, demo.rows())
    else:
        train_rows, held_out = prompts.read(job.data, job.split, job, rewards), Rows.of([])
        if job.eval_share is not None:
            train_rows, held_out = train_rows.hold_out(job.eval_share)
        elif job.data.startswith(reasoning_gym.PREFIX) and job.eval_data is None:
            held_out = prompts.read(job.data, job.eval_split, job, rewards)
    return train_rows, held_out if job.eval_data is None else prompts.read(
        job.eval_data, job.eval_split, job, rewards
    )


def _model(job: Job, config: GRPOConfig) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    bits: dict[str, Any] = {"load_in_4bit": job.load_in_4bit}
    if not job.full_finetuning:
        bits = trained.quantisation(job, default=None if config.use_cpu else 4)
    model, tokenizer = FastModel.from_pretrained(
        job.model,
        job.max_seq_length,
        job.dtype,
        **bits,
        full_finetuning=job.full_finetuning,
        engine=job.engine,
        fast_inference=job.engine == "auto",
        max_lora_rank=max(job.lora_rank, VllmSettings.max_lora_rank),
        gpu_memory_utilization=job.gpu_memory_utilization,
        use_gradient_checkpointing="offload" if job.offload else "auto",
        offload_embedding=job.offload_embedding,
        device_map="cpu" if config.use_cpu else None,
        trust_remote_code=job.trust_remote_code,
        allow_pickle=job.allow_pickle,
    )
    if not (job.full_finetuning or isinstance(model, PeftModel)):
        alpha = job.lora_rank if job.lora_alpha is None else job.lora_alpha
        model = FastModel.get_peft_model(
            model,
            r=job.lora_rank,
            lora_alpha=alpha,
            random_state=config.seed,
            finetune_vision_layers=job.finetune_vision_layers,
            finetune_experts=job.finetune_experts,
        )
    return model, tokenizer
