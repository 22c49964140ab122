"""`GRPOTrainer`. transformers runs the loop, the optimizer, callbacks and checkpoints; this gives it steps."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from fastgrpo.model.memory import resolved_checkpointing
from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trainer import ensure_loss_scaling
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.training import attempts, setup
from fastgrpo.training.advantages import group_advantages, total_rewards
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.metrics import Metrics, length_metrics, reward_metrics
from fastgrpo.training.notices import StallWatch, print_completions
from fastgrpo.training.prompts import PromptSource
from fastgrpo.training.reference import Reference
from fastgrpo.training.reward_calls import RewardFunction, Rewards
from fastgrpo.training.reward_model import as_functions
from fastgrpo.training.schedule import Schedule, Steps
from fastgrpo.training.types import Experience, Prompt, Sample, Step
from fastgrpo.training.update import Update

Reward = RewardFunction | nn.Module | str
RolloutFunction = Callable[[list[Any], "GRPOTrainer"], Mapping[str, Any]]


class GRPOTrainer(Trainer):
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
        self._rules = setup.prompt_rules(args, runtime, tokenise=rollout_func is None)
        functions = as_functions(reward_funcs, reward_processing_classes, args.device, self._rules.template_kwargs)
        self._rewards = Rewards(functions, args.reward_weights)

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
        self._update = Update(runtime, self.args, checkpointing)
        self._metrics = Metrics()
        self._watch = StallWatch()
        self._latest: Experience | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train, and leave the adapter, or the whole model if there is none, in `output_dir`."""
        if self.args.beta and self._update.reference is None:
            self._update.reference = Reference(self.model)  # before a checkpoint's weights are loaded
        self._latest = None
        print(self._update.described(self._schedule), flush=True)
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        output = super().train(resume_from_checkpoint, **kwargs)
        self.save_model()
        return output

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: object = None) -> Tensor:
        started = time.perf_counter()
        schedule = self._schedule
        if inputs["turn"] == 0 or self._latest is None:
            params = self.args.sampling_params(schedule.group_size)
            self._latest = self._experience(inputs["prompts"], params, self._metrics, off_policy=schedule.turns > 1)
            self._watch.observe(self._latest, schedule.group_size)
            self.state.num_input_tokens_seen += sum(len(a.prompt_ids) + a.scored for a in self._latest.attempts)

        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # Schedule-free optimizers have modes too.
            self.optimizer.train()
        samples = schedule.part(self._latest.samples, inputs["turn"])
        loss = self._update.run(samples, self._metrics, self.accelerator.backward)
        self._metrics.add({"step_time": time.perf_counter() - started})
        return loss

    def _experience(
        self, prompts: list[Prompt], params: SamplingParams, metrics: Metrics, *, off_policy: bool
    ) -> Experience:
        """Sample a group for each prompt, and reward it."""
        args, rollout_func = self.args, self.rollout_func
        params = attempts.with_end_of_turn(params, prompts, self._runtime, self._rules.template_kwargs)
        if rollout_func is None:
            tried = attempts.from_engine(self._runtime, prompts, params)
        else:
            tried = attempts.from_function(
                lambda contents: rollout_func(contents, self),
                self._runtime,
                prompts,
                params,
                with_logprobs=args.use_vllm,
            )

        extra: dict[str, list[Any]] = defaultdict(list)
        helpers = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: metrics.add({name: value}),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        rewards, weights = self._rewards.score(tried, helpers), self._rewards.weights
        totals = total_rewards(rewards, weights)
        metrics.add(length_metrics(tried) | reward_metrics(rewards, totals, self._rewards.names, params.n), len(tried))

        advantages = group_advantages(
            rewards, weights, params.n, scale=args.scale_rewards, aggregation=args.multi_objective_aggregation
        )
        samples = [
            Sample.of(attempt, advantage, masked=attempt.truncated and args.mask_truncated_completions)
            for attempt, advantage in zip(tried, advantages.tolist(), strict=True)
        ]
        return Experience(tried, totals, self._update.with_fixed_logprobs(samples, off_policy=off_policy), extra)

    def get_train_dataloader(self) -> DataLoader[Step]:
        if self.train_dataset is None:
            raise ValueError("There is nothing to train on. Pass train_dataset, whose rows have a 'prompt' column.")
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        steps = Steps(
            PromptSource(self.train_dataset, self._rules),
            self._schedule,
            seed if self.args.shuffle_dataset else None,
            lambda: self.state.global_step,
        )
        return DataLoader(steps, batch_size=None, collate_fn=dict)

    def num_examples(self, dataloader: DataLoader[Step]) -> int:
        return len(dataloader) * self._schedule.step_size

    def get_eval_dataloader(self, eval_dataset: str | Iterable[Any] | None = None) -> list[list[Prompt]]:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        if eval_dataset is None:
            raise ValueError("There is nothing to evaluate on. Pass eval_dataset, whose rows have a 'prompt' column.")
        prompts = PromptSource(eval_dataset, self._rules).once()
        size = -(-self.args.per_device_eval_batch_size // self._eval_params().n)
        return list(iter(lambda: list(islice(prompts, size)), []))

    def evaluation_loop(
        self, dataloader: list[list[Prompt]], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        metrics = Metrics()
        self.callback_handler.eval_dataloader = dataloader
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with torch.no_grad(), self._runtime.evaluating():
            for prompts in dataloader:
                samples = self._experience(prompts, self._eval_params(), metrics, off_policy=False).samples
                metrics.add({"loss": self._update.run(samples, metrics, backward=None).item()}, len(samples))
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
        if "loss" in logs and self.args.log_completions and self._latest:
            print_completions(self._latest, self.args.num_completions_to_print)
        super().log(logs, *args, **kwargs)
