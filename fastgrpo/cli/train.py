"""`fastgrpo train`: loads the data and the model, trains, and scores held-out prompts."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.cli import default_reward, jobs, names, prompts, settings, trained
from fastgrpo.cli.held_out import HeldOutScores
from fastgrpo.data import demo, reasoning_gym
from fastgrpo.data.rows import Rows
from fastgrpo.episodes.prompts import ROWS_WITHOUT_DATA
from fastgrpo.evaluation import constant
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.policy import Policy, VllmSettings
from fastgrpo.rewards import answer_match
from fastgrpo.runs.folder import REPORT, RunFolder
from fastgrpo.settings.catalog import Job
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.trainer import GRPOTrainer
from fastgrpo.training.warm_start import warm_start
from fastgrpo.util.text import printable

Rewards = list[Callable[..., Any]]


def run(argv: Sequence[str]) -> None:
    # Check the settings, rewards and data first, because the model is slow to load.
    given = settings.merged(argv)
    job, config = settings.split(given)
    rewards = names.find_rewards(job)
    agent = names.find_agent(job)
    train_rows, held_out = _rows(job, config, rewards)
    if not job.reward:
        job = default_reward.with_reward(job, train_rows)
        rewards = names.find_rewards(job)
    examples = _warm_start_examples(job, held_out)
    folder = Path(config.output_dir)
    start = _starting_point(folder, job, config)

    model, tokenizer = _model(job, config)
    train_rows = prompts.for_model(train_rows, job, tokenizer)
    held_out = prompts.for_model(held_out, job, tokenizer)
    trainer = GRPOTrainer(
        model,
        rewards,
        config,
        train_dataset=train_rows,
        eval_dataset=held_out or None,
        processing_class=tokenizer,
        teacher=job.teacher,
        **agent,
    )
    reward_names = names.reward_names(job) or None
    commit = Policy.of(model).origin.commit
    trainer.job = jobs.to_keep(
        {"model": job.model, **given, "revision": commit, "reward": reward_names}
    )
    _introduce(trainer, job, model, train_rows)

    is_accuracy = (
        rewards == [answer_match] and config.reward_weights is None and not job.makes_problems
    )
    is_wanted = bool(held_out) and not job.dry_run
    scores = HeldOutScores(trainer, partial(_say, trainer), is_accuracy, is_wanted)
    if start:
        scores.recall(start)
    else:
        scores.measure("before")
    if examples and not start:  # A checkpoint has had its warm start.
        losses = _warm_up(model, prompts.for_model(examples, job, tokenizer), job, config, agent)
        change = f"from {losses[0]:.3g} to {losses[-1]:.3g}"
        _say(trainer, f"Warm start: the loss went {change} in {len(losses)} steps")
        scores.measure("warm")
    if job.dry_run:
        trainer.dry_run()
        return

    if trainer.is_world_process_zero():
        jobs.note_as_trusted(folder, trainer.describe_job())
    trainer.train(start or False)
    scores.measure("after")
    if scores.is_wanted:
        scores.conclude(constant.describe(rewards, held_out))
        if config.push_to_hub:
            trainer.push_to_hub("Add the held-out score")
    kind = "adapter" if isinstance(model, PeftModel) else "model"
    step = Policy.of(model).run.step
    _say(
        trainer, f"The {kind} of step {step:,} is in {folder}, and the report in {folder / REPORT}"
    )
    command = "serve" if agent["agent"] else "chat"
    _say(trainer, f"Try it with: fastgrpo {command} {shlex.quote(str(folder))}")


def _say(trainer: GRPOTrainer, text: str) -> None:
    if trainer.is_world_process_zero():
        print(printable(text), flush=True)


def _introduce(trainer: GRPOTrainer, job: Job, model: nn.Module, train_rows: Rows) -> None:
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    _say(trainer, f"Model: {job.model} on {model.device}, with {count:,} weights to train")
    if job.data or not job.makes_problems:
        _say(trainer, f"Data: {len(train_rows):,} prompts from {job.data or demo.DESCRIPTION}")
    if not trainer.has_rewards:
        _say(trainer, "Reward: none, so the teacher teaches alone")
    if job.reward == ["json_match"]:
        _say(trainer, "Reward: json_match, which gives credit for each field")


def _starting_point(folder: Path, job: Job, config: GRPOConfig) -> Path | None:
    if job.dry_run:
        return RunFolder(folder).checkpoints.chosen(config.resume_from_checkpoint)
    folder.mkdir(parents=True, exist_ok=True)
    return RunFolder(folder).starting_point(
        config.resume_from_checkpoint, overwrite=config.overwrite_output_dir
    )


def _rows(job: Job, config: GRPOConfig, rewards: Rewards) -> tuple[Rows, Rows]:
    """The training rows, and the held-out ones."""
    if job.data is not None:
        train_rows, held_out = _rows_from_data(job.data, job, rewards)
    elif job.makes_problems:
        if config.max_steps <= 0 and not job.dry_run:
            raise ValueError(
                "Without --data, the problems never run out. Say how long to train, as in "
                "--max-steps 100."
            )
        train_rows = prompts.without_data(ROWS_WITHOUT_DATA)
        held_out = prompts.without_data(job.eval_episodes)
    else:
        train_rows, held_out = map(Rows.of, demo.rows())
    if job.eval_data is not None:
        held_out = prompts.read_held_out(job.eval_data, job.eval_split, job, rewards)
    return train_rows, held_out


def _rows_from_data(source: str, job: Job, rewards: Rewards) -> tuple[Rows, Rows]:
    rows = prompts.read(source, job.split, job, rewards)
    if job.eval_share is not None:
        return rows.hold_out(job.eval_share, exact=job.exact_eval_share)
    if source.startswith(reasoning_gym.PREFIX) and job.eval_data is None:
        return rows, prompts.read_held_out(source, job.eval_split, job, rewards)
    return rows, Rows.of([])


def _warm_start_examples(job: Job, held_out: Rows) -> Rows | None:
    if not job.warm_start_data:
        return None
    examples = prompts.read(job.warm_start_data, job.split, job, rewards=[])
    if examples and not job.has_environment:
        examples = examples.without(held_out)
        if not examples:
            raise ValueError(
                "Every prompt in --warm-start-data is also held out. Give it other examples."
            )
    return examples


def _warm_up(
    model: nn.Module, examples: Rows, job: Job, config: GRPOConfig, agent: Mapping[str, Any]
) -> list[float]:
    return warm_start(
        model,
        examples,
        max_steps=job.warm_start_steps,
        learning_rate=job.warm_start_learning_rate,
        chat_template_kwargs=config.chat_template_kwargs,
        tools=agent["tools"],
        environment_factory=agent["environment_factory"],
        seed=config.seed,
    )


def _model(job: Job, config: GRPOConfig) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    model, tokenizer = FastModel.from_pretrained(
        job.model,
        max_seq_length=job.max_seq_length,
        dtype=job.dtype,
        revision=job.revision,
        load_in_4bit=job.load_in_4bit,
        full_finetuning=job.full_finetuning,
        engine=job.engine,
        fast_inference=job.fast_inference,
        max_lora_rank=max(job.lora_rank, VllmSettings.max_lora_rank),
        gpu_memory_utilization=job.gpu_memory_utilization,
        use_gradient_checkpointing="offload" if job.offload else "auto",
        offload_embedding=job.offload_embedding,
        device_map="cpu" if config.use_cpu else None,
        trust_remote_code=job.trust_remote_code,
        allow_pickle=job.allow_pickle,
    )
    trained.say_which_step(job.model, model)
    if not (job.full_finetuning or isinstance(model, PeftModel)):
        model = FastModel.get_peft_model(
            model,
            r=job.lora_rank,
            lora_alpha=job.lora_alpha,
            random_state=config.seed,
            finetune_vision_layers=job.finetune_vision_layers,
            finetune_experts=job.finetune_experts,
        )
    return model, tokenizer
