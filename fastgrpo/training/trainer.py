"""`GRPOTrainer`. `training_step` is the whole algorithm, and transformers runs the optimizer and the callbacks."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import is_in_notebook

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.groups import GroupRunner
from fastgrpo.episodes.prompts import ROWS_WITHOUT_DATA, PromptRules, warn_of_overlap
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.reward_models import Reward, as_functions
from fastgrpo.episodes.rollout_func import call_rollout_func
from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.episodes.types import Prompt
from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trainer import drop_progress_bar, ensure_loss_scaling, forward_restored
from fastgrpo.patches.wrappers import through_wrapper
from fastgrpo.policy import warm_weights
from fastgrpo.policy.engines import best_engine
from fastgrpo.policy.memory import resolved_checkpointing
from fastgrpo.policy.prepare import keep_trainable_in_fp32
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.scoring import MicroBatch, Scorer, Scores, zero_loss
from fastgrpo.policy.threads import THREADS
from fastgrpo.runs import drive
from fastgrpo.runs.checkpoints import Resume, first_step
from fastgrpo.runs.progress import LivePlot, ProgressBar
from fastgrpo.runs.run_logger import RunLogger
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training import jobs, recipes, setup
from fastgrpo.training.advantages import AdvantageFunction, with_advantages
from fastgrpo.training.advice import StepTime, advice
from fastgrpo.training.checkpoint.saving import SavingTrainer
from fastgrpo.training.checkpoint.state import ResumeState
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.display import print_completions, why_nothing_is_learned
from fastgrpo.training.early_stopping import EarlyStopping
from fastgrpo.training.gradients import GradientGuard
from fastgrpo.training.late_changes import LateChanges
from fastgrpo.training.loaders import PromptLoaders
from fastgrpo.training.losses import LossFunction, LossStats, PolicyLoss, with_entropy_masks
from fastgrpo.training.metrics import Metrics, group_metrics, loss_metrics, merged
from fastgrpo.training.monitoring import Monitor, memory_plan
from fastgrpo.training.ranks import Ranks
from fastgrpo.training.rollouts import Rollouts
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.training.schedule import Schedule
from fastgrpo.training.types import Sample


class GRPOTrainer(PromptLoaders, SavingTrainer):
    """Trains a model, or its adapter, with GRPO. The arguments that TRL has mean what they mean there.

    `loss_func` and `advantage_func` replace the loss of each token and the advantages. docs/api.md has examples.
    `environment` is a text game, which docs/agents.md describes together with `tools` and `environment_factory`.
    """

    _rollouts: Rollouts  # made anew by each call of `train`
    job: Mapping[str, Any] | None = (
        None  # The command line knows more of it than the trainer can tell.
    )
    held_out_rewards: Tensor  # each prompt's mean, in the latest evaluation
    _reward_seconds: float  # of the latest evaluation or dry run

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
        loss_func: LossFunction | None = None,
        advantage_func: AdvantageFunction | None = None,
    ) -> None:
        args = GRPOConfig(output_dir="trainer_output") if args is None else args
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"args is a {type(args).__module__}.{type(args).__name__}. Pass a fastgrpo.GRPOConfig."
            )
        setup.refuse_overrides(self)
        if args.early_stopping_patience and eval_dataset is None:
            raise ValueError(
                "early_stopping_patience needs held-out prompts. Pass eval_dataset, for example from rows.hold_out(0.1)"
                ", or --eval-share 0.1 on the command line."
            )
        model, policy = setup.prepare_model(model, processing_class, peft_config, args)
        self.rollout_func, template = rollout_func, args.chat_template_kwargs or {}
        self._schedule = Schedule.of(args)
        episodes = EpisodeSettings.of(args)
        task = choose_task(
            policy,
            template,
            episodes,
            tools,
            environment_factory,
            environment,
            args.max_prompt_length,
        )
        self._rules = PromptRules(task, tokenises=rollout_func is None)
        for dataset in (
            train_dataset,
            *(eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]),
        ):
            self._rules.check_images(dataset)
        functions = as_functions(reward_funcs, reward_processing_classes, args.device, template)
        self._rewards = rewards = Rewards(functions, args.reward_weights, task.own_rewards)
        setup.check_combination(args, task, functions, has_rollout_func=rollout_func is not None)
        if train_dataset is None and task.has_environment and args.max_steps > 0:
            train_dataset = [
                {}
            ] * ROWS_WITHOUT_DATA  # The environment makes up each episode's problem.

        # `Trainer` turns the cache off in the config, which would outlive training and be saved with the model.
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
        ensure_loss_scaling(self.accelerator)
        self._ranks = Ranks(self.args.process_index, self.args.world_size)
        function = (
            None
            if rollout_func is None
            else partial(call_rollout_func, rollout_func, self, task.chat)
        )
        self._new_runner = partial(GroupRunner, policy, rewards, task, function)
        checkpointing = resolved_checkpointing(policy.checkpointing, args.requested_checkpointing)
        self._scorer = Scorer(policy, checkpointing, args.max_tokens_per_batch)
        self._with_advantages = partial(with_advantages, self.args, rewards.weights, advantage_func)
        self._loss = PolicyLoss(
            self.args, loss_func, rollout_func is not None, setup.router_coefficient(args, policy)
        )
        self._reference = Reference(self.model)
        self._guard = GradientGuard(policy.dtype)

        self._monitor = Monitor(self._ranks.is_first)
        self._run_logger = RunLogger()
        # A launcher's processes are not the notebook's kernel, so they print.
        self._progress = (
            LivePlot if is_in_notebook() and self._ranks.count == 1 else ProgressBar
        )()
        self.add_callback(self._run_logger)
        self.add_callback(EarlyStopping(partial(setattr, self._run_logger, "stop_reason")))
        self._given_settings = jobs.changed_settings(args)
        self._agent = {
            "tools": tools,
            "environment_factory": environment_factory,
            "environment": environment,
        }
        if drop_progress_bar(self):
            self.add_callback(self._progress)
        if (
            self._ranks.is_first and not task.has_environment
        ):  # There, rows with one prompt are different problems.
            warn_of_overlap(train_dataset, eval_dataset)
        self._late_changes = LateChanges(self, args)

    def training_step(
        self, model: nn.Module, inputs: object, num_items_in_batch: object = None
    ) -> Tensor:
        """Computes the gradient for one optimizer step, and returns the loss."""
        args, schedule, scorer, number = (
            self.args,
            self._schedule,
            self._scorer,
            self.state.global_step,
        )
        self._start_step(model)
        with self._ranks.together(), self._ranks.signals.allowed():
            self._late_changes.check(self, is_training=True)
            samples = self._resume_state.samples
            if number % schedule.steps_per_batch == 0 or len(samples) != schedule.generation_size:
                sampled = self._rollouts.next_batch(
                    args.sampling_params(schedule.group_size), self.state
                )
                samples = self._with_advantages(sampled.groups)
                self._monitor.sampled(sampled, samples)
                samples = self._with_fixed_logprobs(
                    samples, schedule.group_size, reused=schedule.steps_per_batch > 1
                )

            step = self._with_entropy_masks(
                schedule.samples_for(number, samples), schedule.group_size
            )
            for attempt in scorer.attempts(self._own(step, schedule.group_size)):
                with attempt:  # If memory runs out, the next attempt has smaller micro-batches.
                    stats = []
                    for batch in attempt.micro_batches:
                        loss, observed = self._loss(self._score(batch), batch, step)
                        self._backward(loss)
                        stats.append(observed)
            total, drift = self._record_loss(stats, step, self._monitor.metrics)
        self._finish_step(model, samples, step, drift)
        return torch.tensor(total, device=args.device)

    @property
    def _score(self) -> Callable[[MicroBatch[Sample]], Scores]:
        """`Scorer.score`, with what the loss needs under the settings as they are now."""
        args = self.args
        kl_to = self._reference if args.beta and args.kl_estimator == "exact" else None
        return partial(
            self._scorer.score,
            temperature=args.temperature,
            kl_to=kl_to,
            trains_entropy=bool(args.entropy_coef),
            balances_experts=bool(self._loss.router_coefficient),
        )

    def _start_step(self, model: nn.Module) -> None:
        self._monitor.start_step()
        self._ranks.seed(self.args.seed, self.state.global_step)
        self._keep_reference()  # A callback may have turned the KL on.
        model.train()
        if callable(
            getattr(self.optimizer, "train", None)
        ):  # Schedule-free optimizers have modes too.
            self.optimizer.train()

    def _keep_reference(self) -> None:
        if self.args.beta:
            self._reference.capture()
            self._resume_state.reference = self._reference

    def _own(self, samples: Sequence[Sample], group_size: int) -> list[Sample]:
        """The samples that this rank takes through the model."""
        return list(filter(self._loss.needs, self._ranks.share(samples, group_size)))

    def _with_fixed_logprobs(
        self, samples: list[Sample], group_size: int, *, reused: bool
    ) -> list[Sample]:
        """Add the log-probs that later steps cannot compute: the sampling policy's, and the reference's."""
        args, estimates_kl = self.args, self.args.beta > 0 and self.args.kl_estimator == "k3"
        if not (reused or estimates_kl):
            return samples
        own, share = self._own(samples, group_size), self._ranks.share(samples, group_size)
        old = iter(self._scorer.logprobs(own, args.temperature) if reused else ())
        ref = iter(
            self._scorer.logprobs(own, args.temperature, self._reference) if estimates_kl else ()
        )
        for index, sample in enumerate(share):
            if self._loss.needs(sample):
                share[index] = replace(
                    sample, old_logprobs=next(old, None), ref_logprobs=next(ref, None)
                )
        return self._ranks.joined(self._ranks.gather(share), group_size)

    def _with_entropy_masks(self, step: list[Sample], group_size: int) -> list[Sample]:
        """The quantile is that of the whole step, so the entropies take a forward pass of their own."""
        if self.args.top_entropy_quantile == 1:
            return step
        share = self._ranks.share(step, group_size)
        found = iter(
            self._scorer.entropies(
                [sample for sample in share if sample.scored], self.args.temperature
            )
        )
        shares = self._ranks.gather([next(found) if sample.scored else () for sample in share])
        return with_entropy_masks(
            step, self._ranks.joined(shares, group_size), self.args.top_entropy_quantile
        )

    def _backward(self, loss: Tensor) -> None:
        try:
            self.accelerator.backward(
                loss * self._ranks.count
            )  # DDP will divide by the number of ranks.
        finally:
            loss.detach_()  # If memory ran out, the graph's activations must not outlive the attempt.

    def _record_loss(
        self, stats: list[LossStats], step: list[Sample], metrics: Metrics
    ) -> tuple[float, float | None]:
        """Adds the metrics of all ranks' micro-batches. Returns the step's loss, and its drift if that is measured."""
        everyone = merged(self._ranks.gather(merged(stats)))
        metrics.add(values := loss_metrics(everyone, step, self._loss), len(step))
        return float(everyone["loss"].sum()) if everyone else 0.0, values.get("sampling/drift")

    def _finish_step(
        self, model: nn.Module, samples: list[Sample], step: list[Sample], drift: float | None
    ) -> None:
        # Micro-batches bypass DDP, so ranks may have any number of them. One empty pass through it averages their
        # gradients. It also gives the optimizer a gradient when no sample had one.
        self._backward(through_wrapper(model, partial(zero_loss, self._scorer.policy)))
        with self._ranks.together():
            is_skipped = self._guard.skips(model, has_scaler=self.accelerator.scaler is not None)

        # Until here, a failure leaves the run as it was after the last step.
        self._computed_step = number = self.state.global_step + 1
        self.state.num_input_tokens_seen += self._monitor.new_tokens
        self._resume_state.samples = samples if number % self._schedule.steps_per_batch else []
        self._resume_state.skipped_steps += is_skipped
        self._rollouts.finish_step(drift)
        if self.args.flat_group_retries and self._monitor.gives_up():
            self.control.should_training_stop = True
            self._run_logger.stop_reason = "For a long time, no prompt had anything to teach."
        summary = self._monitor.finish_step(number, step, self._scorer.policy.device)
        self._progress.latest = self._run_logger.latest = summary
        self._run_logger.notes = self._monitor.notes(number)

    def train(self, resume_from_checkpoint: Resume = None, **kwargs: Any) -> TrainOutput:
        """Train, and leave the adapter, or the whole model if there is none, in `output_dir`.

        `resume_from_checkpoint` is a checkpoint, a folder of them, or True for `output_dir`.
        """
        setup.refuse_overrides(self)
        asked = (
            self.args.resume_from_checkpoint
            if resume_from_checkpoint is None
            else resume_from_checkpoint
        )
        self._late_changes.before_training(self)
        rows, tools = self._training_prompts().dataset, self._rules.task.definitions
        settings = RunSettings.of(
            self.model, self.args, self._rewards.functions, rows, tools, self._scorer.policy
        )
        with (
            self._run_folder(asked, settings, self._total_steps()) as start,
            THREADS.following_the_load(self.args.device),
        ):
            return self._train_from(start, kwargs)

    def _train_from(self, start: Path | None, options: Mapping[str, Any]) -> TrainOutput:
        keep_trainable_in_fp32(self.model)
        self._resume_state = ResumeState(
            self._prompt_queue(first_step(start)), self.accelerator.scaler
        )
        self._keep_reference()
        if start:
            self._settings.keep_precision_of(start)
            self._resume_state.load(start, with_queue=not self.args.ignore_data_skip)
            warm_weights.load(self.model, start)
        runner = self._new_runner(samples_ahead=self._schedule.batches_ahead > 0)
        self._rollouts = Rollouts(
            runner, self._resume_state.queue, self.args, self._schedule, self._ranks
        )
        self._monitor = Monitor(self._ranks.is_first)
        self._progress.latest = self._run_logger.latest = None
        self._run_logger.job = self.describe_job()
        if self._ranks.is_first:
            lines = [
                recipes.describe(vars(self.args)),
                memory_plan(self._scorer, self._schedule, self.args),
            ]
            if self._scorer.policy.is_bf16_for_speed:
                lines.append(
                    "Multiplying in bfloat16, which this CPU does faster. For fp32, load with dtype='float32'."
                )
            print("\n".join(lines) + f"\nResuming from {start}" * bool(start), flush=True)
        with self._saving_if_stopped(), forward_restored(self.model):
            try:
                with runner:
                    output = super().train(start and str(start), **options)
            finally:
                self._progress.close()
                self._run_logger.write_report()
            with self._ranks.together():
                if self._ranks.is_first:
                    self.save_model()
        if self._ranks.is_first:
            for line in filter(
                None,
                [self._run_logger.ending, drive.FLUSH * drive.holds(Path(self.args.output_dir))],
            ):
                print(line, flush=True)
        return output

    def describe_job(self) -> dict[str, Any]:
        """The batch and the other settings that shape the trainer are as they were given. The rest may have changed."""
        settings = jobs.settings_now(self._given_settings, self.args)
        if self.job is not None:
            return {**self.job, **settings}
        rows = self.train_dataset, self.eval_dataset
        return jobs.of_a_program(self.model, self._rewards.functions, *rows, self._agent) | settings

    def dry_run(self, groups: int = 3, *, sampled: int = 16) -> None:
        """Samples as training would, prints the first `groups` with their rewards, and says what to change.

        The advice is from `sampled` groups, or those of one step if that is more. Nothing is trained or written.
        """
        self._late_changes.check(self)
        schedule, source = self._schedule, self._training_prompts()
        prompts = list(islice(source.once(), max(groups, sampled)))
        timed, rest = prompts[: schedule.prompts_per_batch], prompts[schedule.prompts_per_batch :]
        params = self.args.sampling_params(schedule.group_size)
        with self._ranks.together():
            if self.rollout_func is None:
                best_engine(self._scorer.policy)  # Its self-checks are no part of a step.
            started = time.perf_counter()
            (scored,) = self._scored([timed], params, Metrics(), "Dry run")
            seconds, reward_seconds = time.perf_counter() - started, self._reward_seconds
            scored += chain(*self._scored([rest] * bool(rest), params, Metrics(), "Dry run"))
            samples = self._with_advantages(scored)
            scale = schedule.prompts_per_batch / len(timed) / schedule.steps_per_batch
            step = StepTime(
                scale * (seconds - reward_seconds),
                scale * reward_seconds,
                self._update_seconds(samples),
            )
        if self._ranks.is_first:
            print_completions(scored, samples, groups * params.n)
            if reason := why_nothing_is_learned(scored, samples):
                print(f"\nThese groups would teach nothing. {reason}")
            print(advice(scored, samples, step, self._total_steps(), self.args), flush=True)

    def _update_seconds(self, samples: list[Sample]) -> float:
        """Times a step's forward and backward passes, on up to a step of those groups that need them."""
        size = self._schedule.group_size
        groups = (samples[first : first + size] for first in range(0, len(samples), size))
        needed = [
            sample for group in groups if any(map(self._loss.needs, group)) for sample in group
        ]
        if not (step := needed[: self._schedule.step_size]):
            return 0.0
        self._scorer.plan(self._scorer.checkpointing)  # which runs the self-checks
        started, step_size = time.perf_counter(), self._schedule.step_size
        step = self._with_entropy_masks(self._with_fixed_logprobs(step, size, reused=False), size)
        for attempt in self._scorer.attempts(self._own(step, size)):
            with attempt, torch.enable_grad():
                for batch in attempt.micro_batches:
                    (loss := self._loss(self._score(batch), batch, step)[0]).backward()
                    loss.item()  # It waits for the GPU.
        self.model.zero_grad()
        return (
            (time.perf_counter() - started) * (step_size / len(step)) * (len(needed) / len(samples))
        )

    def evaluation_loop(
        self, dataloader: list[list[Prompt]], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """The seed is fixed, so two evaluations differ only by the model, and training's random state is untouched."""
        self._late_changes.check(self)
        args, metrics, means = self.args, Metrics(), [torch.zeros(0, dtype=torch.float64)]
        params = args.sampling_params(
            args.num_generations_eval or args.num_generations, seed=args.seed
        )
        self.callback_handler.eval_dataloader = dataloader
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with (
            torch.no_grad(),
            self._scorer.policy.evaluating(),
            self._ranks.together(),
            self._ranks.signals.allowed(),
        ):
            for groups in self._scored(dataloader, params, metrics, "Evaluating"):
                means.append(stacked_rewards(groups)[0].nanmean(1))
                samples = self._with_fixed_logprobs(
                    self._with_advantages(groups), params.n, reused=False
                )
                samples = self._with_entropy_masks(samples, params.n)
                for attempt in self._scorer.attempts(self._own(samples, params.n)):
                    with attempt:
                        stats = [
                            self._loss(self._score(batch), batch, samples)[1]
                            for batch in attempt.micro_batches
                        ]
                metrics.add({"loss": self._record_loss(stats, samples, metrics)[0]}, len(samples))
                self.control: Any = self.callback_handler.on_prediction_step(
                    args, self.state, self.control
                )
        self.held_out_rewards = torch.cat(means)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.pop().items()}
        return EvalLoopOutput(
            predictions=None, label_ids=None, metrics=named, num_samples=sum(map(len, dataloader))
        )

    def _scored(
        self, batches: list[list[Prompt]], params: SamplingParams, metrics: Metrics, title: str
    ) -> Iterator[list[ScoredGroup]]:
        """A group for every prompt, sampled with the weights as they are. Each rank samples its share."""
        shown = title if self._ranks.is_first and not self.args.disable_tqdm else None
        with self._new_runner() as runner:
            for share in runner.each_batch(
                map(self._ranks.share, batches), params, self.state, shown
            ):
                self._reward_seconds = runner.reward_seconds
                shares, logged = zip(*self._ranks.gather((share, runner.pop_logged())), strict=True)
                groups = self._ranks.joined(shares)
                metrics.add(group_metrics(groups), len(groups) * params.n)
                metrics.add_each(chain(*logged))
                yield groups

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        monitor = self._monitor
        if "loss" in logs or "train_loss" in logs:
            logs.update(monitor.metrics.pop(), num_tokens=self.state.num_input_tokens_seen)
            if self._resume_state.skipped_steps:
                logs["skipped_steps"] = self._resume_state.skipped_steps
        if (
            "train_loss" in logs
            and self.args.load_best_model_at_end
            and self.state.best_model_checkpoint
        ):
            logs["kept_step"] = first_step(Path(self.state.best_model_checkpoint))
        if "loss" in logs and self.args.log_completions and monitor.groups and self._ranks.is_first:
            print_completions(monitor.groups, monitor.samples, self.args.num_completions_to_print)
        super().log(logs, *args, **kwargs)
