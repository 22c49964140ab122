"""`GRPOTrainer`. transformers runs the loop, the optimizer and callbacks; this gives it steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import is_in_notebook

from fastgrpo.model.memory import resolved_checkpointing
from fastgrpo.model.reference import Reference
from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trainer import drop_progress_bar, ensure_loss_scaling
from fastgrpo.patches.wrappers import through_wrapper
from fastgrpo.report.progress import LivePlot, ProgressBar
from fastgrpo.report.records import StepSummary
from fastgrpo.report.run_logger import RunLogger
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.training import setup
from fastgrpo.training.checkpoint.folders import Resume
from fastgrpo.training.checkpoint.saving import SavingTrainer
from fastgrpo.training.checkpoint.state import Carried
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.display import glance, print_completions
from fastgrpo.training.distributed import Ranks
from fastgrpo.training.gradients import GradientGuard
from fastgrpo.training.metrics import Metrics, StepClock
from fastgrpo.training.monitoring import StallWatch, teaches, why_not
from fastgrpo.training.prompts import PromptRules, PromptSource
from fastgrpo.training.rewards.functions import Rewards
from fastgrpo.training.rewards.models import Reward, as_functions
from fastgrpo.training.rollouts import Collector
from fastgrpo.training.schedule import Schedule, Steps
from fastgrpo.training.types import Experience, Prompt, Step
from fastgrpo.training.update import Update

RolloutFunction = Callable[[list[Any], "GRPOTrainer"], Mapping[str, Any]]


class GRPOTrainer(SavingTrainer):
    """Trains a model, or its adapter, with GRPO. The arguments mean what they mean in TRL."""

    def __init__(
        self,
        model: str | nn.Module,
        reward_funcs: Reward | Sequence[Reward],
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Any] | None = None,
        eval_dataset: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        *,
        peft_config: peft.PeftConfig | None = None,
        rollout_func: RolloutFunction | None = None,
    ) -> None:
        args = GRPOConfig(output_dir="trainer_output") if args is None else args
        if not isinstance(args, GRPOConfig):
            raise TypeError(f"args is a {type(args).__module__}.{type(args).__name__}. Pass a fastgrpo.GRPOConfig.")
        model, runtime = setup.prepare_model(model, processing_class, peft_config, args)
        checkpointing = resolved_checkpointing(runtime.checkpointing, args.requested_checkpointing)
        self.rollout_func = rollout_func
        self._runtime = runtime
        self._schedule = Schedule.of(args)
        self._rules = PromptRules.of(
            runtime, args.chat_template_kwargs or {}, args.max_prompt_length, tokenise=rollout_func is None
        )
        functions = as_functions(reward_funcs, reward_processing_classes, args.device, self._rules.template_kwargs)
        rewards = Rewards(functions, args.reward_weights)

        # `Trainer` turns the cache off in the config, which would outlive training and be saved with the model.
        with replaced(runtime.model.config, use_cache=False):
            super().__init__(
                model=model,
                args=setup.trainer_arguments(args, runtime, self._schedule),
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=runtime.tokenizer,
                callbacks=callbacks,
                optimizers=optimizers,
            )
        ensure_loss_scaling(self.accelerator)
        self._ranks = Ranks(self.args.process_index, self.args.world_size)
        rollout = None if rollout_func is None else lambda prompts: rollout_func(prompts, self)
        self._collector = Collector(runtime, self.args, rewards, self._ranks, rollout)
        self._update = Update(runtime, self.args, checkpointing, self._ranks)
        self._guard = GradientGuard(runtime.dtype)
        self._carried = Carried()
        self._metrics = Metrics()
        self._watch = StallWatch()
        self._latest: Experience | None = None
        self._glance: StepSummary | None = None

        self._recorder = RunLogger(lambda: self._glance)
        # A launcher's processes are not the notebook's kernel, so they print.
        self._progress = (LivePlot if is_in_notebook() and self._ranks.count == 1 else ProgressBar)(
            lambda: self._glance
        )
        self.add_callback(self._recorder)
        if drop_progress_bar(self):
            self.add_callback(self._progress)

    def train(self, resume_from_checkpoint: Resume = None, **kwargs: Any) -> TrainOutput:
        """Train, and leave the adapter, or the whole model if there is none, in `output_dir`.

        `resume_from_checkpoint` is a checkpoint, a folder of them, or True for `output_dir`.
        """
        asked = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        start = self._starting_point(asked)
        if self.args.beta and self._update.reference is None:
            self._update.reference = Reference(self.model)
        self._carried = Carried(self.accelerator.scaler, self._update.reference)
        self._metrics, self._latest, self._glance = Metrics(), None, None
        if start:
            self._carried.load(start)
        if self._ranks.is_first:
            print(self._update.described(self._schedule) + f"\nResuming from {start}" * bool(start), flush=True)
        with self._saving_if_stopped():
            try:
                output = super().train(start and str(start), **kwargs)
            finally:
                self._progress.close()
                self._recorder.write_report()
            self._ranks.on_first(self.save_model)
        return output

    def dry_run(self, groups: int = 3) -> None:
        """Sample a few groups as training would, and print their rewards. Nothing is trained or written."""
        params = self.args.sampling_params(self._schedule.group_size)
        prompts = list(islice(self._training_prompts().once(), groups))
        experience = self._collector.collect(prompts, params, Metrics(), self.state)
        if self._ranks.is_first:
            print_completions(experience, params.n)
            if not teaches(experience):
                print(f"\nThese groups would teach nothing. {why_not(experience, params.n)}")

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: object = None) -> Tensor:
        schedule, carried, clock = self._schedule, self._carried, StepClock()
        self._ranks.seed(self.args.seed, self.state.global_step)
        samples, tokens = carried.samples, 0
        if inputs["turn"] == 0 or len(samples) != schedule.generation_size:
            params = self.args.sampling_params(schedule.group_size)
            self._latest = self._collector.collect(inputs["prompts"], params, self._metrics, self.state)
            clock.sampled(self._latest.reward_seconds)
            samples = self._update.with_fixed_logprobs(self._latest.samples, params.n, off_policy=schedule.turns > 1)
            tokens = sum(len(attempt.prompt_ids) + attempt.scored for attempt in self._latest.attempts)
            if self._ranks.is_first:
                self._watch.observe(self._latest, schedule.group_size)

        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # Schedule-free optimizers have modes too.
            self.optimizer.train()
        part = schedule.part(samples, inputs["turn"])
        loss = self._update.run(part, schedule.group_size, self._metrics, self._backward)
        skips = self._finish_gradient(model)

        # Until here a failure leaves the run as it was after the last step.
        self._unsaved_step = step = self.state.global_step + 1
        self.state.num_input_tokens_seen += tokens
        carried.samples = samples if inputs["turn"] + 1 < schedule.turns else []
        carried.skipped_steps += skips
        self._metrics.add(costs := clock.metrics(part, self._runtime.device))
        if self._latest:
            self._glance = glance(self._latest, schedule.group_size, step, costs["tokens_per_second"])
        return torch.tensor(float(loss), device=self.args.device)

    def _backward(self, loss: Tensor) -> None:
        """The loss is already this rank's part of the whole step's, and DDP will take the mean over ranks."""
        self.accelerator.backward(loss * self._ranks.count)

    def _finish_gradient(self, model: nn.Module) -> bool:
        """Returns whether the step is skipped.

        Micro-batches go past DDP, so ranks may have any number of them. This one empty pass through it has it average
        what they gathered. It also gives the optimizer a gradient when no sample had one.
        """
        self._backward(through_wrapper(model, self._runtime.zero_loss))
        has_scaler = self.accelerator.scaler is not None
        return self._ranks.gather(lambda: self._guard.skips(model, has_scaler=has_scaler))[0]

    def get_train_dataloader(self) -> DataLoader[Step]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        steps = Steps(
            self._training_prompts(),
            self._schedule,
            seed if self.args.shuffle_dataset else None,
            lambda: self.state,
        )
        return DataLoader(steps, batch_size=None, collate_fn=dict)

    def _training_prompts(self) -> PromptSource:
        if self.train_dataset is None:
            raise ValueError("There is nothing to train on. Pass train_dataset, whose rows have a 'prompt' column.")
        return PromptSource(self.train_dataset, self._rules)

    def floating_point_ops(self, inputs: Step) -> int:
        """`Trainer` would look for `input_ids` in a step, and warn that there are none."""
        return 0

    def num_examples(self, dataloader: DataLoader[Step]) -> int:
        return len(dataloader) * self._schedule.step_size

    def get_eval_dataloader(self, eval_dataset: str | Iterable[Any] | None = None) -> list[list[Prompt]]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        if eval_dataset is None:
            raise ValueError("There is nothing to evaluate on. Pass eval_dataset, whose rows have a 'prompt' column.")
        prompts = PromptSource(eval_dataset, self._rules).once()
        size = -(-self.args.per_device_eval_batch_size // self._eval_params().n) * self._ranks.count
        return list(iter(lambda: list(islice(prompts, size)), []))

    def evaluation_loop(
        self, dataloader: list[list[Prompt]], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        metrics, params = Metrics(), self._eval_params()
        self.callback_handler.eval_dataloader = dataloader
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with torch.no_grad(), self._runtime.evaluating():
            for prompts in dataloader:
                samples = self._collector.collect(prompts, params, metrics, self.state).samples
                samples = self._update.with_fixed_logprobs(samples, params.n, off_policy=False)
                metrics.add({"loss": self._update.run(samples, params.n, metrics, backward=None)}, len(samples))
                self.control: Any = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.pop().items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=sum(map(len, dataloader)))

    def _eval_params(self) -> SamplingParams:
        """A fixed seed, so that two evaluations differ only by the model, and training's random state is untouched."""
        return self.args.sampling_params(
            self.args.num_generations_eval or self.args.num_generations, seed=self.args.seed
        )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._metrics.pop(), num_tokens=self.state.num_input_tokens_seen)
            if self._carried.skipped_steps:
                logs["skipped_steps"] = self._carried.skipped_steps
        if "loss" in logs and self.args.log_completions and self._latest and self._ranks.is_first:
            print_completions(self._latest, self._schedule.group_size, self.args.num_completions_to_print)
        super().log(logs, *args, **kwargs)
