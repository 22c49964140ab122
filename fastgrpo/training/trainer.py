"""`GRPOTrainer`, a thin front on `transformers.Trainer`.

`training_step` is the whole algorithm. transformers runs the optimizer and the callbacks.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, SchedulerType, TrainOutput
from transformers.utils import is_in_notebook

from fastgrpo.data.rows import findable
from fastgrpo.episodes.agents import Agent
from fastgrpo.episodes.overlap import keys_of_groups
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.prompts import (
    ROWS_WITHOUT_DATA,
    PromptSource,
    in_batches,
)
from fastgrpo.episodes.reward_models import Reward, as_functions
from fastgrpo.episodes.rollout_func import call_rollout_func
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.episodes.types import Prompt
from fastgrpo.layers.lora import has_live_adapter
from fastgrpo.patches import trainer as shims
from fastgrpo.patches.attributes import replaced
from fastgrpo.policy import warm_weights
from fastgrpo.policy.memory import resolved_checkpointing
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import keep_trainable_in_fp32
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.scoring import Scorer
from fastgrpo.policy.teacher import Teacher
from fastgrpo.policy.threads import THREADS
from fastgrpo.runs.checkpoints import Checkpoints, Resume, first_step
from fastgrpo.runs.drive import FLUSH_REMINDER
from fastgrpo.runs.progress import LivePlot, ProgressBar
from fastgrpo.runs.recorder import kept_step
from fastgrpo.training import jobs, setup
from fastgrpo.training.advantages import AdvantageFunction
from fastgrpo.training.assignment import Assignment
from fastgrpo.training.batch import Batch, make_batch
from fastgrpo.training.clock import SavingByTheClock
from fastgrpo.training.collapse import CollapseWatch
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.dry_run import DryRun
from fastgrpo.training.early_stopping import EarlyStopping
from fastgrpo.training.epochs import Epochs
from fastgrpo.training.held_out import HeldOutMetrics
from fastgrpo.training.hints import Hints
from fastgrpo.training.late_changes import LateChanges
from fastgrpo.training.learner import Learner, Stats, total_loss
from fastgrpo.training.losses import LossFunction, PolicyLoss
from fastgrpo.training.metrics import loss_metrics
from fastgrpo.training.monitoring import Monitor, introduction
from fastgrpo.training.preparing import as_step, with_fixed_logprobs
from fastgrpo.training.preview import first_prompt
from fastgrpo.training.resume_state import ResumeState, saved_steering
from fastgrpo.training.rollouts import Rollouts
from fastgrpo.training.run_settings import RunSettings, batch_size_to_keep, keep_learning_rate
from fastgrpo.training.saving import Saver
from fastgrpo.training.schedule import Schedule
from fastgrpo.training.stages import evaluate_stages
from fastgrpo.training.steering import Steering
from fastgrpo.training.step_size import StepSize, pull_of_a_teacher
from fastgrpo.util.ranks import Ranks
from fastgrpo.util.text import printable


class GRPOTrainer(Trainer):
    """Trains a model, or its adapter, with GRPO. TRL's arguments mean what they mean there.

    `loss_func` and `advantage_func` replace the loss of each token and the advantages, as
    docs/api.md shows. docs/agents.md describes `tools`, `environment_factory` and `environment`,
    docs/own-agent.md `agent`, and docs/teaching.md `teacher`.
    """

    job: Mapping[str, Any] | None = None  # The command line knows more of it than the trainer can.
    held_out_rewards: Tensor  # each prompt's mean, in the latest evaluation
    # Each call of `train` makes these anew.
    _rollouts: Rollouts
    _steering: Steering | None = None

    def __init__(
        self,
        model: str | nn.Module,
        reward_funcs: Reward | Sequence[Reward] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Any] | None = None,
        eval_dataset: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase
        | Sequence[PreTrainedTokenizerBase | None]
        | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        *,
        peft_config: peft.PeftConfig | None = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        environment: Factory | None = None,
        agent: Agent | None = None,
        teacher: str | nn.Module | None = None,
        loss_func: LossFunction | None = None,
        advantage_func: AdvantageFunction | None = None,
    ) -> None:
        args = setup.checked_config(args, eval_dataset)
        setup.refuse_overrides(self)
        model, policy = setup.prepare_model(model, processing_class, peft_config, args)
        self.rollout_func = rollout_func
        self._policy = policy
        self._schedule = Schedule.of(args)
        self._players: dict[str, Any] = {
            "tools": tools,
            "environment_factory": environment_factory,
            "environment": environment,
            "agent": agent,
        }

        template = args.chat_template_kwargs or {}
        self._assignment = Assignment.of(
            policy,
            args,
            self._players,
            as_functions(reward_funcs, reward_processing_classes, args.device, template),
            train_dataset,
            has_rollout_func=rollout_func is not None,
            has_teacher=teacher is not None,
        )
        self._rules = self._assignment.rules
        self._rewards = self._assignment.rewards
        self.has_rewards = self._assignment.has_rewards
        for dataset in setup.datasets_in(train_dataset, eval_dataset):
            self._rules.check_images(dataset)
        if train_dataset is None and self._rules.task.makes_problems and args.max_steps > 0:
            train_dataset = [{}] * ROWS_WITHOUT_DATA  # The environment makes up each problem.

        # `Trainer` turns the cache off in the config, which would be saved with the model.
        with replaced(policy.model.config, use_cache=False):
            super().__init__(
                model=model,
                args=setup.trainer_arguments(args, policy, self._schedule),
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=policy.tokenizer,
                callbacks=callbacks,
                optimizers=optimizers,
            )
        self._ranks = Ranks(self.args.process_index, self.args.world_size)
        self._teacher = None
        if teacher is not None:
            self._teacher = Teacher(teacher, policy, offload=args.offload_teacher)
        self._set_up_learning(args, loss_func, advantage_func)
        self._set_up_records()
        self._saver.subjects.check(eval_dataset)
        self._given_settings = jobs.changed_settings(args)
        self._late_changes = LateChanges(self, args)

    def _set_up_learning(
        self,
        given: GRPOConfig,
        loss_func: LossFunction | None,
        advantage_func: AdvantageFunction | None,
    ) -> None:
        policy = self._policy
        shims.ensure_loss_scaling(self.accelerator)
        checkpointing = resolved_checkpointing(policy.checkpointing, given.requested_checkpointing)
        self._scorer = Scorer(policy, checkpointing, given.max_tokens_per_batch)
        self._learner = Learner(self._scorer, self._ranks, self._backward)
        self._make_batch = partial(
            make_batch,
            settings=self.args,
            reward_weights=self._rewards.weights,
            advantage_func=advantage_func,
        )
        self._loss = PolicyLoss(
            self.args,
            Reference(self.model),
            loss_func,
            has_rollout_func=self.rollout_func is not None,
            router_coefficient=setup.router_coefficient(given, policy),
            teacher=self._teacher,
        )

    def _set_up_records(self) -> None:
        self._saver = Saver(
            self,
            Policy.of(self.model),
            self._rewards.functions,
            self._ranks,
            has_environment=self._rules.task.has_environment,
        )
        shims.replace_checkpoints(self, self._saver.checkpoint)
        recorder = self._saver.recorder
        self._monitor = Monitor(recorder, speaks=self._ranks.is_first)
        self.add_callback(EarlyStopping(recorder, self._ranks))
        self.add_callback(SavingByTheClock(self._ranks))
        # A launcher's processes are not the notebook's kernel, so they print.
        can_plot = is_in_notebook() and self._ranks.count == 1
        self._progress = LivePlot(recorder) if can_plot else ProgressBar(recorder)
        if shims.drop_progress_bar(self):
            self.add_callback(self._progress)

    # One step

    def training_step(
        self, model: nn.Module, inputs: object, num_items_in_batch: object = None
    ) -> Tensor:
        """Computes the gradient for one optimizer step, and returns the loss."""
        number = self.state.global_step
        schedule = self._schedule
        self._start_step(model)
        with self._ranks.together(), self._ranks.signals.allowed():
            self._late_changes.check(self, is_training=True)
            batch = self._saver.state.batch
            new_groups: Sequence[ScoredGroup] = ()
            if batch is None or not schedule.can_reuse(batch, number):
                params = self._assignment.sampling(self.args, schedule.group_size)
                sampled = self._rollouts.next_batch(params, self.state)
                new_groups = sampled.first
                batch = self._make_batch(sampled.groups)
                if self._monitor.batch is None:
                    self._say(first_prompt(sampled.groups, self._rules.task, self._rewards))
                self._monitor.sampled(sampled, batch)
                self._saver.subjects.note_trained(keys_of_groups(sampled.groups))
                is_reused = schedule.steps_per_batch > 1
                batch = with_fixed_logprobs(batch, self._learner, self._loss, is_reused=is_reused)
            step = as_step(schedule.part_for(number, batch), self._learner, self._loss)
            stats = self._learner.run(step, self._loss)
        self._learner.average_gradients(model)
        self._finish_step(new_groups, batch, step, stats)
        return torch.tensor(total_loss(stats), device=self.args.device)

    def _start_step(self, model: nn.Module) -> None:
        self._monitor.start_step()
        self._policy.version = self.state.global_step
        self._ranks.seed(self.args.seed, self.state.global_step)
        self._keep_reference()  # A callback may have turned the KL on.
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # Schedule-free ones have modes too.
            self.optimizer.train()

    def _keep_reference(self) -> None:
        if self.args.beta:
            self._loss.reference.capture()
            self._saver.state.reference = self._loss.reference

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def _finish_step(
        self, new_groups: Sequence[ScoredGroup], batch: Batch, step: Batch, stats: Stats
    ) -> None:
        assert self._steering
        scaler = self.accelerator.scaler
        with self._ranks.together():
            metrics = loss_metrics(stats, step, self._loss)
            is_skipped = self._learner.skips_step(has_scaler=scaler is not None)
            if new_groups:
                self._steering.sampled(new_groups, self.state.global_step)
            if self._monitor.has_hints:
                self._steering.hinted()
            if not is_skipped:
                is_new = self._schedule.is_first_use(self.state.global_step)
                pull = pull_of_a_teacher(metrics.get("teacher_kl", 0.0), self.args.teacher_weight)
                self._steering.choose_rate(step, scaler, is_new=is_new, pull=pull)

        # Until here, a failure leaves the run as it was after the last step.
        number = self.state.global_step + 1
        self._saver.computed_step = number
        self._saver.state.batch = batch if self._schedule.can_reuse(batch, number) else None
        self._saver.state.skipped_steps += is_skipped
        self.state.num_input_tokens_seen += self._monitor.new_tokens
        self._rollouts.finish_step(drift=metrics.get("sampling/drift"))
        self._monitor.metrics.add(metrics, step.episodes)
        self._monitor.finish_step(number, step, self._policy.device)
        if self.args.flat_group_retries and self._monitor.gives_up():
            self.control.should_training_stop = True
            reason = "For a long time, no prompt had anything to teach."
            self._saver.recorder.note_stop(number, reason)

    # A whole run

    def train(self, resume_from_checkpoint: Resume = None, **kwargs: Any) -> TrainOutput:
        """Trains, and leaves the adapter, or the whole model if there is none, in `output_dir`.

        `resume_from_checkpoint` is a checkpoint, a folder of them, or True for `output_dir`.
        """
        setup.refuse_overrides(self)
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        prompts = self._epochs().prompts
        with (
            self._saver.holding_folder(resume_from_checkpoint) as checkpoint,
            self._saver.opened(checkpoint) as start,
            THREADS.following_the_load(self.args.device),
        ):
            self._settle_defaults(start)
            epochs = Epochs(prompts, self._schedule, self.args)
            settings = self._run_settings(epochs)
            self._saver.accept(settings, start, epochs.total_steps)
            self._start_run(epochs, start)
            steering = self._start_steering(start, settings)
            has_steps_left = first_step(start) < epochs.total_steps
            with (
                self._saver.running(checkpoint, has_steps_left=has_steps_left),
                shims.forward_restored(self.model),
            ):
                try:
                    with self._rollouts, steering.in_charge(self):
                        output = super().train(str(start) if start else None, **kwargs)
                finally:
                    self._progress.close()
                self._finish_run()
        return output

    def _settle_defaults(self, start: Path | None) -> None:
        """A resumed run keeps the rate and the batch size that it had, unless others are given."""
        if self._steering is None:
            setup.leave_the_rate_to_an_own_optimizer(self)
        if start:
            keep_learning_rate(self.args, start)
        self._late_changes.before_training(self)
        size = batch_size_to_keep(self.args, start) if start else None
        if size:
            self._schedule = setup.resize_batches(self, size)
            self._late_changes.accept("per_device_train_batch_size", "generation_batch_size")
            self._given_settings["per_device_train_batch_size"] = size

    def _run_settings(self, epochs: Epochs) -> RunSettings:
        return RunSettings.of(
            self.model,
            self.args,
            self._rewards.functions,
            epochs.prompts.dataset,
            self._rules.task.definitions,
            self._policy,
            self._teacher.name if self._teacher else None,
        )

    def _start_run(self, epochs: Epochs, start: Path | None) -> None:
        keep_trainable_in_fp32(self.model)
        hints = self._new_hints()
        state = ResumeState(epochs.queue(first_step(start)), self.accelerator.scaler, hints)
        self._saver.state = state
        self._keep_reference()
        if start:
            state.load(start, self._schedule.group_size, with_queue=not self.args.ignore_data_skip)
            warm_weights.restore(self._policy, start)
        self._rollouts = Rollouts(
            self._new_source, state.queue, self.args, self._schedule, self._ranks, hints
        )
        self._monitor = Monitor(
            self._saver.recorder, speaks=self._ranks.is_first, has_teacher=bool(self._teacher)
        )
        self._saver.recorder.job = self.describe_job()
        if self._ranks.is_first:
            self._say(introduction(self._scorer, self._schedule, self.args, start, self._teacher))

    def _new_hints(self) -> Hints | None:
        if self.args.hint_column is None:
            return None
        return Hints(self._rules.task, self.args, self._policy.max_seq_length)

    def _start_steering(self, start: Path | None, settings: RunSettings) -> Steering:
        step_size = watch = None
        if self.args.chooses_learning_rate:
            step_size = StepSize(self.args, has_adapter=has_live_adapter(self._policy.model))
        if self.args.detect_collapse:
            watch = CollapseWatch(self._policy, self._ranks, self._try_out)
        metrics = self._monitor.metrics
        steering = Steering(self._saver, self._ranks, metrics, step_size, watch, self._rollouts)
        saved = saved_steering(start) if start and settings.has_the_task_of(start) else None
        if saved:
            steering.load_state_dict(saved)
        if not self.args.save_only_model:
            self._saver.state.steering = steering.state_dict
        self._steering = steering
        return steering

    def _try_out(self, places: range) -> list[float]:
        return self._rollouts.try_out(places, self.state)

    def _finish_run(self) -> None:
        recorder = self._saver.recorder
        recorder.write_report()
        with self._ranks.together():
            if self._ranks.is_first:
                self.save_model()
        if recorder.ending:
            self._say(recorder.ending)
        if self._saver.folder.is_on_drive:
            self._say(FLUSH_REMINDER)

    def _say(self, line: str) -> None:
        if self._ranks.is_first:
            print(line, flush=True)

    def _epochs(self) -> Epochs:
        if self.train_dataset is None:
            advice = "Pass train_dataset, whose rows have a 'prompt' column."
            if self._rules.task.makes_problems:
                advice += (
                    " Or set max_steps, and let the environment or the agent make up the problems."
                )
            raise ValueError(f"There is nothing to train on. {advice}")
        return Epochs(PromptSource(self.train_dataset, self._rules), self._schedule, self.args)

    def _new_source(self, *, samples_ahead: bool = False) -> Source:
        task = self._rules.task
        function = None
        if self.rollout_func is not None:
            function = partial(call_rollout_func, self.rollout_func, self, task.chat)
        return Source(self._policy, self._rewards, task, function, samples_ahead)

    def describe_job(self) -> dict[str, Any]:
        """The job that the run's folder keeps, in the names of the command line's settings."""
        settings = jobs.settings_now(self._given_settings, self.args)
        if self.args.max_completion_length is None:
            settings["max_completion_length"] = self._policy.max_seq_length
        if self.job is not None:
            return {**self.job, **settings}
        program = jobs.of_a_program(
            self.model,
            self._policy,
            self._rewards.functions,
            self.train_dataset,
            self.eval_dataset,
            self._players,
        )
        if self._teacher:
            program["teacher"] = findable(self._teacher.name)
        return program | settings

    # Without training

    def dry_run(self, groups: int = 3, *, sampled: int = 16) -> None:
        """Samples as training would, prints the first `groups`, and says what to change.

        The advice is from `sampled` groups. Nothing is trained or written. A run that would resume
        is sampled with the weights of its checkpoint.
        """
        self._late_changes.check(self)
        epochs = self._epochs()
        dry_run = DryRun(
            epochs,
            self._new_source,
            self._make_batch,
            self._learner,
            self._loss,
            self.state,
            self._rewards,
            self._assignment.sampling(self.args, self._schedule.group_size),
            self._new_hints(),
        )
        checkpoints = Checkpoints(Path(self.args.output_dir))
        start = checkpoints.chosen(self.args.resume_from_checkpoint)
        with ExitStack() as stack:
            if start:
                self._say(printable(f"Sampling with the weights of {start}"))
                stack.enter_context(self._saver.with_weights_of(start, self._run_settings(epochs)))
            dry_run.run(groups, sampled)

    def evaluate_stages(self, checkpoint: Path) -> dict[str, Tensor]:
        """Call it before resuming from `checkpoint`, while the model is as it was loaded.

        Returns each held-out prompt's reward at the stages `before`, `warm` (if there was a warm
        start) and `resumed`.
        """
        settings = self._run_settings(self._epochs())
        return evaluate_stages(self._saver, self._policy, settings, checkpoint)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._saver.evaluating(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)

    def evaluation_loop(
        self, dataloader: list[list[Prompt]], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """The seed is fixed, so two evaluations differ only by the model."""
        self._late_changes.check(self)
        args = self.args
        params = args.sampling_params(self._eval_group_size, seed=args.seed)
        title = None if args.disable_tqdm else "Evaluating"
        self.callback_handler.eval_dataloader = dataloader
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()

        metrics = HeldOutMetrics(self._make_batch, self._learner, self._loss)
        with (
            torch.no_grad(),
            self._policy.evaluating(),
            self._ranks.together(),
            self._ranks.signals.allowed(),
            self._new_source() as source,
        ):
            for scored in score_prompts(source, dataloader, params, title, self.state, self._ranks):
                metrics.add(scored)
                self.control: Any = self.callback_handler.on_prediction_step(
                    args, self.state, self.control
                )
        self.held_out_rewards = metrics.scores.rewards
        recorder = self._saver.recorder
        step = recorder.history.kept_step or self.state.global_step
        recorder.note_evaluation(step, metrics.scores.completions)
        named = metrics.named(metric_key_prefix)
        prompts = sum(map(len, dataloader))
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=prompts)

    @property
    def _eval_group_size(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations

    # What else `Trainer` asks for

    def get_train_dataloader(self) -> DataLoader[dict[str, Any]]:
        return self._epochs().loader(self)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> list[list[Prompt]]:
        eval_dataset = self._saver.held_out(eval_dataset)
        if eval_dataset is None:
            raise ValueError(
                "There is nothing to evaluate on. "
                "Pass eval_dataset, whose rows have a 'prompt' column."
            )
        groups = math.ceil(self.args.per_device_eval_batch_size / self._eval_group_size)
        prompts = list(PromptSource(eval_dataset, self._rules).once())
        unseen = iter(self._saver.subjects.unseen(prompts))
        return list(in_batches(unseen, groups * self.args.world_size))

    def floating_point_ops(self, inputs: object) -> int:
        """`Trainer` would look for `input_ids` in a placeholder, and warn that there are none."""
        return 0

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return len(dataloader) * self._schedule.step_size

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        kind = self.args.lr_scheduler_type
        if self.args.chooses_learning_rate and self.args.is_left_alone("lr_scheduler_type"):
            kind = SchedulerType.CONSTANT_WITH_WARMUP  # The chosen rate falls by itself.
        with replaced(self.args, lr_scheduler_type=kind):
            scheduler = super().create_scheduler(*args, **kwargs)
        self._saver.config_over_checkpoint.remember(self.optimizer)
        return scheduler

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._monitor.metrics.pop(), num_tokens=self.state.num_input_tokens_seen)
            if self._saver.state.skipped_steps:
                logs["skipped_steps"] = self._saver.state.skipped_steps
        if "loss" in logs and self._steering and self._steering.rate is not None:
            logs["learning_rate"] = self._steering.rate
        if "train_loss" in logs:
            logs.update(kept_step(self.args, self.state))
        if "eval_reward" in logs:
            logs.update(self._saver.recorder.gains_with(self.state.global_step, logs).metrics())
        if "loss" in logs and self.args.log_completions:
            self._monitor.print_completions(self.args.num_completions_to_print)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the adapter, or the whole model if there is none."""
        if self.args.should_save:
            self._saver.save_model(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Saves the model in `output_dir`, and uploads it without that folder's other files."""
        return self._saver.uploads.push_to_hub(*args, **kwargs)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Writes README.md into `output_dir` again, with any evaluation since training."""
        self._saver.update_card()
